"""Measuring contenders side by side, and holding the ratios against targets."""

import ctypes
import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Setup:
    """What the command line chose. Without `data`, items use synthetic inputs."""

    device: torch.device
    data: Path | None = None
    repeats: int = 9


@dataclass(frozen=True)
class Target:
    """A measured figure, with the bound that it should keep if it has one."""

    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and not self.value >= self.at_least
        too_high = self.at_most is not None and not self.value <= self.at_most
        return not (too_low or too_high)


@dataclass
class Comparison:
    """Each contender's median seconds and peak bytes on one piece of work."""

    work: str
    seconds: dict[str, float]
    peak_bytes: dict[str, int] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)


def compare(work: str, contenders: Mapping[str, Work], setup: Setup) -> Comparison:
    """Warm each contender up, then time them in turns, so that a drift in load hits all alike."""
    for contender in contenders.values():
        contender()
    rounds = [
        {name: seconds(contender, setup.device) for name, contender in contenders.items()}
        for _ in range(setup.repeats)
    ]
    medians = {name: statistics.median(times[name] for times in rounds) for name in contenders}
    peaks = {name: peak_bytes(contender, setup.device) for name, contender in contenders.items()}
    return Comparison(work, medians, {name: n for name, n in peaks.items() if n is not None})


def ratios(comparison: Comparison, first: str, second: str) -> dict[str, float]:
    """`first` over `second`, in `"time"` and, where it was measured, in `"memory"`."""
    figures = {"time": comparison.seconds, "memory": comparison.peak_bytes}
    return {what: of[first] / of[second] for what, of in figures.items() if of}


def backward(loss: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> Work:
    """The work of computing a loss and its gradients."""
    return lambda: torch.autograd.grad(loss(), inputs)


def seconds(work: Work, device: torch.device) -> float:
    """The wall-clock time of one call, until the device has finished it."""
    _wait_for(device)
    start = time.perf_counter()
    work()
    _wait_for(device)
    return time.perf_counter() - start


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """The most memory that one call adds: torch's on CUDA, and resident memory on Linux's CPU."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        return None
    # Hand freed memory back, or the call would reuse it unseen; then reset the high-water mark.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    result = work()
    peak = _resident_peak()
    del result
    return peak - before


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Give torch `count` threads, in a `with` block or as a decorator. The default here is one."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _resident_peak() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
