"""From shapes that were drawn from the posterior to the probability of each structure."""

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
from shapeloss.shape_model.frame import Frame
from shapeloss.tasks.complete.observations import Observations
from shapeloss.tasks.complete.settings import Settings


def render(
    maps: Tensor, pose: Pose, frame: Frame, seen: Observations, crop: Grid, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Some shapes' mean distance `(1, C, *crop.shape)`, its deviation, and their mean voxel count.

    Their aligned `maps` are `(N, C, *G)`. `pose` and `seen` are measured from the crop's centre.
    """
    spacing = crop.spacing
    assert isinstance(spacing, Tensor)
    sizes = torch.tensor(crop.shape) * spacing[0]
    steps = spacing.clamp(min=(sizes.prod().item() / settings.most_cells) ** (1 / frame.dims))
    grid = Grid(tuple((sizes / steps[0]).ceil().int().tolist()), steps)
    placed = resample_distances(maps, frame.step, pose.inverse(), grid)
    variance, mean = torch.var_mean(placed, 0, keepdim=True)
    shift = _regress_errors(mean, steps, seen, spacing.min().item(), frame.radius, settings)
    volumes = (placed < -shift).flatten(2).sum(2).float().mean(0) * (steps / spacing).prod()
    variance += (settings.model_error * frame.radius) ** 2
    both = torch.cat([mean + shift, variance.sqrt()], 1)
    unmoved = rotated_by(torch.eye(frame.dims).float()[None])
    distance, deviation = resample(both, steps, unmoved, crop).chunk(2, 1)
    return distance, deviation, volumes


def keep_volume(inside: Tensor, volumes: Tensor, negligible: float) -> Tensor:
    """Raise the odds of each structure `(C, *S)` until its likeliest voxels number `volumes`.

    Shapes that may lie here or there share only their core, so a cut at one half is too small: by
    a tenth from one slice, and by most of the organ from one click.
    """
    rows = inside.flatten(1)
    ranks = (rows.shape[1] - volumes).long().clamp(min=1).tolist()
    levels = torch.stack([row.kthvalue(rank).values for row, rank in zip(rows, ranks, strict=True)])
    return (rows.logit() - levels.clamp(negligible, 0.5).logit()[:, None]).sigmoid().view_as(inside)


def _regress_errors(
    mean: Tensor, steps: Tensor, seen: Observations, voxel: float, radius: float, settings: Settings
) -> Tensor:
    """The smooth change that leads `mean` through the drawn outlines: a Gaussian process's mean."""
    side = 1 - 2 * seen.inside
    error = side * voxel / 2 - sample_points(mean, steps, seen.points[None])[0].T
    # An outline fixes the distance. Any other label only sets a limit, which matters if broken.
    error *= seen.on_outline | (side * error > 0)
    used = (error != 0).any(1)
    points, error = seen.points[used], error[used]

    def kernel(first: Tensor) -> Tensor:  # Matérn 3/2
        apart = torch.cdist(first, points).mul_(math.sqrt(3) / (settings.error_length * radius))
        return (1 + apart).mul_(apart.neg().exp_())

    noise = settings.label_noise * torch.eye(len(points)).float()
    weights = torch.linalg.solve(kernel(points) + noise, error)
    axes = [centred_positions(n, mean) * s for n, s in zip(mean.shape[2:], steps[0], strict=True)]
    shifts = [kernel(cells) @ weights for cells in torch.cartesian_prod(*axes).split(1024)]
    return torch.cat(shifts).T.reshape(mean.shape)
