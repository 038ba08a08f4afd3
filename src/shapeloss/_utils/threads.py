"""Runs CPU kernels on as many threads as torch uses."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

VALUES_PER_THREAD = 1 << 18
"""With less work than this, a thread takes longer to wake than it saves."""

SHARES_PER_THREAD = 12
"""Jobs differ in size, so threads take a few at a time until none is left."""


def run(stages: Sequence[tuple[Callable[..., None], int]], arguments: tuple, values: int) -> None:
    """Call `kernel(*arguments, start, stop)` until each stage's jobs are done, stage by stage."""
    threads = min(torch.get_num_threads(), values // VALUES_PER_THREAD)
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
