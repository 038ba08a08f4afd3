"""The CPU time and memory of `refine` on a whole scan, which other jobs disturb little."""

import statistics
import time
import timeit
from functools import partial
from pathlib import Path

import torch

from benchmarks.anatomy.data import fitted, healthy_kidneys, load
from benchmarks.speed.items.refine import SPACING, whole_scan
from benchmarks.speed.measure import peak_bytes


def run(data: Path, split: str) -> str:
    refine = partial(
        fitted("kidney", load(healthy_kidneys, data)).refine, whole_scan(), spacing=SPACING
    )
    seconds = statistics.median(timeit.repeat(refine, timer=time.process_time, repeat=5, number=1))
    return f"{seconds:.2f} s and {peak_bytes(refine, torch.device('cpu')) / 1e9:.2f} GB."
