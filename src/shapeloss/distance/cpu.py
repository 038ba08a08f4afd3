"""The transform on the CPU: runs the numba kernels on as many threads as torch uses."""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.memory import empty_floats
from shapeloss._utils.threads import run
from shapeloss.distance.cpu_volumes import count_tiles, cross_planes, survey, within_planes

_AS_VOLUME = {1: [2], 2: [0, 2], 3: [0, 1, 2]}
"""Which axes of a volume a mask's own become: an image's rows are planes, for threads to share."""


def cpu_distance(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """The map of a contiguous bool `(B, C, *S)` mask, at a float32 `(B, D)` spacing."""
    batch, channels, *grid = mask.shape
    count, axes = batch * channels, _AS_VOLUME[len(grid)]
    shape, steps = np.ones(3, np.int64), np.ones((count, 3))
    given = spacing.numpy().astype(np.float64).repeat(channels, axis=0)
    shape[axes], steps[:, axes] = grid, given
    depth, height, width = shape.tolist()
    limits = np.linalg.norm(given * grid, axis=1) if truncate is None else np.full(count, truncate)

    masks = mask.numpy().view(np.uint8).reshape(count, depth, height, width)
    sdm = empty_floats(mask.numel())
    boxes, windows = survey(masks, steps, limits)
    arguments = (masks, sdm, steps, limits, boxes, windows)
    stages = [
        (within_planes, count * depth),
        (cross_planes, count * height * count_tiles(width)),
    ]
    run(stages, arguments, mask.numel())
    return torch.from_numpy(sdm.reshape(mask.shape))
