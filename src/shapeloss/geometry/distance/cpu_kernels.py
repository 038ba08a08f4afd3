"""The numba kernels, in one file because numba's cache notices changes to no other.

Volumes have the axes `(z, y, x)`. The pass along `x` reads the mask; those along `y` and `z` copy
a tile of neighbouring lines, so that their inner loops run over contiguous memory. Only a mask's
bounding *box* makes offers, and only its *window*, the box grown by the truncation, takes them.

Indices in inner loops are unsigned: numba checks signed ones for wrap-around, which stops SIMD.
"""

import math

import numba
import numpy as np
from numpy import float32, uint64
from numpy.typing import NDArray as Array

LANES = 80
"""The most lines in a tile."""

REACH = 24
"""Up to this many voxels away, trying every offer with SIMD beats building an envelope."""

CHUNK = 1024
"""How many voxels of a tile search together, until the last of them is settled."""

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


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
        used[:], shadow[:] = 0, 0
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
    return boxes, windows


@kernel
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
    voxels, gaps, scratch = masks.reshape(-1), np.empty(width, np.int32), _scratch(height, width)
    for job in range(start, stop):
        index, z = divmod(job, depth)
        box, window, limit = boxes[index], windows[index], float32(limits[index])
        plane, left, right = job * height * width, window[2, 0], window[2, 1]
        covered = (window[1, 1] - window[1, 0]) * (right - left) == height * width
        if not (covered and window[0, 0] <= z < window[0, 1]):
            for i in range(uint64(plane), uint64(plane + height * width)):
                sdm[i] = limit
        if not box[0, 0] <= z < box[0, 1]:
            continue
        for y in range(box[1, 0], box[1, 1]):
            _scan(voxels, sdm, plane + y * width + left, right - left, steps[index, 2], limit, gaps)
        tiles = count_tiles(right - left) if height > 1 else 0
        for tile in range(tiles):
            x, lanes = _share(left, right, tile, tiles)
            lines = (plane + x, width, lanes)
            _relax(sdm, lines, box[1], window[1], steps[index, 1], limit, False, scratch)


@kernel
def cross_planes(
    masks: Array, sdm: Array, steps: Array, limits: Array, boxes: Array, windows: Array,
    start: int, stop: int,
) -> None:  # fmt: skip
    """The pass along `z`, and the square root. A job is one tile of one row."""
    _, depth, height, width = masks.shape
    scratch = _scratch(depth, width)
    for job in range(start, stop):
        row, tile = divmod(job, count_tiles(width))
        index, y = divmod(row, height)
        box, window, limit = boxes[index], windows[index], float32(limits[index])
        tiles = count_tiles(window[2, 1] - window[2, 0])
        if tile < tiles and window[1, 0] <= y < window[1, 1]:
            x, lanes = _share(window[2, 0], window[2, 1], tile, tiles)
            lines = ((index * depth * height + y) * width + x, height * width, lanes)
            _relax(sdm, lines, box[0], window[0], steps[index, 0], limit, True, scratch)


@kernel
def _share(start: int, stop: int, part: int, parts: int) -> tuple[int, int]:
    first = start + (stop - start) * part // parts
    return first, start + (stop - start) * (part + 1) // parts - first


@kernel
def _scratch(length: int, width: int) -> tuple[Array, Array, Array, Array]:
    lanes = min(width, LANES)
    best = np.empty(length * lanes, float32)
    faces = np.empty((length + 1 + 2 * REACH) * lanes, float32)
    return best, faces, np.empty((2, length + 1)), np.empty(length + 1, np.uint32)


@kernel
def _scan(
    voxels: Array, sdm: Array, origin: int, length: int, step: float, limit: float32, gaps: Array
) -> None:
    """The first pass: count the voxels to the nearest change of class, from either side."""
    first, count, one, far = uint64(origin), uint64(length), uint64(1), 1 << 24
    gap, previous = far, voxels[first] != 0
    for i in range(count):
        inside = voxels[first + i] != 0
        gap, previous = (gap + 1) & -np.int64(inside == previous), inside
        gaps[i] = gap
    gap = far
    for back in range(count):
        i = count - one - back
        inside = voxels[first + i] != 0
        gap, previous = (gap + 1) & -np.int64(inside == previous), inside
        gaps[i] = min(gaps[i], gap)
    for i in range(count):
        distance = min((float32(gaps[i]) + float32(0.5)) * float32(step), limit)
        squared = distance * distance if gaps[i] < far else limit * limit
        sdm[first + i] = -squared if voxels[first + i] else squared


@kernel
def _relax(
    sdm: Array, lines: tuple[int, int, int], box: Array, window: Array, step: float,
    limit: float32, last: bool, scratch: tuple[Array, Array, Array, Array],
) -> None:  # fmt: skip
    """One pass over a tile, whose `lines` are given as (origin, stride, how many).

    Offers come from the faces between voxels: nothing where the class changes, and otherwise the
    less of what the two voxels hold. That makes them parabolas, the same for both classes.
    """
    origin, stride, lanes = lines
    best, faces, hull, owners = scratch
    length, low, high = window[1] - window[0], box[0] - window[0], box[1] - window[0]
    origin, ceiling = origin + window[0] * stride, limit * limit
    for i in range(uint64(length * lanes)):
        best[i] = ceiling
    for i in range(uint64((length + 1 + 2 * REACH) * lanes)):
        faces[i] = ceiling
    for row in range(low, high):
        source, target = uint64(origin + row * stride), uint64(row * lanes)
        for lane in range(uint64(lanes)):
            best[target + lane] = sdm[source + lane]
    width, padding = uint64(lanes), uint64(REACH * lanes)
    for i in range(uint64(max(low, 1) * lanes), uint64(min(high + 1, length) * lanes)):
        before, after = best[i - width], best[i]
        same = (before < 0) == (after < 0)
        faces[padding + i] = min(abs(before), abs(after)) if same else float32(0)

    if not _search(best, faces, length, lanes, step):
        for lane in range(lanes):
            _envelope(best, faces, lane, lanes, length, low, high, step, ceiling, hull, owners)

    if last:
        for i in range(uint64(length * lanes)):
            best[i] = math.copysign(min(np.sqrt(abs(best[i])), limit), best[i])
    for row in range(length):
        source, target = uint64(row * lanes), uint64(origin + row * stride)
        for lane in range(uint64(lanes)):
            sdm[target + lane] = best[source + lane]


@kernel
def _search(best: Array, faces: Array, length: int, lanes: int, step: float) -> bool:
    """Try the offers from ever further away. False if some voxel needs more than `REACH`."""
    for start in range(0, length * lanes, CHUNK):
        first, count, shift = uint64(start), uint64(min(CHUNK, length * lanes - start)), 0
        unsettled = True
        while unsettled and shift < length - 1:
            if shift >= REACH:
                return False
            near, far = float32(((shift + 0.5) * step) ** 2), float32(((shift + 1.5) * step) ** 2)
            upcoming, width = float32(((shift + 2.5) * step) ** 2), uint64(lanes)
            above = uint64(start + (REACH - shift - 1) * lanes)
            below = uint64(start + (REACH + shift + 1) * lanes)
            unsettled = False
            for i in range(count):
                nearer = min(faces[above + width + i], faces[below + i]) + near
                further = min(faces[above + i], faces[below + width + i]) + far
                cheapest = min(abs(best[first + i]), min(nearer, further))
                best[first + i] = math.copysign(cheapest, best[first + i])
                unsettled |= cheapest > upcoming
            shift += 2
    return True


@kernel
def _envelope(
    best: Array, faces: Array, lane: int, lanes: int, length: int, low: int, high: int,
    step: float, ceiling: float32, hull: Array, owners: Array,
) -> None:  # fmt: skip
    """Settle one line in linear time, from the lower envelope of its faces' parabolas.

    In voxels, face `j` offers `h + (t - j)²` at `t`, which is `t² - 2jt + (h + j²)`. So the
    envelope is the lower convex hull of the points `(j, h + j²)` (Felzenszwalb and Huttenlocher).
    """
    area, one, size = step * step, uint64(1), uint64(0)
    per_area = 1 / area
    for face in range(low, high + 1):
        height = faces[uint64((REACH + face) * lanes + lane)]
        if not height < ceiling:
            continue
        u, v = float(face), height * per_area + face * face
        while size > one:
            u1, v1 = hull[0, size - one], hull[1, size - one]
            u0, v0 = hull[0, size - one - one], hull[1, size - one - one]
            if (v1 - v0) * (u - u1) < (v - v1) * (u1 - u0):
                break
            size -= one
        hull[0, size], hull[1, size] = u, v
        size += one
    if size == 0:
        return
    # Mark where each parabola takes over, so that the last loop has no branch to mispredict.
    for i in range(uint64(length)):
        owners[i] = 0
    for k in range(one, size):
        takeover = 0.5 * (hull[1, k] - hull[1, k - one]) / (hull[0, k] - hull[0, k - one]) + 0.5
        owners[uint64(np.int64(min(takeover, length))) if takeover > 0 else uint64(0)] = k
    owner = uint64(0)
    for i in range(length):
        owner = max(owner, uint64(owners[uint64(i)]))
        u, here = hull[0, owner], uint64(i * lanes + lane)
        offer = float32((hull[1, owner] - u * u + (i + 0.5 - u) ** 2) * area)
        best[here] = math.copysign(min(abs(best[here]), offer), best[here])
