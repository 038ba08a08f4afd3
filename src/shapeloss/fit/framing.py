"""Choosing the model's frame, and each mask's first pose in it."""

import math

import torch
from torch import Tensor

from shapeloss.fit.training_shapes import TrainingShapes
from shapeloss.geometry.moments import principal_axes
from shapeloss.geometry.pose import Pose, shifted_by
from shapeloss.geometry.sampling import Grid, centred_positions, resample_distances
from shapeloss.shape_model.frame import TRUNCATION, Frame

# Enough that the grid is not what limits the Dice of a rebuilt kidney or heart.
DEFAULT_CELLS = {2: 6_000, 3: 30_000}
MAX_CELLS = 300_000


def upright_poses(shapes: TrainingShapes) -> Pose:
    """Each organ's centroid, size and principal axes, whichever way those point."""
    moments = shapes.moments
    scale = moments.radius / moments.radius.median()
    return Pose(principal_axes(moments.covariance), moments.centroid, scale)


def shared_pose(shapes: TrainingShapes) -> tuple[Tensor, Pose]:
    """For aligned data: the mean centroid `(D,)` in the images, and the same pose in every box."""
    origin = (shapes.centre + shapes.moments.centroid).mean(0)
    return origin, shifted_by(origin - shapes.centre)


def choose_frame(shapes: TrainingShapes, poses: Pose, cells: int) -> Frame:
    """A grid of about `cells` cubic cells that holds nearly every organ and its band."""
    radius = shapes.moments.radius.median().item()
    extents = torch.stack([_half_extent(shapes, poses, i) for i in range(len(shapes.sdm))])
    truncation = TRUNCATION * radius
    half = (extents.quantile(0.95, dim=0) + truncation).tolist()
    step = (math.prod(2 * length for length in half) / cells) ** (1 / len(half))
    shape = tuple(2 * max(round(length / step), 2) + 1 for length in half)
    return Frame(shape, step, radius, truncation)


def align_all(shapes: TrainingShapes, poses: Pose, grid: Grid, truncation: float) -> Tensor:
    """Every shape on `grid`, `(N, C, *grid.shape)`."""
    aligned = shapes.sdm.new_empty(*shapes.sdm.shape[:2], *grid.shape)
    for rows, sdm, spacing, _ in shapes.batches():
        aligned[rows] = resample_distances(sdm, spacing, poses.select(rows), grid)
    return aligned.clamp_(-truncation, truncation)


def _half_extent(shapes: TrainingShapes, poses: Pose, index: int) -> Tensor:
    sdm, spacing = shapes.sdm[index].amin(0), shapes.spacing[index]
    # A very thin organ may fall between the samples.
    near = sdm <= sdm.min().clamp(min=0)
    points = centred_positions(len(sdm), sdm)[near.nonzero()] * spacing
    rotation, translation, scale = (part[index] for part in poses)
    return ((points - translation) @ rotation).abs().amax(0) / scale
