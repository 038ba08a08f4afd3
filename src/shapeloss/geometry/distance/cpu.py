"""The transform on the CPU: runs the numba kernels on as many threads as torch uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.distance.cpu_kernels import count_tiles, cross_planes, survey, within_planes

VOXELS_PER_THREAD = 1 << 18
"""With less work than this, a thread takes longer to start than it saves."""

_AS_VOLUME = {1: [2], 2: [0, 2], 3: [0, 1, 2]}
"""Which axes of a volume a mask's own become: an image's rows are planes, for threads to share."""


def cpu_distance(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """The map of a contiguous bool `(B, C, *S)` mask, at a float32 `(B, D)` spacing."""
    batch, channels, *grid = mask.shape
    count, axes = batch * channels, _AS_VOLUME[len(grid)]
    shape, steps = np.ones(3, np.int64), np.ones((count, 3))
    given = spacing.numpy().astype(np.float64).repeat(channels, axis=0)
    shape[axes], steps[:, axes] = grid, given
    limits = np.linalg.norm(given * grid, axis=1) if truncate is None else np.full(count, truncate)

    masks = mask.numpy().view(np.uint8).reshape(count, *shape)
    # NumPy asks for huge pages, which makes the first touch of a large map several times cheaper.
    sdm = np.empty(mask.shape, np.float32)
    boxes, windows = survey(masks, steps, limits)
    arguments = (masks, sdm.reshape(-1), steps, limits, boxes, windows)
    threads = min(torch.get_num_threads(), mask.numel() // VOXELS_PER_THREAD)
    stages = [
        (within_planes, count * shape[0]),
        (cross_planes, count * shape[1] * count_tiles(shape[2])),
    ]
    _run(stages, arguments, threads)
    return torch.from_numpy(sdm)


def _run(stages: list[tuple[Callable[..., None], int]], arguments: tuple, threads: int) -> None:
    """Call `kernel(*arguments, start, stop)` until each stage's jobs are done, stage by stage."""
    if threads <= 1:
        for kernel, jobs in stages:
            kernel(*arguments, 0, jobs)
        return
    # The threads end with the call. Numba's own, or a lasting pool, would not survive a fork.
    with ThreadPoolExecutor(threads) as pool:
        for kernel, jobs in stages:
            shares = pairwise(jobs * part // (4 * threads) for part in range(4 * threads + 1))
            for future in [pool.submit(kernel, *arguments, *share) for share in shares]:
                future.result()
