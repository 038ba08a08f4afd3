"""From a fold's label maps to the whole organs on which a shape model can be fitted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import ndimage

from shapeloss.geometry.exposure import is_cut

# More add little to a few dozen modes, and all are held in memory.
MAX_ORGANS = 200
# A piece with this share of the largest one's volume is an organ too, as the other kidney is.
_LEAST_SHARE = 0.25
# How many times wider or narrower than the median an organ may be.
_SIZE_TOLERANCE = 3.0


@dataclass
class Organs:
    """Collects the whole organs of one structure, case by case.

    Attributes:
        labels: The labels whose union is the structure.
        spacing: Of every case.
        ignore_label: The label of voxels that may be organ or not.
        masks: Each organ in a crop, by the name of its case.
        left_out: How many were left out, by reason.
    """

    labels: tuple[int, ...]
    spacing: Sequence[float]
    ignore_label: int | None = None
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def full(self) -> bool:
        """Whether there are enough."""
        return len(self.masks) >= MAX_ORGANS

    def add(self, case: str, segmentation: np.ndarray) -> None:
        """Take the organs from one label map."""
        present = np.isin(segmentation, self.labels, kind="sort")
        if not present.any():
            self.left_out["absent"] += 1
            return
        box = _box(present)
        pieces, _ = ndimage.label(present[box], np.ones((3,) * present.ndim))
        volumes = np.bincount(pieces.ravel())[1:]
        chosen = np.flatnonzero(volumes >= _LEAST_SHARE * volumes.max()) + 1
        for number, piece in enumerate(chosen, 1):
            mask = pieces == piece
            if self._is_cut(mask, segmentation[box]):
                self.left_out["cut"] += 1
            elif not self.full:
                self.masks[case if len(chosen) == 1 else f"{case} #{number}"] = mask[_box(mask)]

    def drop_odd_sizes(self) -> None:
        """Leave out specks and the like, once all cases are in."""
        widths = {name: mask.sum() ** (1 / mask.ndim) for name, mask in self.masks.items()}
        typical = np.median(list(widths.values()) or [1])
        for name, width in widths.items():
            if max(width / typical, typical / width) > _SIZE_TOLERANCE:
                del self.masks[name]
                self.left_out["of odd size"] += 1

    def _is_cut(self, mask: np.ndarray, segmentation: np.ndarray) -> bool:
        contact = None
        if self.ignore_label is not None:
            touching = ndimage.binary_dilation(mask) & (segmentation == self.ignore_label)
            contact = torch.from_numpy(touching)[None, None]
        spacing = torch.tensor([self.spacing], dtype=torch.float32)
        return bool(is_cut(torch.from_numpy(mask)[None, None], spacing, hidden_contact=contact))


def _box(mask: np.ndarray) -> tuple[slice, ...]:
    """The bounding box and one voxel more, so that it meets the mask only at the image's border."""
    axes = set(range(mask.ndim))
    occupied = [np.flatnonzero(mask.any(tuple(axes - {axis}))) for axis in range(mask.ndim)]
    return tuple(slice(max(indices[0] - 1, 0), indices[-1] + 2) for indices in occupied)
