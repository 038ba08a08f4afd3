"""Moving a shape until it agrees with the labels."""

from __future__ import annotations  # torch 2.6 cannot trace the annotations of inner functions

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import nearest_cells
from shapeloss.matching.matcher import prior_precision
from shapeloss.matching.settings import Teaching
from shapeloss.matching.solver import Solver
from shapeloss.matching.space import Shape, ShapeSpace


class Anchor(Module):
    """Logistic regression of the labels on pose and modes, with a given shape as the prior's mean.

    With a cell's mean label `y`, and the settings' `margin` `m` and `network_error` `σ`,

        ρ(φ) = w · BCE(sigmoid(-φ / m), y),    Λ = surface_metric / σ² + prior_precision

    `w` is 0 in a cell with no label. It and `m` fall with the number of labels on the surface.
    """

    _cells: Tensor
    _border: Tensor  # 1 in the outermost cells, which also take the labels beyond them

    def __init__(self, space: ShapeSpace, settings: Teaching) -> None:
        super().__init__()
        self.settings, shape = settings, space.grid.shape
        precision = space.surface_metric()[0] / settings.network_error**2 + prior_precision(space)
        self.solver = Solver(space, precision, 0.0)
        border = F.pad(torch.zeros([size - 2 for size in shape]), [1, 1] * len(shape), value=1.0)
        self.register_state("_cells", torch.tensor(shape).float(), saved=False)
        self.register_state("_border", border.flatten().float(), saved=False)

    def forward(
        self, shape: Shape, truth: Tensor, known: Tensor, spacing: Tensor
    ) -> tuple[Shape, Tensor]:
        """The moved shape, and whether `(B,)` a mark lies beyond its frame, on another organ."""
        space, settings = self.solver.space, self.settings
        inside, labelled = self._bin(shape.pose, truth, known, spacing)
        near = space.distances(shape).view_as(inside).abs().amin(1) < space.step
        sparse = 1 / (1 + (labelled[:, 0] * near).sum(1, keepdim=True) / settings.independent_cells)
        margin = settings.outline_margin + (settings.margin - settings.outline_margin) * sparse
        margin = margin * space.frame.radius
        weight = (labelled * (sparse / margin)[..., None]).expand_as(inside).flatten(1)

        def logistic(sdm: Tensor) -> tuple[Tensor, Tensor]:
            fitted = (sdm / -margin).sigmoid()
            error = inside.flatten(1) - fitted
            # Far on the wrong side the curvature vanishes and a step would overshoot, so the error
            # adds to it.
            return weight * error, weight / margin * (fitted - fitted.square() + error.abs() / 4)

        moved = self.solver(lambda _: logistic, shape, steps=settings.anchor_steps)
        return moved, (inside * self._border).flatten(1).amax(1) > 0

    def _bin(
        self, pose: Pose, truth: Tensor, known: Tensor, spacing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean label `(B, C, cells)` of each cell, and whether `(B, 1, cells)` it has any.

        Each labelled voxel is added to its cell, since sampling the image would miss most clicks.
        """
        in_cells = Pose(pose.rotation, pose.translation, pose.scale * self.solver.space.step)
        cells = nearest_cells(known.shape[2:], spacing, in_cells, self._cells.expand_as(spacing))
        counted = torch.cat([truth, known], 1).flatten(2)
        sums = counted.new_zeros(*counted.shape[:2], len(self._border))
        sums.scatter_add_(2, cells.flatten(1).long()[:, None].expand_as(counted), counted)
        return sums[:, :-1] / sums[:, -1:].clamp(min=1), sums[:, -1:].clamp(max=1)
