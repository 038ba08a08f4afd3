"""The pass on CUDA: hands the tensors to the Triton kernels, and never waits for the device."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from shapeloss.sums.flat import flatten, writable
from shapeloss.sums.gpu_kernels import write_gradient, write_sums
from shapeloss.sums.inputs import Inputs, allocate, moment_side

SPAN = 1024
"""The voxels of a program. Its partial sums are a small share of what it reads."""

TILE = 2048
"""The logits that a program holds at once, in `WARPS` warps: 8 for each thread."""

WARPS = 8

MAX_CHANNELS = 512
"""With more, the sums of the channels no longer fit in the registers."""

MAX_VOXELS = 1 << 30
"""Offsets have 64 bits, but the index of a voxel in its sample has 32."""


def serves(inputs: Inputs) -> bool:
    """Whether the kernels take these inputs. They compute in float32."""
    logits, types = inputs.logits, (inputs.logits.dtype, inputs.target.dtype)
    if torch.bfloat16 in types and torch.cuda.get_device_capability(logits.device) < (8, 0):
        return False  # older versions of Triton cannot convert it there
    channels, voxels = logits.shape[1], math.prod(logits.shape[2:])
    return logits.dtype != torch.float64 and channels <= MAX_CHANNELS and voxels <= MAX_VOXELS


def sums(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The table and the probabilities. Atomics would add the programs' tables in a random order."""
    table, kept = allocate(inputs)
    tables = table.new_empty(len(table), _count_spans(inputs), *table.shape[1:])
    _launch(write_sums, inputs, tables, kept if inputs.kept else None)
    return torch.sum(tables, 1, out=table), kept


def gradient(inputs: Inputs, by_table: Tensor, by_kept: Tensor) -> Tensor:
    """The logits' gradient, in their type and layout, from the gradients of what `sums` gave."""
    result = torch.empty_like(inputs.logits)
    kept = by_kept.contiguous() if inputs.kept else None
    with writable(result) as flat:
        _launch(write_gradient, inputs, by_table.contiguous(), kept, *_operand(flat))
    return result


def _launch(kernel: Any, inputs: Inputs, *arguments: Any) -> None:
    batch, channels, *grid = inputs.logits.shape
    rows = triton.next_power_of_2(channels)
    valid = None if inputs.valid is None else inputs.valid.view(torch.uint8)
    with torch.cuda.device_of(inputs.logits):
        kernel[(batch * _count_spans(inputs),)](
            *_operand(inputs.logits), *_operand(inputs.target), *_operand(valid),
            *_operand(inputs.weight), inputs.slots, inputs.kept, *arguments,
            math.prod(grid), *[*grid, 1, 1][:3], float(inputs.smoothing),
            CHANNELS=channels, SIDE=moment_side(inputs), SIGMOID=inputs.sigmoid,
            LABELS=not inputs.target.is_floating_point(), SQUARED=inputs.squared,
            ROWS=rows, VOXELS=min(TILE // rows, SPAN), SPAN=SPAN, num_warps=WARPS,
        )  # fmt: skip


def _count_spans(inputs: Inputs) -> int:
    return triton.cdiv(math.prod(inputs.logits.shape[2:]), SPAN)


def _operand(tensor: Tensor | None) -> tuple[Tensor | int | None, ...]:
    """A tensor and its strides. Triton compiles `None` in, so what channels share is read once."""
    if tensor is None:
        return None, None, None, None
    flat, by_sample, by_channel, by_voxel = flatten(tensor)
    return flat, by_sample, by_channel or None, by_voxel
