"""The pass in plain torch, for any device: a slab of the first spatial axis at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.tensors import CACHED_VALUES, per_channel, to_float32
from shapeloss.geometry.moments import raw_moments
from shapeloss.geometry.sampling import centred_positions
from shapeloss.sums.inputs import LARGEST_LOGIT, MOMENTS, Inputs, allocate, moment_side

# On an accelerator, slabs only bound the memory, and each costs its launches.
_DEVICE_VALUES = 1 << 24


class VoxelValues(NamedTuple):
    """What is summed, each `(B, C, *S)` and 0 where ignored. `y'` is the smoothed target.

    Attributes:
        predicted: `p`.
        truth: `y`.
        entropy: `-y' log p`.
        background_entropy: With a sigmoid `-(1 - y') log(1 - p)`, and otherwise 0.
        error: The weight times `entropy`, or times `(p - y)²`.
        background_error: The weight times `background_entropy`, or 0.
    """

    predicted: Tensor
    truth: Tensor
    entropy: Tensor
    background_entropy: Tensor
    error: Tensor
    background_error: Tensor


def voxel_values(inputs: Inputs) -> VoxelValues:
    """The values at each voxel, with autograd's gradients."""
    logits, valid, truth, smoothed = _read(inputs)
    log_p = F.logsigmoid(logits) if inputs.sigmoid else logits.log_softmax(1)
    predicted, entropy = log_p.exp() * valid, -smoothed * log_p
    error = background_error = background = logits.new_zeros(()).expand_as(logits)
    if inputs.sigmoid:
        background = (smoothed - valid) * F.logsigmoid(-logits)
    if inputs.weight is not None and inputs.squared:
        error = inputs.weight * (predicted - truth).square()
    elif inputs.weight is not None:
        error, background_error = inputs.weight * entropy, inputs.weight * background
    return VoxelValues(predicted, truth, entropy, background, error, background_error)


def voxel_truth(inputs: Inputs) -> Tensor:
    """Only `y`, with a channel for each of the logits'."""
    logits, truth = inputs.logits, inputs.target
    if not truth.is_floating_point():
        labels = torch.arange(logits.shape[1], device=logits.device) + inputs.sigmoid
        truth = truth == per_channel(labels.to(truth.dtype), logits)
        truth = truth if inputs.valid is None else truth & inputs.valid
    return truth.to(torch.promote_types(logits.dtype, torch.float32))


def sums(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The table and the kept probabilities. Autograd can follow this, but keeps all volumes."""
    tables, kept = [], allocate(inputs)[1]
    axes = tuple(range(2, inputs.logits.ndim))
    for rows, slab, positions in _slabs(inputs):
        predicted, truth, *errors = voxel_values(slab)
        columns = [v.sum(axes)[..., None] for v in (torch.minimum(predicted, truth), *errors)]
        for mass in (predicted, truth):
            moments = raw_moments(mass, positions) if positions else mass.sum(axes)[..., None]
            columns.append(moments.flatten(2))
        tables.append(torch.cat(columns, 2))
        if inputs.slots is not None:
            kept[:, :, rows] = predicted[:, inputs.slots.argsort()[-inputs.kept :]]
    return torch.stack(tables).sum(0), kept


def gradient(inputs: Inputs, by_table: Tensor, by_kept: Tensor) -> Tensor:
    """The logits' gradient, in their type and layout, from the gradients of what `sums` gave."""
    result, side = torch.empty_like(inputs.logits), moment_side(inputs)
    by_table = by_table.reshape(*by_table.shape, *[1] * (result.ndim - 2))
    by_overlap, by_entropy, by_background, by_error, by_background_error = (
        by_table[:, :, column] for column in range(MOMENTS)
    )
    by_moments = by_table[:, :, MOMENTS : MOMENTS + side**2].unflatten(2, (side, side))
    for rows, slab, positions in _slabs(inputs):
        logits, valid, truth, smoothed = _read(slab)
        p = logits.sigmoid() if inputs.sigmoid else logits.softmax(1)
        # The gradients by p, by -log p and by -log(1 - p).
        by_p = _quadratic(by_moments, positions) + by_overlap * (1 + (truth - p).sign()) / 2
        if (slots := inputs.slots) is not None:
            by_p = by_p + by_kept[:, slots.clamp(min=0), rows] * per_channel(slots >= 0, p)
        by_hit, by_miss = by_entropy, by_background
        if slab.weight is not None and inputs.squared:
            by_p = by_p + 2 * by_error * slab.weight * (p - truth)
        elif slab.weight is not None:
            by_hit = by_hit + by_error * slab.weight
            by_miss = by_miss + by_background_error * slab.weight
        by_p, by_hit = by_p * valid, by_hit * smoothed
        if inputs.sigmoid:
            result[:, :, rows] = (by_p * p - by_hit) * (1 - p) + by_miss * (valid - smoothed) * p
            continue
        own = by_p * p - by_hit
        result[:, :, rows] = own - own.sum(1, keepdim=True) * p
    return result


def _read(inputs: Inputs) -> tuple[Tensor, Tensor | float, Tensor, Tensor]:
    """The logits, what is valid, the target and the smoothed target, all as floats."""
    logits, truth = (
        to_float32(inputs.logits).clamp(-LARGEST_LOGIT, LARGEST_LOGIT),
        voxel_truth(inputs),
    )
    valid = 1.0 if inputs.valid is None else inputs.valid.to(logits.dtype)
    even = valid / (2 if inputs.sigmoid else logits.shape[1])
    smoothed = truth + inputs.smoothing * (even - truth) if inputs.smoothing else truth
    return logits, valid, truth, smoothed


def _quadratic(matrix: Tensor, positions: list[Tensor]) -> Tensor:
    """`uᵀ matrix u` at each voxel, where `u = (1, *position)`."""
    u: list[Tensor | float] = [1.0]
    u += [p.view(-1, *[1] * (len(positions) - 1 - a)) for a, p in enumerate(positions)]
    total = matrix[:, :, 0, 0]
    for a in range(1, len(u)):
        slope = matrix[:, :, a, a] * u[a]
        for b in range(a):
            slope = slope + (matrix[:, :, a, b] + matrix[:, :, b, a]) * u[b]
        total = total + slope * u[a]
    return total


def _slabs(inputs: Inputs) -> Iterator[tuple[slice, Inputs, list[Tensor]]]:
    """Each slab's rows, its inputs and, if moments are wanted, its positions along each axis."""
    logits = inputs.logits
    budget, length = CACHED_VALUES if logits.is_cpu else _DEVICE_VALUES, logits.shape[2]
    step = max(budget * length // max(logits.numel(), 1), 1)
    like = to_float32(logits.new_empty(0))
    positions = [centred_positions(size, like) for size in logits.shape[2:] if inputs.moments]
    for start in range(0, length, step):
        rows = slice(start, start + step)
        volumes: list[Any] = [None if part is None else part[:, :, rows] for part in inputs[:4]]
        yield (
            rows,
            Inputs._make([*volumes, *inputs[4:]]),
            [p[rows] for p in positions[:1]] + positions[1:],
        )
