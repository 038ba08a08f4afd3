"""Where a prediction's main body lies, whatever stray blobs surround it."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.moments import Moments, ball_radius, measure_moments
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, centred_positions, resample
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.limits import Limits
from shapeloss.shape_model.orientation import OrientationSearch

# From the deepest point of a kidney, which lies in one pole, to its centroid.
_RECENTRINGS = 3


class Window(NamedTuple):
    """A coarse cube `(B, C, *G)` around the main body, its spacing and its centre, `(B, D)`."""

    evidence: Tensor
    spacing: Tensor
    centre: Tensor


def find_window(frame: Frame, limits: Limits, evidence: Tensor, spacing: Tensor) -> Window:
    """Start at the deepest point of the structures' union, and drift to the centroid.

    `evidence` holds each structure's probability, then one channel more.
    """
    union = _union(evidence[:, :-1])
    inside = union > 0.5
    depth = distance_map(inside, spacing, frame.radius) - union
    body = inside.to(evidence.dtype)
    index, centre = depth.flatten(1).argmin(1), []
    for size in reversed(evidence.shape[2:]):
        centre.append((index % size).to(spacing.dtype) - (size - 1) / 2)
        index = index // size
    scale = _size(frame, limits, measure_moments(body, spacing))
    pose = Pose(
        torch.diag_embed(torch.ones_like(spacing)), torch.stack(centre[::-1], 1) * spacing, scale
    )
    grid = Grid((max(frame.coarse_grid.shape) + 2,) * frame.dims, frame.coarse_grid.spacing)
    steps = (scale * grid.spacing)[:, None].expand_as(spacing)
    for _ in range(_RECENTRINGS):
        drift = _moments(resample(body, spacing, pose, grid), steps).centroid
        pose = Pose(pose.rotation, pose.translation + drift, scale)
    return Window(resample(evidence, spacing, pose, grid), steps, pose.translation)


def first_guesses(search: OrientationSearch, limits: Limits, window: Window) -> list[Pose]:
    """Poses within the window: the best orientation, in each of its flips."""
    frame, probability = search.frame, window.evidence[:, :-1]
    moments = _moments((2 * _union(probability) - 0.5).clamp(0, 1), window.spacing)
    sdm = distance_map(probability > 0.5, window.spacing, None).to(probability.dtype)
    axes = search(sdm, window.spacing, moments)[0].unbind(2)
    scale = _size(frame, limits, moments)
    return [
        Pose(torch.stack(list(map(torch.mul, axes, signs)), 2), moments.centroid, scale)
        for signs in itertools.product(*[[1, -1]] * frame.dims)
    ]


def _union(probability: Tensor) -> Tensor:
    return probability.sum(1, keepdim=True).clamp(max=1)


def _moments(cube: Tensor, spacing: Tensor) -> Moments:
    """Of the ball inside `cube`, since its corners would favour some directions."""
    side = cube.shape[2]
    squares = [centred_positions(side, cube).square()] * (cube.ndim - 2)
    ball = torch.stack(torch.meshgrid(squares, indexing="ij")).sum(0) < (side / 2 - 1) ** 2
    return measure_moments(cube * ball, spacing)


def _size(frame: Frame, limits: Limits, moments: Moments) -> Tensor:
    return (ball_radius(moments) / frame.radius).clamp(*limits.plausible_scales)
