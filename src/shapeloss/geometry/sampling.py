"""All resampling between grids, in physical units.

Nothing outside this file knows of `grid_sample`'s reversed, normalised axes.
"""

import itertools
import math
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
    return torch.arange(size, dtype=like.dtype, device=like.device) - (size - 1) / 2


def resample(image: Tensor, spacing: Tensor | float, pose: Pose, grid: Grid) -> Tensor:
    """Read `image` `(B, C, *S)` at `pose(u)` for each point `u` of `grid`, repeating its border."""
    return _interpolate(image, _land(grid, pose, spacing))


def resample_distances(sdm: Tensor, spacing: Tensor | float, pose: Pose, grid: Grid) -> Tensor:
    """Like `resample`, but distances keep growing past the border, and come in the grid's units."""
    positions = _land(grid, pose, spacing)
    overshoot = []
    for axis, (position, size) in enumerate(zip(positions, sdm.shape[2:], strict=True)):
        step = per_sample(spacing[:, axis], position) if isinstance(spacing, Tensor) else spacing
        overshoot.append(F.relu(position.abs() - (size - 1) / 2) * step)
    beyond = (torch.stack(overshoot, 1).square().sum(1, keepdim=True) + 1e-20).sqrt()
    values = _interpolate(sdm, positions) + beyond
    return values / per_sample(pose.scale, values)


def sample_points(image: Tensor, spacing: Tensor | float, points: Tensor) -> Tensor:
    """Like `resample`, at the physical `points` `(B, M, D)`. The result is `(B, C, M)`."""
    voxels = points / (spacing[:, None] if isinstance(spacing, Tensor) else spacing)
    rows = voxels.view(len(points), -1, *[1] * (image.ndim - 3), image.ndim - 2)
    return _interpolate(image, list(rows.unbind(-1))).flatten(2)


def splat(image: Tensor, spacing: Tensor, pose: Pose, grid: Grid) -> Tensor:
    """Add each voxel of `image` `(B, 1, *S)` to the nearest cell of the posed `grid`.

    Sampling a fine image on a coarse grid would skip most voxels; here each counts once, and gets
    a gradient. Voxels beyond the grid go to its border.
    """
    batch, cells = len(image), math.prod(grid.shape)
    with torch.no_grad():
        back = pose.inverse()
        # Cells are numbered from the grid's corner, and positions from its centre.
        centre = torch.stack([torch.full_like(back.scale, (n - 1) / 2) for n in grid.shape], 1)
        back = back._replace(translation=back.translation + centre * grid.spacing)
        positions = _land(Grid(tuple(image.shape[2:]), spacing), back, grid.spacing)
        cell = positions[0].round_().clamp_(0, grid.shape[0] - 1)
        for position, size in zip(positions[1:], grid.shape[1:], strict=True):
            cell = position.round_().clamp_(0, size - 1).add_(cell, alpha=size)
        first = torch.arange(batch, dtype=torch.int32, device=image.device) * cells
        cell = cell.nan_to_num_().int().add_(per_sample(first, cell))
    sums = image.new_zeros(batch * cells).index_add(0, cell.flatten(), image.flatten())
    return sums.view(batch, 1, *grid.shape)


def _land(grid: Grid, pose: Pose, spacing: Tensor | float) -> list[Tensor]:
    """Where `pose` takes the grid: per image axis `(B, *grid.shape)`, in centred voxels."""
    matrix = pose.rotation * pose.scale[:, None, None]
    matrix = matrix * (grid.spacing[:, None] if isinstance(grid.spacing, Tensor) else grid.spacing)
    matrix = matrix / (spacing[:, :, None] if isinstance(spacing, Tensor) else spacing)
    offset = pose.translation / spacing
    steps = [centred_positions(size, matrix) for size in grid.shape]
    positions = []
    for row, position in zip(matrix.unbind(1), offset.unbind(1), strict=True):
        for slope, step in zip(row.unbind(1), steps, strict=True):
            position = position.unsqueeze(-1)
            position = position + per_sample(slope, position) * step
        positions.append(position)
    return positions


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
