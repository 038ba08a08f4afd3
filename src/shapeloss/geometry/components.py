"""Connected pieces and holes of one mask, on the host.

Voxels that touch by a face, an edge or a corner form one piece. A hole is background that cannot
reach the outside through faces: the inside of a ring in 2D, a cavity in 3D.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy  # loads its submodules on first use

Box: TypeAlias = tuple[slice, ...]

NEGLIGIBLE_SHARE = 0.005
"""Pieces and holes below this share of a structure's volume are label noise. Most of KiTS's scans
have some, and the largest reaches 0.4%."""


@dataclass(frozen=True)
class Pieces:
    """The `P` pieces of a mask.

    Attributes:
        index: Like the mask: 0 outside, and `p + 1` in piece `p`.
        sizes: Voxels in each, `(P,)`.
        corners: Where each one's bounding box starts and stops, `(P, 2, D)`.
    """

    index: np.ndarray
    sizes: np.ndarray
    corners: np.ndarray

    def box(self, chosen: Sequence[int] | np.ndarray) -> Box:
        """The bounding box of some pieces together."""
        corners = self.corners[chosen]
        return tuple(map(slice, corners[:, 0].min(0).tolist(), corners[:, 1].max(0).tolist()))

    def mask(self, chosen: Sequence[int] | np.ndarray, box: Box = ()) -> np.ndarray:
        """Booleans that mark some pieces, within `box`."""
        table = np.zeros(len(self.sizes) + 1, bool)
        table[1:][chosen] = True
        return table[self.index[box]]

    def count(self, mask: np.ndarray, box: Box = ()) -> np.ndarray:
        """How many voxels `(P,)` of `mask`, which covers `box`, lie in each piece."""
        return np.bincount(self.index[box][mask], minlength=len(self.sizes) + 1)[1:]

    def gaps(self, piece: int, spacing: Sequence[float]) -> np.ndarray:
        """The distance `(P,)` from one piece's bounding box to that of each."""
        start, stop = self.corners[piece]
        apart = np.maximum(self.corners[:, 0] - stop, start - self.corners[:, 1]).clip(min=0)
        return np.linalg.norm(apart * np.asarray(spacing), axis=1)


def find_pieces(mask: np.ndarray) -> Pieces:
    """The connected pieces of a boolean mask."""
    return _describe(*scipy.ndimage.label(mask, np.ones((3,) * mask.ndim)))


def find_holes(mask: np.ndarray) -> Pieces:
    """The holes of a boolean mask."""
    index, count = scipy.ndimage.label(np.pad(~mask, 1, constant_values=True))
    # The padding comes first, so the outside is number 1.
    return _describe((index[(slice(1, -1),) * mask.ndim] - 1).clip(min=0), count - 1)


def count_topology(mask: np.ndarray, least_share: float = 0.0) -> tuple[int, int]:
    """The numbers of pieces and holes, but for those under `least_share` of the mask's volume.

    Examples:
        >>> count_topology(np.array([[1, 1, 1, 0, 1], [1, 0, 1, 0, 0], [1, 1, 1, 0, 0]]) > 0)
        (2, 1)
    """
    box = bounding_box(mask)
    if box is None:
        return 0, 0
    pieces, holes = find_pieces(mask[box]).sizes, find_holes(mask[box]).sizes
    least = least_share * pieces.sum()
    return int((pieces >= least).sum()), int((holes >= least).sum())


def dilate(mask: np.ndarray) -> np.ndarray:
    """Add the voxels that touch a boolean mask by a face."""
    grown = mask.copy()
    for axis in range(mask.ndim):
        given, out = mask.swapaxes(0, axis), grown.swapaxes(0, axis)
        out[1:] |= given[:-1]
        out[:-1] |= given[1:]
    return grown


def bounding_box(mask: np.ndarray) -> Box | None:
    """The smallest box that holds a boolean mask, or `None` if it is empty."""
    return scipy.ndimage.find_objects(mask.view(np.uint8), 1)[0] if mask.size else None


def grow_box(box: Box, margins: int | Sequence[int] | np.ndarray, shape: Sequence[int]) -> Box:
    """Add `margins` voxels on each side, as far as an image of `shape` goes."""
    sides = zip(box, np.broadcast_to(margins, len(box)).tolist(), shape, strict=True)
    return tuple(slice(max(part.start - m, 0), min(part.stop + m, n)) for part, m, n in sides)


def nest_box(inner: Box, outer: Box) -> Box:
    """Where a box within the crop `outer` lies in the whole image."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(base.start + part.start, base.start + part.stop) for part, base in pairs)


def box_margins(inner: Box, outer: Box) -> list[tuple[int, int]]:
    """The voxels between two boxes on each side, as `np.pad` takes them."""
    return [(a.start - b.start, b.stop - a.stop) for a, b in zip(inner, outer, strict=True)]


def box_centre(box: Box, shape: Sequence[int]) -> np.ndarray:
    """The centre `(D,)` of a box, in voxels from the centre of an image of `shape`."""
    return (np.array([part.start + part.stop for part in box]) - shape) / 2


def _describe(index: np.ndarray, count: int) -> Pieces:
    index = index.astype(np.min_scalar_type(count))  # mostly a quarter of the size
    boxes = scipy.ndimage.find_objects(index, count) if count else []
    corners = [[[part.start for part in box], [part.stop for part in box]] for box in boxes]
    sizes = np.bincount(index[index > 0], minlength=1)[1:]
    return Pieces(index, sizes, np.array(corners, int).reshape(-1, 2, index.ndim))
