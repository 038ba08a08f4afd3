"""The numba kernels that walk over volumes, whose axes are `(z, y, x)`.

Only a mask's bounding *box* makes offers, and only its *window*, the box grown by the truncation,
takes them. Each kernel does the jobs from `start` to `stop`, so that threads can share the work.
"""

import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray as Array

from shapeloss._utils.jit import inner, kernel
from shapeloss._utils.simd import LANES, count_from, minimum, splat, store
from shapeloss.distance.cpu_lines import copy, new_tile, relax, set_step


@kernel
def count_tiles(width: int) -> int:
    """How many tiles lie side by side across `width` lines."""
    return (width + LANES - 1) // LANES


@kernel
def survey(masks: Array, steps: Array, limits: Array) -> tuple[Array, Array]:
    """Each mask's box and window, as `(N, 3, 2)` starts and stops. An empty mask's are empty."""
    count, depth, height, width = masks.shape
    boxes, windows = np.zeros((count, 3, 2), np.int64), np.zeros((count, 3, 2), np.int64)
    used = np.empty((3, max(depth, height, width)), np.uint8)
    shadow = np.empty(height * width, np.uint8)
    for index in range(count):
        used.fill(0)
        shadow.fill(0)
        for z in range(depth):
            used[0, z] = _merge(masks[index, z].reshape(-1), shadow)
        for y in range(height):
            used[1, y] = _merge(shadow[y * width : (y + 1) * width], used[2])
        for axis, size in enumerate((depth, height, width)):
            start, stop = 0, size
            while start < stop and not used[axis, start]:
                start += 1
            while start < stop and not used[axis, stop - 1]:
                stop -= 1
            if start < stop:
                band = limits[index] / steps[index, axis]
                margin = int(band) + 1 if 0 <= band < size else size
                boxes[index, axis, 0], boxes[index, axis, 1] = start, stop
                windows[index, axis, 0] = max(start - margin, 0)
                windows[index, axis, 1] = min(stop + margin, size)
        # Whole tiles are the fastest, so widen the window to them where the image allows.
        span = min(count_tiles(windows[index, 2, 1] - windows[index, 2, 0]) * LANES, width)
        windows[index, 2, 0] = min(windows[index, 2, 0], width - span)
        windows[index, 2, 1] = windows[index, 2, 0] + span
    return boxes, windows


@inner
def _merge(voxels: Array, union: Array) -> np.uint8:
    """Add `voxels` to `union`, and tell whether any of them is set."""
    found = np.uint8(0)
    for i in range(uint64(voxels.size)):
        union[i] |= voxels[i]
        found = np.uint8(found | voxels[i])
    return found


@kernel
def within_planes(
    masks: Array, sdm: Array, steps: Array, limits: Array, boxes: Array, windows: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """The passes along `x` and `y`, and the constant outside the window. A job is one plane."""
    _, depth, height, width = masks.shape
    voxels, tile = masks.reshape(-1), new_tile(height)
    ends, line = np.empty(width, np.int32), np.empty(width + LANES, float32)
    for job in range(start, stop):
        index, z = divmod(job, depth)
        box, window, limit = boxes[index], windows[index], float32(limits[index])
        if job == start or z == 0:
            set_step(tile, steps[index, 1])
        plane, left, right = job * height * width, window[2, 0], window[2, 1]
        covered = (window[1, 1] - window[1, 0]) * (right - left) == height * width
        if not (covered and window[0, 0] <= z < window[0, 1]):
            for i in range(uint64(plane), uint64(plane + height * width)):
                sdm[i] = limit
        if not box[0, 0] <= z < box[0, 1]:
            continue
        for y in range(box[1, 0], box[1, 1]):
            origin = plane + y * width + left
            _scan(voxels, origin, right - left, steps[index, 2], limit, ends, line)
            copy(line, np.int64(0), sdm, origin, right - left)
        if height > 1:
            for x in range(left, right, LANES):
                lines = (plane + x, width, min(LANES, right - x))
                relax(sdm, lines, box[1], window[1], steps[index, 1], limit, np.bool_(False), tile)


@kernel
def cross_planes(
    masks: Array, sdm: Array, steps: Array, limits: Array, boxes: Array, windows: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """The pass along `z`, and the square root. A job is one tile of one row."""
    _, depth, height, width = masks.shape
    tile, tiles = new_tile(depth), count_tiles(width)
    for job in range(start, stop):
        row, column = divmod(job, tiles)
        index, y = divmod(row, height)
        box, window, limit = boxes[index], windows[index], float32(limits[index])
        if job == start or y == column == 0:
            set_step(tile, steps[index, 0])
        x, right = window[2, 0] + column * LANES, window[2, 1]
        if x < right and window[1, 0] <= y < window[1, 1]:
            origin = (index * depth * height + y) * width + x
            lines = (origin, height * width, min(LANES, right - x))
            relax(sdm, lines, box[0], window[0], steps[index, 0], limit, np.bool_(True), tile)


@inner
def _scan(
    voxels: Array, origin: int, length: int, step: float, limit: float32, ends: Array, line: Array
) -> None:
    """The first pass, into `line`: each run of one class measures to the nearer of its ends."""
    runs, previous = 0, voxels[origin] != 0
    for i in range(1, length):  # no branch, which noise would mispredict
        inside = voxels[uint64(origin + i)] != 0
        ends[uint64(runs)] = i
        runs, previous = runs + (inside != previous), inside
    ends[runs] = length
    start, sign = 0, float32(-1 if voxels[origin] else 1)
    for run in range(runs + 1):
        stop = ends[run]
        # The image's border is no surface.
        behind = splat(start if run > 0 else -np.inf)
        ahead = splat(stop if run < runs else np.inf)
        while start < stop:  # the next run overwrites what spills over
            centre = count_from(start) + splat(0.5)
            distance = minimum(minimum(centre - behind, ahead - centre) * splat(step), splat(limit))
            store(line, start, distance * distance * splat(sign))
            start += LANES
        start, sign = stop, -sign
