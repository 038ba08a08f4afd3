"""The transform on the CPU: runs the numba kernels on as many threads as torch uses."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from shapeloss.distance.cpu_volumes import count_tiles, cross_planes, survey, within_planes

VOXELS_PER_THREAD = 1 << 18
"""With less work than this, a thread takes longer to wake than it saves."""

SHARES_PER_THREAD = 12
"""Jobs differ in size, so threads take a few at a time until none is left."""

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
    sdm = _allocate(mask.numel())
    boxes, windows = survey(masks, steps, limits)
    arguments = (masks, sdm, steps, limits, boxes, windows)
    threads = min(torch.get_num_threads(), mask.numel() // VOXELS_PER_THREAD)
    stages = [
        (within_planes, count * depth),
        (cross_planes, count * height * count_tiles(width)),
    ]
    _run(stages, arguments, threads)
    return torch.from_numpy(sdm.reshape(mask.shape))


def _allocate(size: int) -> np.ndarray:
    """Floats that start on a cache line. Unlike torch, NumPy asks for huge pages: fewer faults."""
    memory = np.empty(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]


def _run(stages: Sequence[tuple[Callable[..., None], int]], arguments: tuple, threads: int) -> None:
    """Call `kernel(*arguments, start, stop)` until each stage's jobs are done, stage by stage."""
    if threads <= 1:
        for kernel, jobs in stages:
            kernel(*arguments, 0, jobs)
        return

    def work(kernel: Callable[..., None], shares: Iterator[tuple[int, int]]) -> None:
        for share in shares:
            kernel(*arguments, *share)

    pool, parts = _pool(os.getpid(), torch.get_num_threads() - 1), SHARES_PER_THREAD * threads
    for kernel, jobs in stages:
        shares = iter(list(pairwise(jobs * part // parts for part in range(parts + 1))))
        helpers = [pool.submit(work, kernel, shares) for _ in range(threads - 1)]
        work(kernel, shares)
        for helper in helpers:
            if not helper.cancel():  # one that never got a core has nothing left to do
                helper.result()


@functools.lru_cache(maxsize=1)
def _pool(process: int, workers: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own. Numba's would abort there."""
    return ThreadPoolExecutor(workers, "shapeloss")
