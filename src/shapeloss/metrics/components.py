"""Connected components. Voxels that touch by a face, an edge or a corner are connected."""

from typing import NamedTuple

import numpy as np

from shapeloss.geometry.components import Pieces, count_topology, find_pieces
from shapeloss.inputs.labels import Image
from shapeloss.metrics.masks import as_mask, as_masks, flat_axes, require_one_case


class Topology(NamedTuple):
    """The numbers of a mask's connected pieces, and of its holes: in 3D, closed cavities."""

    pieces: int
    holes: int


def topology(mask: Image, *, least_share: float = 0.0) -> Topology:
    """Count the pieces and holes of a 2D or 3D mask that have `least_share` of its volume or more.

    Examples:
        >>> topology(np.array([[1, 1, 1, 0, 1], [1, 0, 1, 0, 0], [1, 1, 1, 0, 0]]))
        Topology(pieces=2, holes=1)
    """
    inside = as_mask(mask, "mask")
    require_one_case(inside)
    return Topology(*count_topology(inside.squeeze(flat_axes(inside.shape)), least_share))


def largest_component(mask: Image) -> np.ndarray:
    """Keep the largest connected part of a 2D or 3D mask. An empty mask stays empty.

    Examples:
        >>> largest_component(np.array([[1, 0, 1, 1]]))
        array([[False, False,  True,  True]])
    """
    pieces = _pieces(as_mask(mask, "mask"))
    return pieces.mask(np.argsort(-pieces.sizes, kind="stable")[:1])


def stray_components(prediction: Image, target: Image | None = None) -> int:
    """Count the connected parts of a 2D or 3D prediction that should not be there.

    With a target, these are the parts that do not overlap it. Without, all but the largest.
    An empty prediction has none.

    Examples:
        >>> prediction = np.array([[1, 0, 1, 1, 0, 1]])
        >>> target = np.array([[1, 1, 1, 0, 0, 0]])
        >>> stray_components(prediction), stray_components(prediction, target)
        (2, 1)
    """
    if target is None:
        return max(len(_pieces(as_mask(prediction, "prediction")).sizes) - 1, 0)
    predicted, truth = as_masks(prediction, target)
    return int((_pieces(predicted).count(truth) == 0).sum())


def _pieces(mask: np.ndarray) -> Pieces:
    require_one_case(mask)
    return find_pieces(mask)
