"""Which pieces are never stray, wherever they lie."""

import numpy as np

from shapeloss.geometry.components import Box, Pieces, dilate
from shapeloss.tasks.refine.settings import Refining


def may_continue(
    pieces: Pieces,
    foreign: np.ndarray,
    sure: np.ndarray,
    box: Box,
    shape: tuple[int, ...],
    settings: Refining,
) -> np.ndarray:
    """Marks `(P,)` the pieces that may join their organ where the model cannot see.

    That is behind another label, as where a tumour parts a kidney, or beyond the image's border.

    Args:
        pieces: Those in the `box` of an image of `shape`.
        foreign: The voxels of that box whose labels lie outside the model.
        sure: Whether the network is sure of each piece.
        settings: The rules.
    """
    touching = pieces.count(dilate(foreign)) > 0 if foreign.any() else np.zeros_like(sure)
    start, stop = (pieces.corners + [part.start for part in box]).swapaxes(0, 1)
    gaps, main = np.concatenate([start, shape - stop], 1), pieces.sizes.argmax()
    # The tip of another organ enters by one side. The two ends of an arch may both stop one voxel
    # short of the border, since labels often miss the last slice.
    at_border = ((gaps == 0).sum(1) == 1) | ((gaps.min(1) <= 1) & (gaps[main].min() <= 1))
    at_border &= sure & (pieces.sizes > settings.speck * pieces.sizes[main])
    return (touching & settings.spares_neighbours) | (at_border & settings.spares_border)
