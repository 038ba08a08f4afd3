"""Labelled voxels and logits, reduced to a few hundred points that say about as much."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.structures import Structures
from shapeloss.tasks.complete.settings import Settings

UNKNOWN = -1


class Observations(NamedTuple):
    """What is known at `M` points.

    Attributes:
        points: `(M, D)`, physical, from the image's centre.
        inside: 1 where a point lies in a structure and 0 where not, `(M, C)`.
        weights: `(M,)`; 1 for a label.
        on_outline: Whether it lies on the drawn outline of each structure, `(M, C)`.
    """

    points: Tensor
    inside: Tensor
    weights: Tensor
    on_outline: Tensor

    @property
    def marks(self) -> Tensor:
        """The points that lie in any structure."""
        return self.points[self.inside.amax(1) > 0]


def observe_labels(
    labels: np.ndarray,
    structures: Structures,
    corner: Tensor,
    spacing: Tensor,
    radius: float,
    settings: Settings,
) -> Observations:
    """Keep one voxel of each label in each cell of a crop whose first voxel lies at `corner`.

    Of the background only the rim counts. An outline has cells of its own, half as wide.
    """
    telling = labels > 0
    for axis in range(labels.ndim):
        values, flags = labels.swapaxes(0, axis), telling.swapaxes(0, axis)
        differs = values[1:] != values[:-1]
        flags[1:] |= differs
        flags[:-1] |= differs
    voxels = np.argwhere(telling & (labels != UNKNOWN))
    # Within a cell, any voxel is as good as another, and the first would always lie in its corner.
    voxels = np.random.default_rng(0).permutation(voxels)

    found, offsets = labels[tuple(voxels.T)], voxels * spacing.numpy()
    steps, last = np.eye(labels.ndim, dtype=int), np.array(labels.shape) - 1
    beside = np.stack([labels[tuple((voxels + s).clip(0, last).T)] for s in [*steps, *-steps]])
    beside = np.where(beside == UNKNOWN, found, beside)
    inside = np.stack([select_labels(found, structure) for structure in structures], 1)
    neighbours = np.stack([select_labels(beside, structure) for structure in structures], 2)
    on_outline = (neighbours != inside).any(0)

    sides = settings.cell * radius * np.where(on_outline.any(1), 1, 2)[:, None]
    while True:
        keys = np.column_stack([offsets // sides, found, on_outline.any(1)]).astype(int)
        kept = np.unique(np.ravel_multi_index(keys.T, keys.max(0) + 1), return_index=True)[1]
        if len(kept) <= settings.most_points or sides.min() > radius:
            break
        sides *= 1.2
    return Observations(
        corner + torch.as_tensor(offsets[kept]).float(),
        torch.as_tensor(inside[kept]).float(),
        torch.ones(len(kept), dtype=torch.float32),
        torch.as_tensor(on_outline[kept]),
    )


def observe_prediction(
    predicted: Tensor,
    where: Tensor,
    corner: Tensor,
    spacing: Tensor,
    radius: float,
    settings: Settings,
) -> Observations:
    """Sample the probabilities `(C, *S)` of the structures in the voxels `where` `(*S,)`."""
    voxels = where.nonzero()
    cells = len(voxels) * spacing.prod() / (settings.cell * radius) ** len(spacing)
    order = torch.randperm(len(voxels), generator=torch.Generator().manual_seed(0))
    voxels = voxels[order[: settings.most_points]]
    values = predicted[(slice(None), *voxels.T)].T
    confidence = (2 * values - 1).abs().amin(1)
    return Observations(
        corner + voxels * spacing,
        (values > 0.5).float(),
        settings.logit_weight * confidence * cells / max(len(voxels), 1),
        torch.zeros_like(values, dtype=torch.bool),
    )
