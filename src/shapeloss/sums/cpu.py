"""The pass on the CPU, in float32: hands the tensors to the numba kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.memory import empty_floats
from shapeloss._utils.threads import run
from shapeloss.sums.cpu_kernels import add_sums, write_gradient
from shapeloss.sums.cpu_tiles import JOB, Operand, Options
from shapeloss.sums.flat import flatten, writable
from shapeloss.sums.inputs import Inputs, allocate, moment_side

# With constants for what is absent, one compiled kernel serves every option.
_TRUE = np.ones(1, np.bool_), 0, 0, 0
_ZERO = np.zeros(1, np.float32), 0, 0, 0


def serves(inputs: Inputs) -> bool:
    """Whether the kernels take these inputs. They read no floats but float32."""
    parts = inputs.logits, inputs.target
    return {part.dtype for part in parts if part.is_floating_point()} == {torch.float32}


def sums(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The table and the probabilities. With a table for each job, no sum depends on the threads."""
    table, kept = allocate(inputs)
    kept = _empty_like(kept)
    jobs, arguments = _prepare(inputs)
    tables = np.zeros((jobs, *table.shape[1:]))
    output = _operand(kept) if inputs.kept else _ZERO
    run([(add_sums, jobs)], (*arguments, tables, output), inputs.logits.numel())
    table.numpy()[:] = tables.reshape(len(table), -1, *table.shape[1:]).sum(1)
    return table, kept


def gradient(inputs: Inputs, by_table: Tensor, by_kept: Tensor) -> Tensor:
    """The logits' gradient, in their layout, from the gradients of what `sums` gave."""
    jobs, arguments = _prepare(inputs)
    arguments += (
        by_table.contiguous().numpy(force=True),
        _operand(by_kept) if inputs.kept else _ZERO,
    )
    result = _empty_like(inputs.logits)
    with writable(result) as flat:
        run([(write_gradient, jobs)], (*arguments, _operand(flat)), result.numel())
    return result


def _prepare(inputs: Inputs) -> tuple[int, tuple]:
    """The number of jobs, and the arguments that both kernels begin with."""
    batch, channels, *grid = inputs.logits.shape
    voxels = math.prod(grid)
    options = Options(
        channels, voxels, moment_side(inputs), not inputs.target.is_floating_point(),
        inputs.sigmoid, float(inputs.smoothing), inputs.squared,
    )  # fmt: skip
    valid = _TRUE if inputs.valid is None else _operand(inputs.valid)
    weight = _ZERO if inputs.weight is None else _operand(inputs.weight)
    operands = _operand(inputs.logits), _operand(inputs.target), valid, weight
    slots = np.full(channels, -1) if inputs.slots is None else inputs.slots.numpy()
    return batch * math.ceil(voxels / JOB), (options, np.array(grid), slots, *operands)


def _operand(tensor: Tensor) -> Operand:
    """Numba would compile anew for each layout of an array, so it gets the memory and strides."""
    flat, *strides = flatten(tensor.detach())
    last = sum((size - 1) * stride for size, stride in zip(flat.shape, strides, strict=True))
    return flat.as_strided([last + 1], [1]).numpy(), strides[0], strides[1], strides[2]


def _empty_like(logits: Tensor) -> Tensor:
    strides = torch.empty_like(logits, device="meta").stride()
    return torch.from_numpy(empty_floats(logits.numel())).as_strided_(logits.shape, strides)
