# mypy: allow-untyped-defs
"""The transform on CUDA: one Triton launch per axis, and nothing that waits for the device."""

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
            target = torch.empty_like(mask, dtype=torch.float32)
            relax[(triton.cdiv(lines, TILE_LINES) * triton.cdiv(length, TILE_ROWS),)](
                source, target, spacing[:, axis].contiguous(), limits,
                lines, lines // len(mask), length, math.prod(grid[axis + 1 :]),
                FIRST=axis == len(grid) - 1, LAST=axis == 0, ROWS=TILE_ROWS, LINES=TILE_LINES,
            )  # fmt: skip
            source = target
    return source


@triton.jit(do_not_specialize=["lines", "lines_per_sample", "length", "stride"])
def relax(
    source, target, steps, limits, lines, lines_per_sample, length, stride,
    FIRST: tl.constexpr, LAST: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """One pass over a tile of `ROWS` voxels on each of `LINES` lines, which stays in registers."""
    tiles = (length + ROWS - 1) // ROWS
    start = tl.program_id(0) % tiles * ROWS
    stop = tl.minimum(start + ROWS, length)
    # Past the end, a tile repeats its last row and line: every load is in bounds without a mask.
    wanted_row = start + tl.arange(0, ROWS)
    wanted_line = (tl.program_id(0) // tiles).to(tl.int64) * LINES + tl.arange(0, LINES)
    row, line = tl.minimum(wanted_row, length - 1), tl.minimum(wanted_line, lines - 1)
    origin = line // stride * stride * length + line % stride
    step = tl.load(steps + line // lines_per_sample)
    limit = tl.load(limits + line // lines_per_sample)

    offsets = origin[None, :] + row[:, None] * stride
    held = _read(source + offsets, limit[None, :], FIRST)
    sign = tl.where(held < 0, -1.0, 1.0)
    pointers = source + origin
    best = _offer(tl.abs(held), start, stop, pointers, stride, row, sign, step, limit, FIRST)

    # No voxel further away than the largest distance so far can improve on it.
    farthest = tl.sqrt(best) / step[None, :] + 1
    reach = tl.max(tl.where((farthest > 0) & (farthest < length), farthest, length)).to(tl.int32)
    low, high = tl.maximum(start - reach, 0), tl.minimum(stop + reach, length)
    best = _offer(best, low, start, pointers, stride, row, sign, step, limit, FIRST)
    best = _offer(best, stop, high, pointers, stride, row, sign, step, limit, FIRST)

    if LAST:
        best = tl.minimum(tl.sqrt_rn(best), limit[None, :])
    wanted = (wanted_row < length)[:, None] & (wanted_line < lines)[None, :]
    tl.store(target + offsets, best * sign, mask=wanted)


@triton.jit
def _read(pointers, limit, FIRST: tl.constexpr):
    """Signed squared distances. The first pass makes them from the mask."""
    held = tl.load(pointers)
    if FIRST:
        held = tl.where(held != 0, -1.0, 1.0) * (limit * limit)
    return held


@triton.jit
def _offer(best, k, stop, pointers, stride, row, sign, step, limit, FIRST: tl.constexpr):
    """Lower `best` by the offers of the rows from `k` to `stop`."""
    while k < stop:
        held = _read(pointers + k * stride, limit, FIRST)
        gap = tl.maximum(tl.abs(row - k).to(tl.float32) - 0.5, 0.0)[:, None] * step[None, :]
        best = tl.minimum(best, tl.maximum(sign * held[None, :], 0.0) + gap * gap)
        k += 1
    return best
