"""Which pieces are never stray, wherever they lie."""

import numpy as np

from shapeloss.geometry.components import NEGLIGIBLE_SHARE, Box, Pieces, dilate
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
    # Labels often miss the last slice, so an organ's two ends may both stop one voxel short.
    gaps = np.minimum(start, shape - stop).min(1)
    at_border = gaps <= (gaps[pieces.sizes.argmax()] <= 1)
    at_border &= sure & (pieces.sizes >= NEGLIGIBLE_SHARE * pieces.sizes.max())
    return (touching & settings.spares_neighbours) | (at_border & settings.spares_border)
