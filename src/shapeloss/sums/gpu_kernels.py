# mypy: allow-untyped-defs
"""The Triton kernels of the pass. The names are those of `plain.py`.

A program walks over `SPAN` voxels of one sample, in tiles `(ROWS, VOXELS)` that hold all channels.
So each kernel reads the logits once. A tensor comes with its strides: `_b` of samples, `_c` of
channels and `_v` of voxels. What is absent is `None`, and so is `_c` where the channels share.
"""

import triton
import triton.language as tl

from shapeloss.sums import inputs

LARGEST_LOGIT = tl.constexpr(inputs.LARGEST_LOGIT)
OVERLAP = tl.constexpr(inputs.OVERLAP)
ENTROPY = tl.constexpr(inputs.ENTROPY)
BACKGROUND_ENTROPY = tl.constexpr(inputs.BACKGROUND_ENTROPY)
ERROR = tl.constexpr(inputs.ERROR)
BACKGROUND_ERROR = tl.constexpr(inputs.BACKGROUND_ERROR)
MOMENTS = tl.constexpr(inputs.MOMENTS)


@triton.jit(do_not_specialize=["count", "depth", "height", "width"])
def write_sums(
    logits, logits_b, logits_c, logits_v, target, target_b, target_c, target_v,
    mask, mask_b, mask_c, mask_v, weight, weight_b, weight_c, weight_v,
    slots, count, tables, kept, voxels, depth, height, width, smoothing,
    CHANNELS: tl.constexpr, SIDE: tl.constexpr, SIGMOID: tl.constexpr, LABELS: tl.constexpr,
    SQUARED: tl.constexpr, ROWS: tl.constexpr, VOXELS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Write each program's table `(CHANNELS, columns)`, and the `count` kept probabilities."""
    sample, start, stop = _locate(voxels, SPAN)
    channel = tl.arange(0, ROWS)[:, None]
    real = channel < CHANNELS
    sums = tl.zeros((ROWS, 8), tl.float32)
    predicted = tl.zeros((ROWS, 1 if SIDE == 1 else 16), tl.float32)
    true = tl.zeros_like(predicted)
    while start < stop:
        voxel = tl.multiple_of(start, VOXELS) + tl.arange(0, VOXELS)[None, :]
        inside = voxel < voxels
        z = _read(logits, logits_b, logits_c, logits_v, sample, channel, voxel, real, inside)
        y = _read(target, target_b, target_c, target_v, sample, channel, voxel, real, inside)
        valid = _read(mask, mask_b, mask_c, mask_v, sample, channel, voxel, real, inside)
        z, p, peak, log_total = _predict(z, real, SIGMOID)
        truth, smoothed = _targets(y, valid, channel, smoothing, CHANNELS, SIGMOID, LABELS)
        p = p * valid
        hit = smoothed * (peak - z + log_total)
        sums = _add(sums, OVERLAP, tl.where(truth < p, truth, p))
        sums = _add(sums, ENTROPY, hit)
        if SIGMOID:
            miss = (valid - smoothed) * (peak + log_total)
            sums = _add(sums, BACKGROUND_ENTROPY, miss)
        if weight is not None:
            w = _read(weight, weight_b, weight_c, weight_v, sample, channel, voxel, real, inside)
            if SQUARED:
                sums = _add(sums, ERROR, w * (p - truth) * (p - truth))
            else:
                sums = _add(sums, ERROR, w * hit)
                if SIGMOID:
                    sums = _add(sums, BACKGROUND_ERROR, w * miss)
        u1, u2, u3 = _position(voxel, depth, height, width)
        predicted = _add_moments(predicted, p, u1, u2, u3, SIDE)
        true = _add_moments(true, truth, u1, u2, u3, SIDE)
        if kept is not None:
            slot = tl.load(slots + channel, mask=real, other=-1)
            tl.store(kept + (sample * count + slot) * voxels + voxel, p, mask=inside & (slot >= 0))
        start += VOXELS

    rows = _rows(tables, tl.program_id(0), channel, CHANNELS, SIDE)
    _store_columns(rows, sums, real, MOMENTS)
    _store_columns(rows + MOMENTS, predicted, real, SIDE * SIDE)
    _store_columns(rows + MOMENTS + SIDE * SIDE, true, real, SIDE * SIDE)


@triton.jit(do_not_specialize=["count", "depth", "height", "width"])
def write_gradient(
    logits, logits_b, logits_c, logits_v, target, target_b, target_c, target_v,
    mask, mask_b, mask_c, mask_v, weight, weight_b, weight_c, weight_v,
    slots, count, by_table, by_kept, result, result_b, result_c, result_v,
    voxels, depth, height, width, smoothing,
    CHANNELS: tl.constexpr, SIDE: tl.constexpr, SIGMOID: tl.constexpr, LABELS: tl.constexpr,
    SQUARED: tl.constexpr, ROWS: tl.constexpr, VOXELS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Write the logits' gradient."""
    sample, start, stop = _locate(voxels, SPAN)
    channel = tl.arange(0, ROWS)[:, None]
    real = channel < CHANNELS
    by = _rows(by_table, sample, channel, CHANNELS, SIDE)
    by_overlap, by_volume = _column(by, OVERLAP, real), _column(by, MOMENTS, real)
    by_entropy, by_background = _column(by, ENTROPY, real), _column(by, BACKGROUND_ENTROPY, real)
    by_error, by_background_error = _column(by, ERROR, real), _column(by, BACKGROUND_ERROR, real)
    by_1, by_11, _, _ = _quadratic(by + MOMENTS, 1, real, SIDE)
    by_2, by_21, by_22, _ = _quadratic(by + MOMENTS, 2, real, SIDE)
    by_3, by_31, by_32, by_33 = _quadratic(by + MOMENTS, 3, real, SIDE)
    while start < stop:
        voxel = tl.multiple_of(start, VOXELS) + tl.arange(0, VOXELS)[None, :]
        inside = voxel < voxels
        z = _read(logits, logits_b, logits_c, logits_v, sample, channel, voxel, real, inside)
        y = _read(target, target_b, target_c, target_v, sample, channel, voxel, real, inside)
        valid = _read(mask, mask_b, mask_c, mask_v, sample, channel, voxel, real, inside)
        z, p, _peak, _log_total = _predict(z, real, SIGMOID)
        truth, smoothed = _targets(y, valid, channel, smoothing, CHANNELS, SIGMOID, LABELS)
        below = tl.where(p < truth, 1.0, tl.where(p == truth, 0.5, 0.0))
        by_p = by_volume + by_overlap * below
        if SIDE > 1:
            u1, u2, u3 = _position(voxel, depth, height, width)
            by_p += u1 * (by_1 + by_11 * u1) + u2 * (by_2 + by_21 * u1 + by_22 * u2)
            by_p += u3 * (by_3 + by_31 * u1 + by_32 * u2 + by_33 * u3)
        if by_kept is not None:
            slot = tl.load(slots + channel, mask=real, other=-1)
            source = by_kept + (sample * count + slot) * voxels + voxel
            by_p += tl.load(source, mask=inside & (slot >= 0), other=0.0)
        by_hit, by_miss = by_entropy, by_background
        if weight is not None:
            w = _read(weight, weight_b, weight_c, weight_v, sample, channel, voxel, real, inside)
            if SQUARED:
                by_p += 2 * by_error * w * (p - truth)
            else:
                by_hit = by_entropy + by_error * w
                by_miss = by_background + by_background_error * w
        own = by_p * valid * p - by_hit * smoothed
        if SIGMOID:
            gradient = own * (1 - p) + by_miss * (valid - smoothed) * p
        else:
            gradient = own - tl.sum(own, 0)[None, :] * p
        pointers, wanted = _address(
            result, result_b, result_c, result_v, sample, channel, voxel, real, inside
        )
        tl.store(pointers, gradient, mask=wanted)
        start += VOXELS


@triton.jit
def _locate(voxels, SPAN: tl.constexpr):
    """The program's sample, and the start and stop of its voxels."""
    spans = (voxels + SPAN - 1) // SPAN
    start = tl.program_id(0) % spans * SPAN
    return (tl.program_id(0) // spans).to(tl.int64), start, tl.minimum(start + SPAN, voxels)


@triton.jit
def _address(tensor, by_sample, by_channel, by_voxel, sample, channel, voxel, real, inside):
    """The pointers to a tile, and which of them are in bounds."""
    pointers, wanted = tensor + sample * by_sample + voxel.to(tl.int64) * by_voxel, inside
    if by_channel is not None:
        pointers, wanted = pointers + channel.to(tl.int64) * by_channel, inside & real
    return pointers, wanted


@triton.jit
def _read(tensor, by_sample, by_channel, by_voxel, sample, channel, voxel, real, inside):
    """A tile in float32: 0 past the last voxel, and otherwise 1 if the tensor is absent."""
    if tensor is None:
        values = inside
    else:
        pointers, wanted = _address(
            tensor, by_sample, by_channel, by_voxel, sample, channel, voxel, real, inside
        )
        values = tl.load(pointers, mask=wanted, other=0)
    return values.to(tl.float32)


@triton.jit
def _predict(z, real, SIGMOID: tl.constexpr):
    """The finite logits, `p`, and the two parts of `logsumexp`: for a sigmoid, of `(z, 0)`."""
    z = tl.where(z > LARGEST_LOGIT, LARGEST_LOGIT, tl.where(z < -LARGEST_LOGIT, -LARGEST_LOGIT, z))
    if SIGMOID:
        peak, lesser = tl.maximum(z, 0.0), tl.exp(-tl.abs(z))
        power, total = tl.where(z < 0, lesser, 1.0), 1 + lesser
        log_total = tl.log(total) + (lesser - (total - 1)) / total  # what 1 + lesser rounded away
    else:
        z = tl.where(real, z, -2 * LARGEST_LOGIT)
        peak = tl.max(z, 0)[None, :]
        power = tl.exp(z - peak)
        total = tl.sum(power, 0)[None, :]
        log_total = tl.log(total)
    return z, power / total, peak, log_total


@triton.jit
def _targets(
    y, valid, channel, smoothing, CHANNELS: tl.constexpr, SIGMOID: tl.constexpr,
    LABELS: tl.constexpr,
):  # fmt: skip
    """The target and the smoothed target."""
    if LABELS:
        y = (y == (channel + (1 if SIGMOID else 0)).to(tl.float32)).to(tl.float32)
    truth = y * valid
    return truth, truth * (1 - smoothing) + valid * (smoothing / (2 if SIGMOID else CHANNELS))


@triton.jit
def _add(sums, COLUMN: tl.constexpr, values):
    """Add each channel's sum of `values` to a column."""
    column = tl.arange(0, sums.shape[1])[None, :]
    return tl.where(column == COLUMN, sums + tl.sum(values, 1)[:, None], sums)


@triton.jit
def _position(voxel, depth, height, width):
    """From the centre. An image has a width of 1."""
    line = voxel // width
    return (
        line // height - (depth - 1) * 0.5,
        line % height - (height - 1) * 0.5,
        voxel % width - (width - 1) * 0.5,
    )


@triton.jit
def _add_moments(matrix, mass, u1, u2, u3, SIDE: tl.constexpr):
    """Add `Σ mass u uᵀ` to each channel's flattened matrix."""
    column = tl.arange(0, matrix.shape[1])[None, :]
    for a in tl.static_range(SIDE):
        for b in tl.static_range(a + 1):
            moment = tl.sum(_times_u(_times_u(mass, a, u1, u2, u3), b, u1, u2, u3), 1)[:, None]
            entries = (column == a * SIDE + b) | (column == b * SIDE + a)
            matrix = tl.where(entries, matrix + moment, matrix)
    return matrix


@triton.jit
def _times_u(values, ENTRY: tl.constexpr, u1, u2, u3):
    if ENTRY > 0:
        values *= u1 if ENTRY == 1 else u2 if ENTRY == 2 else u3
    return values


@triton.jit
def _quadratic(matrix, A: tl.constexpr, real, SIDE: tl.constexpr):
    """What multiplies `u[A] u[b]` in `uᵀ matrix u`, for each `b`."""
    return (
        _coefficient(matrix, A, 0, real, SIDE),
        _coefficient(matrix, A, 1, real, SIDE),
        _coefficient(matrix, A, 2, real, SIDE),
        _coefficient(matrix, A, 3, real, SIDE),
    )


@triton.jit
def _coefficient(matrix, A: tl.constexpr, B: tl.constexpr, real, SIDE: tl.constexpr):
    value = tl.zeros(real.shape, tl.float32)
    if A < SIDE:
        if B <= A:
            value += _column(matrix, A * SIDE + B, real)
        if B < A:
            value += _column(matrix, B * SIDE + A, real)
    return value


@triton.jit
def _rows(tables, table, channel, CHANNELS: tl.constexpr, SIDE: tl.constexpr):
    """The pointers to each channel's row of one of the `tables`."""
    return tables + (table.to(tl.int64) * CHANNELS + channel) * (MOMENTS + 2 * SIDE * SIDE)


@triton.jit
def _column(rows, COLUMN: tl.constexpr, real):
    return tl.load(rows + COLUMN, mask=real, other=0.0)


@triton.jit
def _store_columns(rows, sums, real, COUNT: tl.constexpr):
    column = tl.arange(0, sums.shape[1])[None, :]
    tl.store(rows + column, sums, mask=real & (column < COUNT))
