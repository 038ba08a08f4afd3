"""The entry point, and the two operators that pick a backend."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.cuda import triton_works
from shapeloss.sums import plain
from shapeloss.sums.inputs import MOMENTS, Inputs, allocate, moment_side


class Sums(NamedTuple):
    """Sums over the voxels that are not ignored, `(B, C)`; see `VoxelValues` for the symbols.

    Attributes:
        overlap: `Σ min(p, y)`, which for labels is `Σ p y`.
        predicted: `Σ p u uᵀ`, `(B, C, n, n)`. With moments, `u` is 1 and then the position in
            voxels from the image's centre; without, only the 1. So `[..., 0, 0]` is `Σ p`.
        truth: The same of `y`.
        probabilities: No sum, but `p` itself, `(B, kept, *S)`.
    """

    overlap: Tensor
    entropy: Tensor
    background_entropy: Tensor
    error: Tensor
    background_error: Tensor
    predicted: Tensor
    truth: Tensor
    probabilities: Tensor


def voxel_sums(inputs: Inputs) -> Sums:
    """One pass over a batch that is not empty.

    Examples:
        >>> sums = voxel_sums(Inputs(torch.zeros(1, 2, 8), torch.ones(1, 1, 8, dtype=torch.uint8)))
        >>> sums.overlap
        tensor([[0., 4.]])
    """
    if any([part is not None and part.requires_grad for part in (inputs.target, inputs.weight)]):
        table, kept = plain.sums(inputs)  # the operators differentiate only the logits
    else:
        table, kept = _Pass.apply(*inputs)
    side = moment_side(inputs)
    columns, predicted, truth = table.split([MOMENTS, side**2, side**2], 2)
    truth = truth if inputs.target.requires_grad else truth.detach()
    overlap, entropy, background_entropy, error, background_error = columns.unbind(2)
    predicted, truth = predicted.unflatten(2, (side, side)), truth.unflatten(2, (side, side))
    return Sums(
        overlap, entropy, background_entropy, error, background_error, predicted, truth, kept
    )


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor, target: Tensor, valid: Tensor | None, weight: Tensor | None,
        sigmoid: bool, smoothing: float, squared: bool, moments: bool,
        slots: Tensor | None, kept: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        options = sigmoid, smoothing, squared, moments, slots, kept
        return torch.ops.shapeloss.voxel_sums(logits, target, valid, weight, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:4], inputs[8])
        ctx.options, ctx.kept = inputs[4:8], inputs[9]

    @staticmethod
    def backward(ctx: Any, by_table: Tensor, by_kept: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, slots = ctx.saved_tensors
        arguments: list[Any] = [*tensors, *ctx.options, slots, ctx.kept]
        inputs = Inputs(*arguments)
        if torch.is_grad_enabled():  # a second derivative, which no kernel has
            gradient = plain.gradient(inputs, by_table, by_kept)
        else:
            gradient = torch.ops.shapeloss.voxel_gradient(by_table, by_kept, *inputs)
        return gradient, None, None, None, None, None, None, None, None, None


def _backend(inputs: Inputs) -> ModuleType:
    if inputs.logits.is_cpu:
        from shapeloss.sums import cpu

        return cpu if cpu.serves(inputs) else plain
    if inputs.logits.is_cuda and triton_works(inputs.logits.device):
        from shapeloss.sums import gpu

        return gpu if gpu.serves(inputs) else plain
    return plain


def _sums(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = Inputs(*arguments)
    return _backend(inputs).sums(inputs)


def _gradient(by_table: Tensor, by_kept: Tensor, *arguments: Any) -> Tensor:
    inputs = Inputs(*arguments)
    return _backend(inputs).gradient(inputs, by_table, by_kept)


# Custom operators, so that torch.compile keeps the kernels in its graph.
_INPUTS = (
    "Tensor logits, Tensor target, Tensor? valid, Tensor? weight, "
    "bool sigmoid, float smoothing, bool squared, bool moments, Tensor? slots, int kept"
)
torch.library.define("shapeloss::voxel_sums", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.impl("shapeloss::voxel_sums", "default", _sums)
torch.library.register_fake("shapeloss::voxel_sums", lambda *inputs: allocate(Inputs(*inputs)))
torch.library.define(
    "shapeloss::voxel_gradient", f"(Tensor by_table, Tensor by_kept, {_INPUTS}) -> Tensor"
)
torch.library.impl("shapeloss::voxel_gradient", "default", _gradient)
torch.library.register_fake(
    "shapeloss::voxel_gradient", lambda _, __, logits, *rest: torch.empty_like(logits)
)
