"""The numba kernels of the pass. Each does the jobs from `first` to `last`, a tile at a time.

A channel's two rows begin with its logits and their exponentials; they end with its gradient and
its probabilities. The names are those of `plain.py`.
"""

from typing import Any

from numpy.typing import NDArray as Array

from shapeloss._utils import simd
from shapeloss._utils.jit import inlined, inner, kernel
from shapeloss._utils.simd import LANES, if_equal, if_less, load, maximum, minimum, splat, store
from shapeloss._utils.simd_math import exp, log1p
from shapeloss.sums import cpu_tiles as tiles
from shapeloss.sums.cpu_tiles import (
    BY_KEPT,
    BY_P,
    LESSER,
    LOG_TOTAL,
    PEAK,
    ROW,
    SHARED,
    TARGET,
    TILE,
    TOTAL,
    TRUTH,
    VALID,
    WEIGHT,
    Operand,
    Options,
    Place,
    U,
    read,
    rows_of,
    write,
)
from shapeloss.sums.inputs import (
    BACKGROUND_ENTROPY,
    BACKGROUND_ERROR,
    ENTROPY,
    ERROR,
    LARGEST_LOGIT,
    MOMENTS,
    OVERLAP,
)


@kernel
def add_sums(
    options: Options, grid: Array, slots: Array, logits: Operand, target: Operand, valid: Operand,
    weight: Operand, tables: Array, kept: Operand, first: int, last: int,
) -> None:  # fmt: skip
    """Add to each job's table `(C, columns)`, and write the kept probabilities."""
    tile = tiles.new_tile(options.channels)
    for job in range(first, last):
        sample, begin, end = tiles.locate(job, options.voxels)
        for start in range(begin, end, TILE):
            count = min(TILE, end - start)
            place = sample, start, count
            _begin(options, grid, logits, place, tile)
            if not options.sigmoid:
                for at in range(0, count, LANES):
                    store(tile, LOG_TOTAL + at, log1p(load(tile, TOTAL + at) - 1))
            for channel in range(options.channels):
                _begin_channel(options, target, valid, weight, place, channel, tile)
                if options.sigmoid:
                    _add_background(options, channel, count, tile, tables[job, channel])
                _add_channel(options, channel, count, tile, tables[job, channel])
                if slots[channel] >= 0:
                    write(kept, place, slots[channel], tile, rows_of(channel)[1])


@kernel
def write_gradient(
    options: Options, grid: Array, slots: Array, logits: Operand, target: Operand, valid: Operand,
    weight: Operand, by_table: Array, by_kept: Operand, result: Operand,
    first: int, last: int,
) -> None:  # fmt: skip
    """Write the logits' gradient."""
    tile = tiles.new_tile(options.channels)
    for job in range(first, last):
        sample, begin, end = tiles.locate(job, options.voxels)
        for start in range(begin, end, TILE):
            count = min(TILE, end - start)
            place = sample, start, count
            _begin(options, grid, logits, place, tile)
            for at in range(0, count, LANES):
                store(tile, SHARED + at, 0)
            for channel in range(options.channels):
                _begin_channel(options, target, valid, weight, place, channel, tile)
                _set_quadratic(by_table[sample, channel, MOMENTS:], options.side, count, tile)
                if slots[channel] >= 0:
                    read(by_kept, place, slots[channel], tile, BY_KEPT)
                    for at in range(0, count, LANES):
                        store(tile, BY_P + at, load(tile, BY_P + at) + load(tile, BY_KEPT + at))
                _differentiate_channel(options, channel, count, tile, by_table[sample, channel])
            for channel in range(options.channels):
                own, p = rows_of(channel)
                if not options.sigmoid:
                    for at in range(0, count, LANES):
                        shared = load(tile, SHARED + at) * load(tile, p + at)
                        store(tile, own + at, load(tile, own + at) + shared)
                write(result, place, channel, tile, own)


@inner
def _begin(options: Options, grid: Array, logits: Operand, place: Place, tile: Array) -> None:
    """Read the positions and the logits, and prepare a softmax: `p = power / total`."""
    if options.side > 1:
        tiles.set_positions(grid, place, tile)
    for channel in range(options.channels):
        read(logits, place, channel, tile, rows_of(channel)[0])
    for at in range(0, place[2], LANES):
        peak, total = splat(-LARGEST_LOGIT), splat(0)
        for channel in range(options.channels):
            row = rows_of(channel)[0]
            z = minimum(LARGEST_LOGIT, maximum(-LARGEST_LOGIT, load(tile, row + at)))
            store(tile, row + at, z)
            peak = maximum(peak, z)
        for channel in range(0 if options.sigmoid else options.channels):
            row, powers = rows_of(channel)
            power = exp(load(tile, row + at) - peak)
            store(tile, powers + at, power)
            total += power
        store(tile, PEAK + at, peak)
        store(tile, TOTAL + at, total)


@inner
def _begin_channel(
    options: Options, target: Operand, valid: Operand, weight: Operand, place: Place,
    channel: int, tile: Array,
) -> None:  # fmt: skip
    """Read what the channels do not share, and prepare a sigmoid as a softmax of `(z, 0)`."""
    if channel == 0 or target[2]:
        read(target, place, channel, tile, TARGET)
    if channel == 0 or valid[2]:
        read(valid, place, channel, tile, VALID)
    if channel == 0 or weight[2]:
        read(weight, place, channel, tile, WEIGHT)
    if options.sigmoid:
        row, powers = rows_of(channel)
        for at in range(0, place[2], LANES):
            z = load(tile, row + at)
            lesser = exp(0 - simd.magnitude(z))
            store(tile, powers + at, if_less(z, 0, lesser, 1))
            store(tile, TOTAL + at, 1 + lesser)
            store(tile, LESSER + at, lesser)


@inlined
def _targets(options: Options, channel: int, tile: Array, at: int) -> tuple[Any, Any, Any]:
    """What is valid, the target and the smoothed target."""
    valid, truth = load(tile, VALID + at), load(tile, TARGET + at)
    label = channel + options.sigmoid
    truth = if_equal(truth, label, valid, 0) if options.labels else truth * valid
    even = options.smoothing / (2 if options.sigmoid else options.channels)
    return valid, truth, simd.multiply_add(truth, 1 - options.smoothing, valid * even)


@inner
def _add_background(options: Options, channel: int, count: int, tile: Array, sums: Array) -> None:
    """A sigmoid's two columns. It leaves the logarithm's rows as a softmax has them."""
    row = rows_of(channel)[0]
    entropy = error = splat(0)
    for at in range(0, count, LANES):
        peak, log_total = maximum(0, load(tile, row + at)), log1p(load(tile, LESSER + at))
        store(tile, PEAK + at, peak)
        store(tile, LOG_TOTAL + at, log_total)
        valid, _, smoothed = _targets(options, channel, tile, at)
        miss = (valid - smoothed) * (peak + log_total)
        entropy += miss
        error += load(tile, WEIGHT + at) * miss
    sums[BACKGROUND_ENTROPY] += simd.total(entropy)
    sums[BACKGROUND_ERROR] += 0 if options.squared else simd.total(error)


@inner
def _add_channel(options: Options, channel: int, count: int, tile: Array, sums: Array) -> None:
    row, predicted = rows_of(channel)
    overlap = entropy = error = volume = true_volume = splat(0)
    for at in range(0, count, LANES):
        valid, truth, smoothed = _targets(options, channel, tile, at)
        p = load(tile, predicted + at) / load(tile, TOTAL + at) * valid
        hit = smoothed * (load(tile, PEAK + at) - load(tile, row + at) + load(tile, LOG_TOTAL + at))
        overlap += minimum(truth, p)
        entropy += hit
        error += load(tile, WEIGHT + at) * ((p - truth) * (p - truth) if options.squared else hit)
        volume += p
        true_volume += truth
        store(tile, predicted + at, p)
        store(tile, TRUTH + at, truth)
    sums[OVERLAP] += simd.total(overlap)
    sums[ENTROPY] += simd.total(entropy)
    sums[ERROR] += simd.total(error)
    if options.side == 1:
        sums[MOMENTS] += simd.total(volume)
        sums[MOMENTS + 1] += simd.total(true_volume)
    else:
        _add_moments(predicted, options.side, count, tile, sums[MOMENTS:])
        _add_moments(TRUTH, options.side, count, tile, sums[MOMENTS + options.side**2 :])


@inner
def _add_moments(mass: int, side: int, count: int, tile: Array, matrix: Array) -> None:
    for a in range(side):
        for b in range(a + 1):
            moment = splat(0)
            for at in range(0, count, LANES):
                product = load(tile, U + a * ROW + at) * load(tile, U + b * ROW + at)
                moment += load(tile, mass + at) * product
            matrix[a * side + b] += simd.total(moment)
            matrix[b * side + a] = matrix[a * side + b]


@inner
def _differentiate_channel(
    options: Options, channel: int, count: int, tile: Array, by: Array
) -> None:
    by_overlap, by_entropy, by_error = by[OVERLAP], by[ENTROPY], by[ERROR]
    by_background, by_background_error = by[BACKGROUND_ENTROPY], by[BACKGROUND_ERROR]
    gradient, predicted = rows_of(channel)
    for at in range(0, count, LANES):
        valid, truth, smoothed = _targets(options, channel, tile, at)
        p, weight = load(tile, predicted + at) / load(tile, TOTAL + at), load(tile, WEIGHT + at)
        below = if_less(p, truth, 1, if_equal(p, truth, 0.5, 0))
        by_p = load(tile, BY_P + at) + by_overlap * below
        by_hit, by_miss = splat(by_entropy), splat(by_background)
        if options.squared:
            by_p += 2 * by_error * weight * (p - truth)
        else:
            by_hit += by_error * weight
            by_miss += by_background_error * weight
        own = by_p * valid * p - by_hit * smoothed
        if options.sigmoid:
            own = own * (1 - p) + by_miss * (valid - smoothed) * p
        store(tile, gradient + at, own)
        store(tile, predicted + at, p)
        store(tile, SHARED + at, load(tile, SHARED + at) - own)


@inner
def _set_quadratic(matrix: Array, side: int, count: int, tile: Array) -> None:
    """`uᵀ matrix u`: the moments' part of the gradient by `p`."""
    constant = matrix[0]
    for at in range(0, count, LANES):
        store(tile, BY_P + at, constant)
    for a in range(1, side):
        for b in range(a + 1):
            factor = matrix[a * side + b] + (a != b) * matrix[b * side + a]
            for at in range(0, count, LANES):
                product = load(tile, U + a * ROW + at) * load(tile, U + b * ROW + at)
                store(tile, BY_P + at, load(tile, BY_P + at) + factor * product)
