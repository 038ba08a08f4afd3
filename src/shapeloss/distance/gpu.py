# mypy: allow-untyped-defs
"""The transform on CUDA: two Triton launches per axis, and nothing that waits for the device.

A program has a tile of `ROWS` voxels on each of `LINES` lines. A tile is *near* a surface if its
class changes along a line, or if it holds less than the limit. No other tile's offers can win.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shapeloss.distance.portable import sample_limits

TILE_ROWS = 16
TILE_LINES = 128


def triton_distance(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """The map of a contiguous bool `(B, C, *S)` mask, at a contiguous float32 `(B, D)` spacing."""
    grid = mask.shape[2:]
    limits = sample_limits(mask, spacing, truncate)
    source = mask.view(torch.uint8)
    with torch.cuda.device_of(mask):
        # The contiguous axis reads with a stride, so it goes first, while a voxel is one byte.
        for axis in reversed(range(len(grid))):
            length = grid[axis]
            lines = mask.numel() // length
            tiles = triton.cdiv(lines, TILE_LINES) * triton.cdiv(length, TILE_ROWS)
            near = mask.new_empty(tiles, dtype=torch.int32)
            target = torch.empty_like(mask, dtype=torch.float32)
            sizes = lines, lines // len(mask), length, math.prod(grid[axis + 1 :])
            options = {"FIRST": axis == len(grid) - 1, "ROWS": TILE_ROWS, "LINES": TILE_LINES}
            survey[(tiles,)](source, near, limits, *sizes, **options)
            steps = spacing[:, axis].contiguous()
            relax[(tiles,)](source, target, near, steps, limits, *sizes, LAST=axis == 0, **options)
            source = target
    return source


@triton.jit(do_not_specialize=["lines", "lines_per_sample", "length", "stride"])
def survey(
    source, near, limits, lines, lines_per_sample, length, stride,
    FIRST: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """Whether the tile, with the row before it, is near a surface."""
    row, line, origin, _ = _locate(lines, length, stride, ROWS, LINES)
    limit = tl.load(limits + line // lines_per_sample)
    held = _read_tile(source, origin, row * stride, limit, FIRST)
    before = _read_tile(source, origin, tl.maximum(row - 1, 0) * stride, limit, FIRST)
    found = (tl.abs(held) < (limit * limit)[None, :]) | ((held < 0) != (before < 0))
    tl.store(near + tl.program_id(0), tl.max(found.to(tl.int32)))


@triton.jit(do_not_specialize=["lines", "lines_per_sample", "length", "stride"])
def relax(
    source, target, near, steps, limits, lines, lines_per_sample, length, stride,
    FIRST: tl.constexpr, LAST: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """One pass over the tile, which stays in registers."""
    row, line, origin, wanted = _locate(lines, length, stride, ROWS, LINES)
    step = tl.load(steps + line // lines_per_sample)
    limit = tl.load(limits + line // lines_per_sample)
    pointers = source + origin
    held = _read_tile(source, origin, row * stride, limit, FIRST)
    best, sign = tl.abs(held), tl.where(held < 0, -1.0, 1.0)

    # Tiles make offers from the inside out. None further than the largest distance can lower it.
    tiles = (length + ROWS - 1) // ROWS
    own = tl.program_id(0) % tiles
    low, high = _reach(best, step, own * ROWS, length, ROWS)
    turn = 0
    while turn <= 2 * tl.maximum(own - low // ROWS, high // ROWS - own):
        away = (turn + 1) // 2 * (1 - turn % 2 * 2)  # 0, -1, 1, -2, 2, ...
        start = (own + away) * ROWS
        within = (start + ROWS > low) & (start <= high) & (start < length)
        if tl.load(near + tl.program_id(0) + away, mask=within, other=0) != 0:
            first, stop = tl.maximum(start - 1, low), tl.minimum(start + ROWS, high)
            best = _offer(best, first, stop, pointers, stride, row, sign, step, limit, FIRST)
            low, high = _reach(best, step, own * ROWS, length, ROWS)
        turn += 1

    if LAST:
        best = tl.minimum(tl.sqrt_rn(best), limit[None, :])
    offsets = _in_memory_order(origin[None, :] + (row * stride)[:, None], FIRST)
    tl.store(
        target + offsets, _in_memory_order(best * sign, FIRST), _in_memory_order(wanted, FIRST)
    )


@triton.jit
def _locate(lines, length, stride, ROWS: tl.constexpr, LINES: tl.constexpr):
    """The tile's rows and lines, where the lines begin, and which of its voxels are wanted."""
    tiles = (length + ROWS - 1) // ROWS
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    line = (tl.program_id(0) // tiles).to(tl.int64) * LINES + tl.arange(0, LINES)
    wanted = (row < length)[:, None] & (line < lines)[None, :]
    # Past the end, a tile repeats its last row and line: every load is in bounds without a mask.
    row, line = tl.minimum(row, length - 1), tl.minimum(line, lines - 1)
    return row, line, line // stride * stride * length + line % stride, wanted


@triton.jit
def _in_memory_order(tile, FIRST: tl.constexpr):
    """Flat, so that neighbouring threads meet neighbouring voxels. In 2D, Triton has to guess."""
    if FIRST:
        tile = tl.trans(tile)
    return tl.reshape(tile, (tile.numel,))


@triton.jit
def _read_tile(source, lines, rows, limit, FIRST: tl.constexpr):
    """What the tile holds. `lines` and `rows` are offsets."""
    held = tl.load(source + _in_memory_order(lines[None, :] + rows[:, None], FIRST))
    if FIRST:
        held = tl.trans(tl.reshape(held, (lines.shape[0], rows.shape[0])))
    else:
        held = tl.reshape(held, (rows.shape[0], lines.shape[0]))
    return _squared(held, limit[None, :], FIRST)


@triton.jit
def _squared(held, limit, FIRST: tl.constexpr):
    """Signed squared distances. The first pass makes them from the mask."""
    if FIRST:
        held = tl.where(held != 0, -1.0, 1.0) * (limit * limit)
    return held


@triton.jit
def _reach(best, step, start, length, ROWS: tl.constexpr):
    """The start and stop of the rows whose offers might lower `best`."""
    farthest = tl.sqrt(tl.max(best, 0)) / step + 1
    reach = tl.max(tl.where((farthest > 0) & (farthest < length), farthest, length)).to(tl.int32)
    return tl.maximum(start - reach, 0), tl.minimum(start + ROWS + reach, length)


@triton.jit
def _offer(best, k, stop, pointers, stride, row, sign, step, limit, FIRST: tl.constexpr):
    """Lower `best` by the offers of the rows from `k` to `stop`."""
    while k < stop:
        held = _squared(tl.load(pointers + k * stride), limit, FIRST)
        gap = tl.maximum(tl.abs(row - k).to(tl.float32) - 0.5, 0.0)[:, None] * step[None, :]
        best = tl.minimum(best, tl.maximum(sign * held[None, :], 0.0) + gap * gap)
        k += 1
    return best
