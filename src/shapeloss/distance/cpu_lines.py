"""One pass of the transform on the CPU, in linear time, over a tile of `LANES` neighbouring lines.

Offers come from the faces between voxels; face `j` lies just before row `j`. Its height is zero
where the class changes, and otherwise the less of what its two voxels hold. So an offer is a
parabola, `height[j] + (step * (i - j + 1/2))²`, and the same for both classes.

The best face never moves backwards as `i` grows. Finding it for every eighth row leaves the rows
in between only a few faces to try, which all lanes do together. Lines that disagree too much for
that to pay are settled one at a time, by the lower envelope of their parabolas.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray as Array

from shapeloss._utils import simd
from shapeloss._utils.jit import inner, kernel
from shapeloss._utils.simd import LANES, load, minimum, splat, store

ROWS = 8
"""The rows of a block, whose running minima stay in registers."""

NEAR = 12
"""Within this many voxels, trying every face is cheaper than narrowing the choice."""

PATIENCE = 32
"""How many faces per row the narrowing may try. This bound keeps the pass linear."""


class Tile(NamedTuple):
    """A thread's working memory for passes along one axis."""

    best: Array  # signed squared distances, `LANES` to a row
    heights: Array  # of the faces, likewise
    costs: Array  # of reaching row i from face j, at `i - j + costs.size // 2`
    bounds: Array  # the first and the last face that can be best for each block's first row
    hull: Array


@kernel
def new_tile(length: int) -> Tile:
    """Working memory for lines of up to `length` voxels."""
    rows = length + ROWS
    return Tile(
        np.zeros(rows * LANES, float32),
        np.empty(rows * LANES, float32),
        np.empty(2 * rows, float32),
        np.empty((rows // ROWS + 1, 2), np.int64),
        np.empty((rows, 2)),
    )


@inner
def set_step(tile: Tile, step: float) -> None:
    """Prepare `tile` for voxels that lie `step` apart."""
    for at in range(tile.costs.size):
        tile.costs[at] = ((at - tile.costs.size // 2 + 0.5) * step) ** 2


@inner
def relax(
    sdm: Array, lines: tuple[int, int, int], box: Array, window: Array, step: float,
    limit: float32, root: bool, tile: Tile,
) -> None:  # fmt: skip
    """One pass over the `lines` (origin, stride, count) of the flat `sdm`, in place.

    It reads the rows in `box` and writes those in `window`: as distances if `root`, else squared.
    """
    origin, stride, count = lines
    origin += window[0] * stride
    length, low, high = window[1] - window[0], box[0] - window[0], box[1] - window[0]
    best, zero = tile.best, splat(0)

    before = peak = zero
    for row in range(length):
        if not low <= row < high:
            here = splat(limit * limit)
        elif count == LANES:
            here = load(sdm, origin + row * stride)
        else:  # spare lanes repeat the first line
            store(best, row * LANES, splat(sdm[origin + row * stride]))
            copy(sdm, origin + row * stride, best, row * LANES, count)
            here = load(best, row * LANES)
        store(best, row * LANES, here)
        beyond = before * simd.copysign(splat(1), here)  # negative where the class changes
        store(tile.heights, row * LANES, minimum(simd.maximum(beyond, zero), simd.magnitude(here)))
        before, peak = here, simd.maximum(peak, simd.magnitude(here))

    # No face further away than the largest distance so far can improve on it.
    farthest = math.sqrt(simd.highest(peak)) / step
    reach = int(farthest + 0.5) if 0 <= farthest < length else length
    first, last, blocks = max(low, 1), min(high, length - 1), (length + ROWS - 1) // ROWS
    for block in range(blocks + 1):
        tile.bounds[block, 0] = max(block * ROWS + 1 - reach, first)
        tile.bounds[block, 1] = min(block * ROWS + reach, last)
    if reach <= NEAR or _narrow(tile, blocks):
        for block in range(blocks):
            _settle_block(tile, block)
    else:
        for lane in range(count):
            _settle_line(tile, lane, first, last, length, step)

    for row in range(length):
        here = load(best, row * LANES)
        if root:
            here = simd.copysign(minimum(simd.sqrt(simd.magnitude(here)), splat(limit)), here)
        if count == LANES:
            store(sdm, origin + row * stride, here)
        else:
            store(best, row * LANES, here)
            copy(best, row * LANES, sdm, origin + row * stride, count)


@inner
def copy(source: Array, start: int, target: Array, at: int, count: int) -> None:
    """Copy `count` values. Unsigned indices spare numba's check for negative ones."""
    for i in range(count):
        target[uint64(at + i)] = source[uint64(start + i)]


@inner
def _narrow(tile: Tile, blocks: int) -> bool:
    """Tighten the bounds by bisection. False if that takes too long."""
    bounds, budget, gap = tile.bounds, PATIENCE * ROWS * blocks, 1
    while 2 * gap < blocks:
        gap *= 2
    while gap > 0:
        for block in range(gap, blocks, 2 * gap):
            first = max(bounds[block, 0], bounds[block - gap, 0])
            last = min(bounds[block, 1], bounds[min(block + gap, blocks), 1])
            if first >= last:
                bounds[block, 0], bounds[block, 1] = first, last
                continue
            budget -= last - first
            if budget < 0:
                return False
            centre = block * ROWS + tile.costs.size // 2
            cheapest, candidate = splat(np.inf), splat(first)
            winner = candidate
            for face in range(first, last + 1):
                offer = load(tile.heights, face * LANES) + splat(tile.costs[uint64(centre - face)])
                winner = simd.if_less(offer, cheapest, candidate, winner)
                cheapest, candidate = minimum(offer, cheapest), candidate + splat(1)
            bounds[block, 0], bounds[block, 1] = simd.lowest(winner), simd.highest(winner)
        gap //= 2
    return True


@inner
def _settle_block(tile: Tile, block: int) -> None:
    """Offer every face within the bounds to the rows of one block."""
    upper = lower = (splat(np.inf), splat(np.inf), splat(np.inf), splat(np.inf))
    centre = block * ROWS + tile.costs.size // 2
    for face in range(tile.bounds[block, 0], tile.bounds[block + 1, 1] + 1):
        height = load(tile.heights, face * LANES)
        upper = _offer(upper, height, tile.costs, centre - face)
        lower = _offer(lower, height, tile.costs, centre - face + 4)
    _accept(upper, tile.best, block * ROWS)
    _accept(lower, tile.best, block * ROWS + 4)


@inner
def _offer(cheapest: tuple, height: Any, costs: Array, at: int) -> tuple:
    return (
        minimum(cheapest[0], height + splat(costs[uint64(at)])),
        minimum(cheapest[1], height + splat(costs[uint64(at + 1)])),
        minimum(cheapest[2], height + splat(costs[uint64(at + 2)])),
        minimum(cheapest[3], height + splat(costs[uint64(at + 3)])),
    )


@inner
def _accept(offers: tuple, best: Array, row: int) -> None:
    for k in range(len(offers)):
        held = load(best, (row + k) * LANES)
        store(
            best, (row + k) * LANES, simd.copysign(minimum(simd.magnitude(held), offers[k]), held)
        )


@inner
def _settle_line(tile: Tile, lane: int, first: int, last: int, length: int, step: float) -> None:
    """Settle one line by the lower envelope of its parabolas, as Felzenszwalb and Huttenlocher do.

    In voxels, face `j` offers `h + (t - j)² = t² - 2jt + (h + j²)` at `t`, so the faces that
    ever win are the lower convex hull of the points `(j, h + j²)`.
    """
    hull, area, size = tile.hull, step * step, 0
    for face in range(first, last + 1):
        lifted = tile.heights[face * LANES + lane] / area + face * face
        if not lifted < np.inf:
            continue
        while size > 1:
            run, rise = hull[size - 1, 0] - hull[size - 2, 0], hull[size - 1, 1] - hull[size - 2, 1]
            if rise * (face - hull[size - 1, 0]) < (lifted - hull[size - 1, 1]) * run:
                break
            size -= 1
        hull[size, 0], hull[size, 1] = face, lifted
        size += 1
    k = 0
    for row in range(length if size > 0 else 0):
        t, at = row + 0.5, row * LANES + lane
        while k + 1 < size and hull[k + 1, 1] - hull[k, 1] < 2 * t * (hull[k + 1, 0] - hull[k, 0]):
            k += 1
        offer = (hull[k, 1] - hull[k, 0] ** 2 + (t - hull[k, 0]) ** 2) * area
        tile.best[at] = math.copysign(min(abs(tile.best[at]), offer), tile.best[at])
