"""The working memory of the numba kernels: a *tile* of consecutive voxels, which stays in cache.

It is one flat array with a row of floats for each quantity. So only `read` and `write` know of
types and layouts. Rows are padded with zeros to whole `Lanes`, which makes the padding not valid.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray as Array

from shapeloss._utils.jit import inner
from shapeloss._utils.simd import LANES, count_from, store

TILE = 512
"""The voxels of a tile. Sums within it are in float32, and those of tiles in float64."""

JOB = 16 * TILE
"""The voxels that a thread takes at the least."""

ROW = TILE + LANES

# Where the rows start. `U` has the four of `(1, *position)`, and `CHANNELS` two for each channel.
# They are NumPy's integers, since numba would compile a function anew for each of Python's.
TARGET, VALID, WEIGHT, TRUTH, BY_P, BY_KEPT = ROW * np.arange(6)
PEAK, LESSER, TOTAL, LOG_TOTAL, SHARED, U = ROW * np.arange(6, 12)
CHANNELS = int(U) + 4 * ROW

Operand = tuple[Array, int, int, int]
"""Memory, and the strides of samples, channels and voxels in it."""

Place = tuple[int, int, int]
"""A tile's sample, its first voxel, and how many it has."""


class Options(NamedTuple):
    """The sizes and flags of a pass; see `Inputs`."""

    channels: int
    voxels: int
    side: int
    labels: bool
    sigmoid: bool
    smoothing: float
    squared: bool


@inner
def new_tile(channels: int) -> Array:
    """A tile whose `u` is `(1, 0, 0, 0)`."""
    tile = np.empty(CHANNELS + 2 * channels * ROW, float32)
    for at in range(4 * ROW):
        tile[U + at] = at < ROW
    return tile


@inner
def rows_of(channel: int) -> tuple[int, int]:
    """A channel's two rows."""
    return CHANNELS + 2 * channel * ROW, CHANNELS + (2 * channel + 1) * ROW


@inner
def locate(job: int, voxels: int) -> tuple[int, int, int]:
    """A job's sample, and the start and stop of its voxels."""
    jobs = (voxels + JOB - 1) // JOB
    start = job % jobs * JOB
    return job // jobs, start, min(start + JOB, voxels)


@inner
def read(operand: Operand, place: Place, channel: int, tile: Array, row: int) -> None:
    """Fill a row."""
    memory, by_sample, by_channel, by_voxel = operand
    sample, start, count = place
    origin = sample * by_sample + channel * by_channel + start * by_voxel
    for at in range(count):
        tile[uint64(row + at)] = memory[uint64(origin + at * by_voxel)]
    store(tile, row + count, 0)


@inner
def write(operand: Operand, place: Place, channel: int, tile: Array, row: int) -> None:
    """The reverse of `read`."""
    memory, by_sample, by_channel, by_voxel = operand
    sample, start, count = place
    origin = sample * by_sample + channel * by_channel + start * by_voxel
    for at in range(count):
        memory[uint64(origin + at * by_voxel)] = tile[uint64(row + at)]


@inner
def set_positions(grid: Array, place: Place, tile: Array) -> None:
    """Fill the rows of the position, a line at a time. Each overwrites the last one's excess."""
    _, start, count = place
    begin = 0
    while begin < count:
        rest = start + begin
        end = min(begin + grid[-1] - rest % grid[-1], count)
        for axis in range(grid.size - 1, -1, -1):
            rest, index = divmod(rest, grid[axis])
            first, slope = index - (grid[axis] - 1) / 2, int(axis == grid.size - 1)
            for at in range(begin, end, LANES):
                store(tile, U + (1 + axis) * ROW + at, first + slope * count_from(at - begin))
        begin = end
