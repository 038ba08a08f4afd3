"""A shape model on its coarse grid, linear in pose and modes about the mean shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose, pose_from_parameters
from shapeloss.matching.jacobian import pose_jacobian
from shapeloss.shape_model.fitted import FittedModel

# Of the log scale, nnU-Net's augmentation included.
_SCALE_SPREAD = 0.2


class Shape(NamedTuple):
    """A pose, and coefficients `(B, K)` in standard deviations."""

    pose: Pose
    coefficients: Tensor


class CoarseModel(Module):
    """The `P` unknowns are a change of pose, then the coefficients. `C` counts structures.

    Attributes:
        mean: `(C, cells)`.
        slopes: The change of the maps by each unknown, `(P, C * cells)`.
    """

    mean: Tensor
    slopes: Tensor

    def __init__(self, model: FittedModel) -> None:
        super().__init__()
        frame, basis = model.frame, model.basis
        self.frame, self.shape, self.step = frame, frame.coarse_grid.shape, 2 * frame.step
        self.scales, self.num_modes = model.limits.plausible_scales, model.num_modes
        mean = basis.mean.cpu().float().view(basis.shape)
        modes = (basis.modes.flatten(1) * basis.deviations[:, None]).cpu().float()
        by_pose = -pose_jacobian(mean, frame.step, frame.radius).transpose(0, 1)
        self.pose_size = len(by_pose)
        slopes = torch.cat([by_pose, modes.view(-1, *basis.shape)])
        self.register_state("mean", frame.coarsen(mean).flatten(1), saved=False)
        self.register_state("slopes", frame.coarsen(slopes).flatten(1), saved=False)

    def distances(self, shape: Shape) -> Tensor:
        """The aligned maps `(B, C, cells)`."""
        maps = torch.addmm(self.mean.flatten(), shape.coefficients, self.slopes[self.pose_size :])
        return maps.view(-1, *self.mean.shape)

    def move(self, shape: Shape, change: Tensor) -> Shape:
        """Add `change` `(B, P)`."""
        move = pose_from_parameters(change[:, : self.pose_size], self.frame.radius)
        rotation, translation, scale = shape.pose.compose(move)
        pose = Pose(rotation, translation, scale.clamp(self.scales[0] / 2, self.scales[1] * 2))
        return Shape(pose, shape.coefficients + change[:, self.pose_size :])

    def metric(self) -> tuple[Tensor, Tensor]:
        """The form `(P, P)` that gives a change's mean squared shift of the surface, in radii.

        With it comes the factor that turns a sum over cells into such a mean.
        """
        # Each cell counts by how often the surface passes through it.
        slopes = self.slopes.double()
        variance = slopes[self.pose_size :].square().sum(0) + self.step**2 / 4
        density = (-self.mean.flatten().square() / (2 * variance)).exp()
        density = density / (2 * math.pi * variance).sqrt()
        share = 1 / (density.sum() * self.frame.radius**2)
        return (slopes * density * share) @ slopes.mT, share

    def precision(self) -> Tensor:
        """Of the prior on the unknowns, `(P, P)`. A radius or a radian is one deviation."""
        precision = torch.eye(len(self.slopes), dtype=torch.float64)
        precision[self.pose_size - 1] /= _SCALE_SPREAD**2
        return precision
