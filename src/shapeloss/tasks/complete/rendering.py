"""From a posterior over shapes to the probability of each structure in each voxel."""

import math

import torch
from torch import Tensor

from shapeloss.geometry.pose import Pose, rotated_by
from shapeloss.geometry.sampling import (
    Grid,
    centred_positions,
    resample,
    resample_distances,
    sample_points,
)
from shapeloss.tasks.complete.observations import Observations
from shapeloss.tasks.complete.posterior import Posterior, ShapeSpace

# Shapes are compared on a grid of at most this many cells, as fine as the model's own.
_MOST_CELLS = 40_000
# What the modes miss, as a Gaussian process. Its standard deviation and its reach are in radii,
# and its noise is a share of its variance.
_DETAIL, _DETAIL_REACH, _DETAIL_NOISE = 0.05, 0.4, 0.05


def render(
    space: ShapeSpace, posterior: Posterior, labels: Observations, centre: Tensor, crop: Grid
) -> tuple[Tensor, Tensor]:
    """The mean signed distance `(1, C, *crop.shape)` about `centre`, and its standard deviation."""
    frame, spacing = space.frame, crop.spacing
    assert isinstance(spacing, Tensor)
    sizes = torch.tensor(crop.shape) * spacing[0]
    steps = spacing.clamp(min=(sizes.prod().item() / _MOST_CELLS) ** (1 / frame.dims))
    grid = Grid(tuple((sizes / steps[0]).ceil().int().tolist()), steps)

    pose, coefficients = posterior.draw()
    back = Pose(pose.rotation, pose.translation - centre, pose.scale).inverse()
    maps = resample_distances(space.maps(coefficients), frame.step, back, grid)
    variance, mean = torch.var_mean(maps, 0, keepdim=True)
    shift, doubt = _bend(mean, grid, labels, centre, spacing.min().item(), frame.radius)
    both = torch.cat([mean + shift, (variance + doubt).sqrt()], 1)
    unmoved = rotated_by(torch.eye(frame.dims).float()[None])
    distance, deviation = resample(both, steps, unmoved, crop).chunk(2, 1)
    return distance, deviation


def keep_volume(inside: Tensor) -> Tensor:
    """Shift the odds of each structure `(C, *S)` until its likeliest voxels fill its mean volume.

    Shapes that may lie here or there share only their core, so a cut at one half is too small: by
    a tenth from one slice, and by most of the organ from one click.
    """
    rows = inside.flatten(1)
    ranks = (rows.shape[1] - rows.sum(1)).long().clamp(min=1).tolist()
    levels = torch.stack([row.kthvalue(rank).values for row, rank in zip(rows, ranks, strict=True)])
    return (rows.logit() - levels.clamp(0.05, 0.5).logit()[:, None]).sigmoid().view_as(inside)


def _bend(
    mean: Tensor, grid: Grid, labels: Observations, centre: Tensor, voxel: float, radius: float
) -> tuple[Tensor, Tensor]:
    """The smooth change that leads `mean` through the drawn outlines, and the variance left."""
    assert isinstance(grid.spacing, Tensor)
    points = labels.points - centre
    distance = sample_points(mean, grid.spacing, points[None])[0].T
    side = 1 - 2 * labels.inside
    error = side * voxel / 2 - distance
    # An outline fixes the distance of the structures that it bounds. Any other label only sets a
    # limit, which matters where it is broken.
    bounded = labels.on_outline[:, None] & (distance.abs() < 3 * _DETAIL * radius + voxel)
    error = error * (bounded | (side * error > 0))
    used = (error != 0).any(1)
    points, error = points[used], error[used]

    def kernel(first: Tensor) -> Tensor:  # Matérn 3/2
        apart = torch.cdist(first, points).mul_(math.sqrt(3) / (_DETAIL_REACH * radius))
        return (1 + apart).mul_(apart.neg().exp_())

    noise = _DETAIL_NOISE * torch.eye(len(points)).float()
    weights = torch.linalg.solve(kernel(points) + noise, error)
    axes = [
        centred_positions(n, mean) * step
        for n, step in zip(grid.shape, grid.spacing[0], strict=True)
    ]
    shifts, nearness = [], []
    for cells in torch.cartesian_prod(*axes).split(1024):
        alike = kernel(cells)
        shifts.append(alike @ weights)
        nearness.append(torch.nn.functional.pad(alike, [0, 1]).amax(1))
    # The nearest point alone stands for all: the exact variance would cost M times as much.
    left = 1 - torch.cat(nearness).square() / (1 + _DETAIL_NOISE)
    return torch.cat(shifts).T.reshape(mean.shape), (_DETAIL * radius) ** 2 * left.view(grid.shape)
