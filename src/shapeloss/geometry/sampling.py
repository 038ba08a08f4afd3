"""All resampling between grids, in physical units.

Nothing outside this file knows of `grid_sample`'s reversed, normalised axes.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.geometry.pose import Pose


class Grid(NamedTuple):
    """Voxel centres around the origin.

    Attributes:
        shape: Voxels along each axis.
        spacing: One length for all axes, or `(B, D)`.
    """

    shape: tuple[int, ...]
    spacing: Tensor | float


def centred_positions(size: int, like: Tensor) -> Tensor:
    """The positions of an axis's voxels, in voxels from its centre."""
    return torch.arange((1 - size) / 2, size / 2, dtype=like.dtype, device=like.device)


def resample(image: Tensor, spacing: Tensor | float, pose: Pose, grid: Grid) -> Tensor:
    """Read `image` `(B, C, *S)` at `pose(u)` for each point `u` of `grid`, repeating its border."""
    return _interpolate(image, _land(grid, pose, spacing))


def resample_distances(
    sdm: Tensor, spacing: Tensor | float, pose: Pose, grid: Grid | Tensor
) -> Tensor:
    """Like `resample`, but distances keep growing past the border, and come in the grid's units.

    In place of a grid it takes any points `(B, D, P)`, and then gives `(B, C, P, 1...)`.
    """
    positions, overshoot = _land(grid, pose, spacing), []
    for axis, (position, size) in enumerate(zip(positions, sdm.shape[2:], strict=True)):
        step = per_sample(spacing[:, axis], position) if isinstance(spacing, Tensor) else spacing
        overshoot.append(F.softshrink(position, (size - 1) / 2) * step)
    beyond = (torch.stack(overshoot, 1).square().sum(1, keepdim=True) + 1e-20).sqrt()
    values = _interpolate(sdm, positions) + beyond
    return values / per_sample(pose.scale, values)


@torch.no_grad()
def nearest_cells(size: Sequence[int], spacing: Tensor, pose: Pose, shape: Tensor) -> Tensor:
    """The flat index, in `int32`, of the cell of a posed grid that each voxel is nearest.

    Args:
        size: The images' size `S`.
        spacing: Theirs, `(B, D)`.
        pose: From the grid, whose cells are 1 wide, to the images.
        shape: Each grid's cells along each axis, `(B, D)`.

    Returns:
        `(B, *S)`. Voxels beyond the grid go to its border.
    """
    matrix = pose.rotation.mT / pose.scale[:, None, None]
    last = shape - 1
    offset = last / 2 - (matrix * pose.translation[:, None]).sum(2)
    positions = _walk(matrix * spacing[:, None], offset, size)
    for axis, position in enumerate(positions):
        torch.minimum(
            position.round_().clamp_(min=0), per_sample(last[:, axis], position), out=position
        )
        if axis:
            position.add_(positions[axis - 1].mul_(per_sample(shape[:, axis], position)))
    return positions[-1].nan_to_num_().int()


def sample_points(image: Tensor, spacing: Tensor | float, points: Tensor) -> Tensor:
    """Like `resample`, at the physical `points` `(B, M, D)`. The result is `(B, C, M)`."""
    voxels = points / (spacing[:, None] if isinstance(spacing, Tensor) else spacing)
    rows = voxels.view(len(points), -1, *[1] * (image.ndim - 3), image.ndim - 2)
    return _interpolate(image, list(rows.unbind(-1))).flatten(2)


def _land(grid: Grid | Tensor, pose: Pose, spacing: Tensor | float) -> list[Tensor]:
    """Where `pose` takes the grid: per image axis `(B, *grid.shape)`, in centred voxels."""
    matrix = pose.rotation * pose.scale[:, None, None]
    if isinstance(grid, Grid):
        steps = grid.spacing
        matrix = matrix * (steps[:, None] if isinstance(steps, Tensor) else steps)
    matrix = matrix / (spacing[:, :, None] if isinstance(spacing, Tensor) else spacing)
    offset = pose.translation / spacing
    if isinstance(grid, Grid):
        return _walk(matrix, offset, grid.shape)
    positions = offset[:, :, None]
    for column, along in zip(matrix.split(1, 2), grid.split(1, 1), strict=True):
        positions = torch.addcmul(positions, column, along)
    return list(positions.view(*positions.shape, *[1] * (grid.shape[1] - 1)).unbind(1))


def _walk(matrix: Tensor, offset: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """`matrix @ u + offset` for each centred index `u` of a grid: one `(B, *shape)` per row."""
    steps = [centred_positions(size, matrix) for size in shape]
    for axis, step in enumerate(steps[:-1]):
        slope = matrix[:, :, axis].view(*matrix.shape[:2], *[1] * (axis + 1))
        offset = torch.addcmul(offset.unsqueeze(-1), slope, step)
    along = (matrix[:, :, -1:] * steps[-1]).view(
        *matrix.shape[:2], *[1] * (len(shape) - 1), shape[-1]
    )
    return list(map(torch.add, offset.unsqueeze(-1).unbind(1), along.unbind(1)))


def _interpolate(image: Tensor, positions: list[Tensor]) -> Tensor:
    # Both routes would turn a NaN into a border value, and a diverged run would look healthy.
    corner = torch.stack([position.flatten(1)[:, 0] for position in positions]).sum(0)
    positions = [position.nan_to_num() for position in positions]
    # On CUDA the backward of grid_sample has no deterministic form.
    route = _gather if torch.are_deterministic_algorithms_enabled() else _grid_sample
    values = route(image, positions)
    return values + 0 * per_sample(corner, values)


def _grid_sample(image: Tensor, positions: list[Tensor]) -> Tensor:
    scaled = [position * (2 / n) for position, n in zip(positions, image.shape[2:], strict=True)]
    where = torch.stack(scaled[::-1], dim=-1)
    return F.grid_sample(image, where, padding_mode="border", align_corners=False)


def _gather(image: Tensor, positions: list[Tensor]) -> Tensor:
    sizes = image.shape[2:]
    neighbours = []
    for axis, (position, size) in enumerate(zip(positions, sizes, strict=True)):
        index = (position.flatten(1) + (size - 1) / 2).clamp(0, size - 1)
        low = index.detach().floor()
        high = (low + 1).clamp(max=size - 1)
        stride = math.prod(sizes[axis + 1 :])
        neighbours.append(
            [(low.long() * stride, 1 - index + low), (high.long() * stride, index - low)]
        )
    corners = list(itertools.product(*neighbours))
    cells = torch.stack([torch.stack([cell for cell, _ in c]).sum(0) for c in corners], 1)
    weights = torch.stack([reduce(torch.mul, [weight for _, weight in c]) for c in corners], 1)
    batch, channels = image.shape[:2]
    values = image.flatten(2).gather(2, cells.flatten(1).unsqueeze(1).expand(-1, channels, -1))
    values = (values.unflatten(2, cells.shape[1:]) * weights.unsqueeze(1)).sum(2)
    return values.view(batch, channels, *positions[0].shape[1:])


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shape `values` `(B,)` to broadcast over the samples of `like`."""
    return values.reshape(len(values), *[1] * (like.ndim - 1))
