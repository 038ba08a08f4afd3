"""The checks of the kernels, against plain torch on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.job import Bench
from benchmarks.gpu.scenes import SMALL, Shape, labels
from shapeloss import signed_distance
from shapeloss._utils.cuda import triton_works
from shapeloss.distance.portable import portable_distance
from shapeloss.sums import Inputs, plain, voxel_sums
from shapeloss.sums.inputs import MOMENTS

LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": torch.clone,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "a slice of the channels": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "transposed": lambda x: x.mT.contiguous().mT,
}

OPTIONS = (
    ("labels",),
    ("labels", "weight", "moments", "kept"),
    ("labels", "ignored", "weight", "smoothing", "moments", "kept"),
    ("labels", "ignored", "weight", "squared"),
    ("labels", "sigmoid", "weight", "smoothing"),
    ("soft", "ignored", "smoothing", "moments", "kept"),
    ("soft", "sigmoid", "ignored", "weight", "squared", "moments"),
)

MASKS: dict[str, Callable[[], Tensor]] = {
    "organs in 3D": lambda: torch.cat([labels((50, 37, 33), 3) == n for n in (1, 2)], 1),
    "an organ in 2D": lambda: labels((300, 131), 2) == 1,
    "noise": lambda: torch.rand(2, 2, *SMALL[3]) < 0.5,
    "empty, full and specks": lambda: (
        torch.rand(2, 3, *SMALL[3]) < torch.tensor([0, 1, 3e-4]).view(3, 1, 1, 1)
    ),
}


def triton_runs(bench: Bench) -> str:
    """If it does not, plain torch stands in: the other checks pass, but all is slow."""
    logits = torch.zeros(1, 2, 32, 32, device=bench.device, requires_grad=True)
    with _launches(bench.device) as names:
        voxel_sums(Inputs(logits, torch.ones_like(logits))).entropy.sum().backward()
        signed_distance(logits > 0)
    missing = {"write_sums", "write_gradient", "survey", "relax"} - names
    assert not missing, f"Triton did not launch {', '.join(sorted(missing))}"
    return _describe(names)


def sums_equal_the_cpus(
    options: tuple[str, ...], shape: Shape, layout: str, dtype: torch.dtype, bench: Bench
) -> str:
    """The table's columns, the kept probabilities and the gradient, for logits of this `shape`."""
    drawn = draw(options, shape, dtype)
    inputs = _convert(
        drawn, lambda x: LAYOUTS[layout if x.ndim > 1 else "contiguous"](x.to(bench.device))
    )
    exact = _convert(drawn, lambda x: x.double() if x.is_floating_point() else x)
    expected = plain.sums(exact)
    by_table, by_kept = (torch.randn(part.shape) for part in expected)
    by_table[..., MOMENTS + 1 :] /= max(shape[2:]) ** 2  # or the moments would drown the rest
    with _launches(bench.device) as names:
        found = torch.ops.shapeloss.voxel_sums(*inputs)
        slopes = by_table.to(bench.device), by_kept.to(bench.device)
        gradient = torch.ops.shapeloss.voxel_gradient(*slopes, *inputs)
    of_sums = require_close(_columns(*found), _columns(*expected), 2e-5)
    exact_gradient = plain.gradient(exact, by_table.double(), by_kept.double())
    of_gradient = require_close([gradient], [exact_gradient], max(2e-5, torch.finfo(dtype).eps))
    return f"sums: {of_sums}; gradient: {of_gradient}; {_describe(names)}"


def distances_equal_the_cpus(masks: str, truncate: float | None, bench: Bench) -> str:
    """At every voxel, with another spacing for each sample and axis."""
    mask = MASKS[masks]()
    spacing = 0.5 + 2 * torch.rand(len(mask), mask.ndim - 2)
    with _launches(bench.device) as names:
        found = signed_distance(mask.to(bench.device), spacing=spacing, truncate=truncate).cpu()
    error = (found / portable_distance(mask, spacing, truncate) - 1).abs().max()
    assert error <= 1e-5, f"a distance has a relative error of {error:.1e}"
    return f"error {error:.0e}; {_describe(names)}"


def draw(options: tuple[str, ...], shape: Shape, dtype: torch.dtype) -> Inputs:
    """Random inputs of the sums, on the CPU."""
    batch, channels, *grid = shape
    soft, sigmoid = "soft" in options, "sigmoid" in options
    valid = torch.rand(batch, channels if soft and sigmoid else 1, *grid) < 0.7
    target = torch.randint(channels + sigmoid, (batch, 1, *grid), dtype=torch.uint8)
    target = (torch.rand(shape) / channels).to(dtype) if soft else target
    return Inputs(
        (3 * torch.randn(shape)).to(dtype),
        target * valid if "ignored" in options else target,
        valid if "ignored" in options else None,
        torch.rand(batch, channels if sigmoid else 1, *grid) if "weight" in options else None,
        sigmoid,
        0.1 * ("smoothing" in options),
        "squared" in options,
        "moments" in options,
        (torch.arange(channels) - channels // 2).clamp(min=-1) if "kept" in options else None,
        (channels - channels // 2) * ("kept" in options),
    )


def _convert(inputs: Inputs, convert: Callable[[Tensor], Tensor]) -> Inputs:
    return Inputs._make(convert(part) if isinstance(part, Tensor) else part for part in inputs)


def _columns(table: Tensor, kept: Tensor) -> list[Tensor]:
    """What is compared on its own. Moments of odd order nearly cancel, so all count together."""
    return [kept, *table[..., : MOMENTS + 1].unbind(2), table[..., MOMENTS:]]


@contextlib.contextmanager
def _launches(device: torch.device) -> Iterator[set[str]]:
    """Collects the names of the kernels that Triton launches."""
    names: set[str] = set()
    if device.type != "cuda" or not triton_works(device):
        yield names
        return
    from triton import JITFunction

    def run(kernel: JITFunction, *arguments: Any, **options: Any) -> Any:
        names.add(kernel.fn.__name__)
        return launch(kernel, *arguments, **options)

    launch = JITFunction.run
    with mock.patch.object(JITFunction, "run", run):
        yield names


def _describe(names: set[str]) -> str:
    return f"Triton ran {', '.join(sorted(names))}" if names else "without Triton"
