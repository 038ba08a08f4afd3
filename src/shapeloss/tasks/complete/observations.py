"""Labelled voxels, reduced to a few hundred points that say about as much."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.structures import Structures

UNKNOWN = -1

# Labels closer than this many radii repeat each other, since the model errs alike at both.
_CELL = 0.2
# Bounds the time of a fit, and of the dense solve that bends the result through the labels.
_MOST_POINTS = 700
# What a sure opinion about one cell counts, as a share of a label. On validation scans, five times
# as much let a poor random walker drag the shape along.
_TRUST = 0.1


class Observations(NamedTuple):
    """What is known at `M` points.

    Attributes:
        points: `(M, D)`, physical, from the image's centre.
        inside: The probability `(M, C)` that each lies in each structure.
        weights: `(M,)`; 1 for a label.
        on_outline: Whether each touches a voxel of another label, `(M,)`.
    """

    points: Tensor
    inside: Tensor
    weights: Tensor
    on_outline: Tensor

    @property
    def marks(self) -> Tensor:
        """The points that lie in any structure."""
        return self.points[self.inside.amax(1) > 0]

    def join(self, other: "Observations") -> "Observations":
        """The points of both."""
        return Observations(*map(torch.cat, zip(self, other, strict=True)))


def observe_labels(
    labels: np.ndarray, structures: Structures, corner: Tensor, spacing: Tensor, radius: float
) -> Observations:
    """Thin out the labels of a crop whose first voxel lies at `corner`.

    Only the rim of a labelled region counts, and a drawn outline counts most.
    """
    voxels, on_outline = _telling_voxels(labels)
    found = labels[tuple(voxels.T)]
    offsets = voxels * spacing.numpy()

    # Within a cell, any voxel is as good as another, and the first would always lie in its corner.
    order = np.random.default_rng(0).permutation(len(voxels))
    sides = _CELL * radius * np.where(on_outline, 1, 2)[:, None]
    while True:
        keys = np.column_stack([offsets // sides, found, on_outline]).astype(int)
        cells = np.ravel_multi_index(keys.T, keys.max(0) + 1)
        kept = order[np.unique(cells[order], return_index=True)[1]]
        if len(kept) <= _MOST_POINTS or sides.min() > radius:
            break
        sides *= 1.2
    inside = np.stack([select_labels(found[kept], structure) for structure in structures], 1)
    return Observations(
        corner + torch.as_tensor(offsets[kept]).float(),
        torch.as_tensor(inside).float(),
        torch.ones(len(kept), dtype=torch.float32),
        torch.as_tensor(on_outline[kept]),
    )


def _telling_voxels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The voxels `(M, D)` on a rim or in a structure, and whether each touches another label."""
    telling = labels > 0
    for axis in range(labels.ndim):
        values, flags = labels.swapaxes(0, axis), telling.swapaxes(0, axis)
        differs = values[1:] != values[:-1]
        flags[1:] |= differs
        flags[:-1] |= differs
    telling &= labels != UNKNOWN
    voxels = np.column_stack(np.unravel_index(np.flatnonzero(telling), labels.shape))
    steps = np.eye(labels.ndim, dtype=int)
    last = np.array(labels.shape) - 1
    neighbours = np.stack([labels[tuple((voxels + s).clip(0, last).T)] for s in [*steps, *-steps]])
    return voxels, ((neighbours != UNKNOWN) & (neighbours != labels[tuple(voxels.T)])).any(0)


def observe_opinion(
    opinion: Tensor, doubt: Tensor, corner: Tensor, spacing: Tensor, radius: float
) -> Observations:
    """Sample an `opinion` `(C, *S)` on each structure, where the labels leave `doubt` `(*S,)`."""
    voxels = doubt.nonzero()
    cells = len(voxels) * spacing.prod() / (_CELL * radius) ** len(spacing)
    order = torch.randperm(len(voxels), generator=torch.Generator().manual_seed(0))
    voxels = voxels[order[:_MOST_POINTS]]
    believed = opinion[(slice(None), *voxels.T)].T
    sureness = (2 * believed - 1).abs().amin(1)
    return Observations(
        corner + voxels * spacing,
        (believed > 0.5).float(),
        _TRUST * sureness * cells / max(len(voxels), 1),
        torch.zeros(len(voxels), dtype=torch.bool),
    )
