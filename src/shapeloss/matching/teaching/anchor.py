"""Moving a shape until it agrees with the labels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import nearest_cells
from shapeloss.matching.teaching.coarse_model import CoarseModel, Shape

_STEPS = 3
# How far the network's surface is thought to err, in radii. A third of this gives better masks and
# worse networks, which average out a click's noise but learn slowly from a timid correction.
_PLAY = 0.12
# A label pulls until it lies about this many radii inside its structure: far for a lone click,
# which is more likely in the middle than at the edge, and little on a drawn outline.
_LONE_MARGIN, _OUTLINE_MARGIN = 0.1, 0.03
# Labels near the surface repeat each other: however many cells they fill, they count as this many.
_INDEPENDENT_CELLS = 8


class AlignedLabels(NamedTuple):
    """The mean label `(B, C, cells)` of each cell, and whether `(B, 1, cells)` it has any."""

    inside: Tensor
    labelled: Tensor


class Anchor(Module):
    """Logistic regression of the labels on pose and modes, with a given shape as the prior's mean.

    Attributes:
        root: Of the prior's covariance, `(P, P)`.
        slopes: The model's, along the rows of `root`.
        border: 1 in the outermost cells, which also take the labels beyond them.
    """

    root: Tensor
    slopes: Tensor
    cells: Tensor
    border: Tensor

    def __init__(self, model: CoarseModel) -> None:
        super().__init__()
        self.model = model
        covariance = torch.linalg.inv(model.metric()[0] / _PLAY**2 + model.precision())
        root = torch.linalg.cholesky(covariance).mT.float()
        self.register_state("root", root, saved=False)
        self.register_state("slopes", root @ model.slopes, saved=False)
        self.register_state("cells", torch.tensor(model.shape).float(), saved=False)
        inner = root.new_zeros([size - 2 for size in model.shape])
        border = F.pad(inner, [1, 1] * inner.ndim, value=1.0)
        self.register_state("border", border.flatten(), saved=False)

    def align(self, pose: Pose, truth: Tensor, known: Tensor, spacing: Tensor) -> AlignedLabels:
        """Add each labelled voxel to its cell, since sampling the image would miss most clicks."""
        in_cells = Pose(pose.rotation, pose.translation, pose.scale * self.model.step)
        cells = nearest_cells(known.shape[2:], spacing, in_cells, self.cells.expand_as(spacing))
        counted = torch.cat([truth, known], 1).flatten(2)
        sums = counted.new_zeros(*counted.shape[:2], self.model.mean.shape[1])
        sums.scatter_add_(2, cells.flatten(1).long()[:, None].expand_as(counted), counted)
        return AlignedLabels(sums[:, :-1] / sums[:, -1:].clamp(min=1), sums[:, -1:].clamp(max=1))

    def forward(self, shape: Shape, labels: AlignedLabels) -> Shape:
        """The moved shape."""
        sdm, inside = self.model.distances(shape), labels.inside.flatten(1)
        at_surface = labels.labelled[:, 0] * (sdm.abs().amin(1) < self.model.step)
        lone = 1 / (1 + at_surface.sum(1, keepdim=True) / _INDEPENDENT_CELLS)
        margin = (
            _OUTLINE_MARGIN + (_LONE_MARGIN - _OUTLINE_MARGIN) * lone
        ) * self.model.frame.radius
        weight = (labels.labelled * lone[..., None]).expand_as(sdm).flatten(1)

        odds, change = sdm.flatten(1) / -margin, sdm.new_zeros(len(sdm), len(self.root))
        for _ in range(_STEPS):
            # Steepest descent, as far as the curvature allows. Far on the wrong side that would
            # vanish and the step overshoot, so the error adds to it.
            fitted = odds.sigmoid()
            error = fitted - inside
            pull = (weight * error) @ self.slopes.mT / margin - change
            effect = (pull / margin) @ self.slopes
            bend = error.abs_().div_(4).add_(fitted).addcmul_(fitted, fitted, value=-1).mul_(weight)
            length = pull.square().sum(1, keepdim=True)
            share = length / (length + bend.mul_(effect).mul_(effect).sum(1, keepdim=True) + 1e-9)
            odds, change = odds.addcmul_(share, effect, value=-1), change + share * pull
        return self.model.move(shape, change @ self.root)

    def marked_beyond(self, labels: AlignedLabels) -> Tensor:
        """Whether `(B,)` a structure is labelled outside the frame, and so on another organ."""
        return (labels.inside * self.border).flatten(1).amax(1) > 0
