"""Choosing the model's frame, and each mask's first pose in it."""

import math

import torch
from torch import Tensor

from shapeloss.fitting.specimens import TRUNCATION, Specimens
from shapeloss.geometry.moments import principal_axes
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, centred_positions, resample_distances
from shapeloss.model.frame import Frame

DEFAULT_CELLS = {2: 6_000, 3: 30_000}
MAX_CELLS = 300_000


def upright_poses(specimens: Specimens) -> Pose:
    """Each organ's centroid, size and principal axes, whichever way those point."""
    moments = specimens.moments
    scale = moments.radius / moments.radius.median()
    return Pose(principal_axes(moments.covariance), moments.centroid, scale)


def shared_pose(specimens: Specimens) -> tuple[Tensor, Pose]:
    """For aligned data: the mean centroid `(D,)` in the images, and the same pose in every box."""
    origin = (specimens.centre + specimens.moments.centroid).mean(0)
    rotation = torch.diag_embed(torch.ones_like(specimens.centre))
    return origin, Pose(rotation, origin - specimens.centre, torch.ones_like(rotation[:, 0, 0]))


def choose_frame(specimens: Specimens, poses: Pose, cells: int) -> Frame:
    """A grid of about `cells` cubic cells that holds nearly every organ and its band."""
    radius = specimens.moments.radius.median().item()
    extents = torch.stack([_half_extent(specimens, poses, i) for i in range(len(specimens.sdm))])
    truncation = TRUNCATION * radius
    half = (extents.quantile(0.95, dim=0) + truncation).tolist()
    step = (math.prod(2 * length for length in half) / cells) ** (1 / len(half))
    shape = tuple(2 * max(round(length / step), 2) + 1 for length in half)
    return Frame(shape, step, radius, truncation)


def align_all(specimens: Specimens, poses: Pose, grid: Grid, truncation: float) -> Tensor:
    """Every specimen on `grid`, `(N, 1, *grid.shape)`."""
    aligned = specimens.sdm.new_empty(len(specimens.sdm), 1, *grid.shape)
    for rows, sdm, spacing, _ in specimens.batches():
        aligned[rows] = resample_distances(sdm, spacing, poses.select(rows), grid)
    return aligned.clamp_(-truncation, truncation)


def _half_extent(specimens: Specimens, poses: Pose, index: int) -> Tensor:
    sdm, spacing = specimens.sdm[index, 0], specimens.spacing[index]
    # A very thin organ may fall between the samples.
    near = sdm <= sdm.min().clamp(min=0)
    points = centred_positions(len(sdm), sdm)[near.nonzero()] * spacing
    rotation, translation, scale = (part[index] for part in poses)
    return ((points - translation) @ rotation).abs().amax(0) / scale
