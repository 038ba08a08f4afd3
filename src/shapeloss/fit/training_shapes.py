"""Organs of any size, reduced to small distance maps that batch together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss.geometry.moments import Moments, measure_moments
from shapeloss.geometry.pose import shifted_by
from shapeloss.geometry.sampling import Grid, resample_distances
from shapeloss.organs.instance import Instance, distance_maps

# Samples along each axis: about 1.5 times as fine as the default grid of a model.
_SIDES = {2: 160, 3: 48}
_BATCH = 32


class TrainingShapes(NamedTuple):
    """Each organ's bounding box, with a margin, on a grid of one common shape.

    Attributes:
        sdm: `(N, C, *S)`, one map for each structure.
        spacing: Of `sdm`, `(N, D)`.
        centre: Where each box's centre lies in its image, `(N, D)`.
        moments: Of each organ, about that centre.
    """

    sdm: Tensor
    spacing: Tensor
    centre: Tensor
    moments: Moments

    def batches(self) -> Iterator[tuple[slice, Tensor, Tensor, Moments]]:
        """Rows, maps, spacing and moments, a few at a time so that memory stays bounded."""
        for start in range(0, len(self.sdm), _BATCH):
            rows = slice(start, start + _BATCH)
            yield (
                rows,
                self.sdm[rows],
                self.spacing[rows],
                Moments(*(m[rows] for m in self.moments)),
            )


def reduce_organ(
    organ: Instance, shape: Sequence[int], steps: Sequence[float], device: torch.device
) -> TrainingShapes:
    """One organ of an image of `shape`, whose spacing is `steps`."""
    sdm, spacing, centre = distance_maps(organ, shape, steps, device)
    moments = measure_moments((sdm.amin(1, keepdim=True) < 0).float(), spacing)
    side = _SIDES[len(steps)]
    finer = (torch.tensor([sdm.shape[2:]], device=device) - 1) * spacing / (side - 1)
    unmoved = shifted_by(torch.zeros_like(spacing))
    reduced = resample_distances(sdm, spacing, unmoved, Grid((side,) * len(steps), finer))
    return TrainingShapes(reduced, finer, centre, moments)


def join_shapes(shapes: list[TrainingShapes]) -> TrainingShapes:
    """One batch of them all."""
    columns = zip(*((*shape[:3], *shape.moments) for shape in shapes), strict=True)
    sdm, spacing, centre, *moments = map(torch.cat, columns)
    return TrainingShapes(sdm, spacing, centre, Moments(*moments))
