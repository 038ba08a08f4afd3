"""Organs of any size, reduced to small distance maps that batch together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.components import box_centre
from shapeloss.geometry.moments import Moments, measure_moments
from shapeloss.geometry.pose import rotated_by
from shapeloss.geometry.sampling import Grid, resample_distances
from shapeloss.shape_model.instances import Instance

# Aligned maps level off at this share of the organ's radius. That is about as far as surfaces stray
# from the mean's, so the maps stay linear in a deformation, and the far field stays out of the PCA.
TRUNCATION = 0.3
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

    def row(values: ArrayLike) -> Tensor:
        return torch.tensor(np.array([values]), dtype=torch.float32, device=device)

    dims, spacing = len(steps), row(steps)
    moments = measure_moments(row(organ.masks.any(0, keepdims=True)), spacing)
    # Room for the truncation, after the changes of scale that registration and training make.
    margin = 1.5 * TRUNCATION * moments.radius.item()
    padding = np.array([[int(margin / step) + 1] * 2 for step in steps])
    extent = row(organ.masks.shape[1:] + padding.sum(1) - 1) * spacing
    if organ.exposed:
        # As in `encode`, the image's border is no surface: a structure that meets it goes on, and
        # closes as far beyond it as it is deep there.
        ends = zip(organ.box, shape, strict=True)
        padding *= [[part.start > 0, part.stop < size] for part, size in ends]
    padded = torch.from_numpy(np.pad(organ.masks, [(0, 0), *padding])).to(device)
    sdm = distance_map(padded[None], spacing, margin)

    grid = Grid((_SIDES[dims],) * dims, extent / (_SIDES[dims] - 1))
    unmoved = rotated_by(torch.diag_embed(torch.ones_like(spacing)))
    pose = unmoved._replace(translation=row(padding[:, 0] - padding[:, 1]) * spacing / 2)
    assert isinstance(grid.spacing, Tensor)
    centre = row(box_centre(organ.box, shape)) * spacing
    return TrainingShapes(
        resample_distances(sdm, spacing, pose, grid), grid.spacing, centre, moments
    )


def join_shapes(shapes: list[TrainingShapes]) -> TrainingShapes:
    """One batch of them all."""
    columns = zip(*((*shape[:3], *shape.moments) for shape in shapes), strict=True)
    sdm, spacing, centre, *moments = map(torch.cat, columns)
    return TrainingShapes(sdm, spacing, centre, Moments(*moments))
