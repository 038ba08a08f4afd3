"""The shapes that a model can draw, and how their maps change with pose and modes."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.pose import Pose, pose_from_parameters
from shapeloss.geometry.rotation import count_angles, skew
from shapeloss.geometry.sampling import Grid, centred_positions, resample
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.frame import Frame


class Shape(NamedTuple):
    """A pose, and coefficients `z` `(B, K)` in standard deviations."""

    pose: Pose
    coefficients: Tensor


class ShapeSpace(Module):
    """The aligned maps `φ = φ̄ + Q z` of one model, on its own grid or the `coarse` one.

    The `P` unknowns are a change of pose, as for `pose_from_parameters`, and then one of `z`.

    Args:
        frame: The model's.
        mean: `φ̄`, `(C, *G)`.
        modes: `Q`, `(K, C, *G)`, each one standard deviation long.
        coarse: Whether to keep only every second cell.
        scales: The range that a shape's scale stays in.

    Attributes:
        mean: Flattened to `(N,)`, for `N = C * cells`.
        jacobian: `∂φ/∂θ` at the mean shape, `(P, N)`.
    """

    mean: Tensor
    jacobian: Tensor

    def __init__(
        self,
        frame: Frame,
        mean: Tensor,
        modes: Tensor,
        *,
        coarse: bool,
        scales: tuple[float, float],
    ) -> None:
        super().__init__()
        self.frame, self.scales, self.channels = frame, scales, len(mean)
        self.grid = frame.coarse_grid if coarse else frame.grid
        self.step = frame.step * (1 + coarse)
        # Moving the shape one way is moving the image under it the other.
        by_pose = -pose_jacobian(mean, frame.step, frame.radius).transpose(0, 1)
        self.pose_size, self.num_modes = len(by_pose), len(modes)
        maps = torch.cat([mean[None], by_pose, modes])
        maps = (frame.coarsen(maps) if coarse else maps).flatten(1)
        self.register_state("mean", maps[0], saved=False)
        self.register_state("jacobian", maps[1:], saved=False)

    @classmethod
    def of(cls, model: FittedModel, *, coarse: bool) -> Self:
        """On the CPU. Its shapes may be half as wide as is plausible, as a shrunken organ is."""
        mean, modes = (part.cpu().float() for part in model.basis.scaled())
        smallest, largest = model.limits.plausible_scales
        return cls(model.frame, mean, modes, coarse=coarse, scales=(smallest / 2, largest))

    def distances(self, shape: Shape) -> Tensor:
        """`φ`, `(B, N)`."""
        return torch.addmm(self.mean, shape.coefficients, self.jacobian[self.pose_size :])

    def move(self, shape: Shape, change: Tensor) -> Shape:
        """Apply a change `(B, P)` of the unknowns."""
        step = pose_from_parameters(change[:, : self.pose_size], self.frame.radius)
        rotation, translation, scale = shape.pose.compose(step)
        pose = Pose(rotation, translation, scale.clamp(*self.scales))
        return Shape(pose, shape.coefficients + change[:, self.pose_size :])

    def render(self, shape: Shape, image: Grid) -> Tensor:
        """`φ` in an image, `(B, C, *S)`. It is in truncations, so it levels off at about ±1."""
        maps = self.distances(shape).view(-1, self.channels, *self.grid.shape)
        maps = F.pad(maps / self.frame.truncation, [1, 1] * self.frame.dims, value=1.0)
        return resample(maps, self.step, shape.pose.inverse(), image)

    def surface_metric(self) -> tuple[Tensor, float]:
        """The form `(P, P)` that gives a change's mean squared shift of the surface, in radii.

        With it comes the factor that turns a sum over cells into such a mean.
        """
        # Each cell counts by the density with which the surface passes through it.
        jacobian = self.jacobian.double()
        variance = jacobian[self.pose_size :].square().sum(0) + self.step**2 / 4
        density = (-self.mean.square() / (2 * variance)).exp() / (2 * math.pi * variance).sqrt()
        share = 1 / (density.sum().item() * self.frame.radius**2)
        return (jacobian * density * share) @ jacobian.mT, share


def pose_jacobian(maps: Tensor, step: float, radius: float) -> Tensor:
    """The derivative `(B, 4 or 7, *G)` of aligned `maps` `(B, *G)` by each pose parameter."""
    dims = maps.ndim - 1
    normals = torch.stack(torch.gradient(maps, spacing=step, dim=list(range(1, dims + 1))), 1)
    axes = [centred_positions(size, maps) * step for size in maps.shape[1:]]
    points, normals = (
        torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1),
        normals.flatten(2),
    )
    generators = skew(torch.eye(count_angles(dims), dtype=maps.dtype, device=maps.device))
    rotating = (normals.unsqueeze(1) * (generators @ points)).sum(2)
    # Distances are divided by the scale too, except on the plateau, where the gradient is zero.
    growing = (normals * points).sum(1) - maps.flatten(1) * normals.square().sum(1).sqrt()
    columns = torch.cat([normals * radius, rotating, growing.unsqueeze(1)], 1)
    return columns.unflatten(2, maps.shape[1:])
