"""The checks of one loss, which is named as in `CASES`."""

import torch

from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.cases import CASES, Step
from benchmarks.gpu.job import Bench
from benchmarks.gpu.scenes import SMALL, Scene, kidney_model, scene

TOLERANCE = 0.01
"""Loose, since cuDNN rounds the STN's input to TF32. The kernels' own checks are strict."""


def equals_the_cpu(name: str, dims: int, dtype: torch.dtype, bench: Bench) -> str:
    """The loss and its gradients, against those of the same numbers in float64 on the CPU."""
    inputs = scene(SMALL[dims]).to(bench.device, dtype)
    expected = _fresh(name, dims)(inputs.to("cpu", torch.float64))
    return require_close(
        _fresh(name, dims)(inputs), expected, TOLERANCE + 2 * torch.finfo(dtype).eps
    )


def bears_tf32(name: str, bench: Bench) -> str:
    """The same with the rounded matrix products that Lightning advises."""
    torch.set_float32_matmul_precision("high")
    try:
        return equals_the_cpu(name, 3, torch.float32, bench)
    finally:
        torch.set_float32_matmul_precision("highest")


def never_stalls(name: str, bench: Bench) -> str:
    """After its first call, which moves it to the device, a loss never waits for that."""
    step, inputs = _fresh(name), _inputs(bench)
    step(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results), "a result is not finite"
    return ""


def is_deterministic(name: str, bench: Bench) -> str:
    """In deterministic mode, two criteria give the same bits."""
    inputs = _inputs(bench)
    torch.use_deterministic_algorithms(True)
    try:
        return require_close(_fresh(name)(inputs), _fresh(name)(inputs), 0)
    finally:
        torch.use_deterministic_algorithms(False)


def replays(name: str, bench: Bench) -> str:
    """A CUDA graph follows new batches, and moves its state on, as a twin's plain calls do."""
    step, twin, inputs = _fresh(name), _fresh(name), _inputs(bench)
    twin(_inputs(bench))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(inputs)
    for seed in (1, 2):
        later = _inputs(bench, seed)
        for held, new in zip(inputs[:3], later[:3], strict=True):
            held.detach().copy_(new.detach())
        graph.replay()
        note = require_close(captured, twin(later), TOLERANCE)
    return note


ON_CUDA = {
    "bears TF32": bears_tf32,
    "never stalls": never_stalls,
    "replays from a CUDA graph": replays,
}
"""The checks that mean nothing on another device."""


def _fresh(name: str, dims: int = 3) -> Step:
    return CASES[name].step(kidney_model(dims))


def _inputs(bench: Bench, seed: int = 0) -> Scene:
    return scene(SMALL[3], seed=seed).to(bench.device)
