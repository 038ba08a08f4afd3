"""Every job, the most important first: the time may run out."""

from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product

import torch

from benchmarks.gpu import kernel_checks, loss_checks
from benchmarks.gpu.cases import CASES, MAIN_CASES
from benchmarks.gpu.job import Bench, Job
from benchmarks.gpu.timings import time_losses, time_training
from benchmarks.speed.report import hardware

CLASSES = (2, 14, 118)

_SHAPES = ((2, 2, 16, 16, 16), (2, 14, 7, 10, 17), (2, 118, 37, 30), (1, 3, 5, 33))


def plan() -> list[Job]:
    """The checks and the timings."""
    main, others = list(MAIN_CASES), [name for name in CASES if name not in MAIN_CASES]
    return [
        Job("The machine", _describe_machine),
        Job("Triton runs", kernel_checks.triton_runs, needs_cuda=True),
        *_sums(torch.float16, turn=0),
        *_distances(),
        *_losses(main),
        *(Job(f"A training step, {n} classes", partial(time_training, n)) for n in CLASSES),
        *(Job(f"The main losses, {n} classes", partial(time_losses, main, n)) for n in CLASSES),
        *_losses(others),
        *_sums(torch.bfloat16, turn=1),
        *_sums(torch.float32, turn=2),
        Job("The other losses, 3 classes", partial(time_losses, others, 3)),
    ]


def _describe_machine(bench: Bench) -> str:
    facts = hardware(bench.device) | {
        "Triton": version("triton") if find_spec("triton") else "none"
    }
    return ", ".join(f"{key}: {value}" for key, value in facts.items())


def _sums(dtype: torch.dtype, turn: int) -> Iterator[Job]:
    """Each combination costs a compilation, so the shapes and the layouts take turns."""
    layouts = list(kernel_checks.LAYOUTS)
    for number, options in enumerate(kernel_checks.OPTIONS, turn):
        shape, layout = _SHAPES[number % len(_SHAPES)], layouts[(number + turn) % len(layouts)]
        name = f"Sums of {shape} in {_name(dtype)}, {layout}: {', '.join(options)}"
        yield Job(name, partial(kernel_checks.sums_equal_the_cpus, options, shape, layout, dtype))


def _distances() -> Iterator[Job]:
    for masks, truncate in product(kernel_checks.MASKS, (None, 6.0)):
        work = partial(kernel_checks.distances_equal_the_cpus, masks, truncate)
        yield Job(f"Distances of {masks}, truncate={truncate}", work)


def _losses(names: Iterable[str]) -> Iterator[Job]:
    for name in names:
        for dims, dtype in (3, torch.float32), (3, torch.float16), (2, torch.bfloat16):
            work = partial(loss_checks.equals_the_cpu, name, dims, dtype)
            yield Job(f"{name} equals the CPU's in {dims}D and {_name(dtype)}", work)
        yield Job(f"{name} is deterministic", partial(loss_checks.is_deterministic, name))
        for claim, check in loss_checks.ON_CUDA.items():
            yield Job(f"{name} {claim}", partial(check, name), needs_cuda=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
