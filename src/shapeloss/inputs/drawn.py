"""Labels as people draw them, where 0 means both background and "not drawn"."""

import math
from typing import Any, TypeVar

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss._utils.errors import OptionError
from shapeloss.geometry.components import bounding_box, find_pieces, grow_box, nest_box
from shapeloss.inputs.labels import as_labels

Labels = TypeVar("Labels", np.ndarray, Tensor)


def labels_from_scribbles(
    drawn: Labels, *, background: int | None = None, ignore_index: int = -100
) -> Labels:
    """Partial labels from clicks or scribbles: whatever is not drawn is unlabelled.

    Args:
        drawn: One 2D or 3D label map.
        background: The label with which the background was drawn. It becomes 0.
        ignore_index: The label for voxels that nobody labelled.

    Examples:
        >>> labels_from_scribbles(np.array([[0, 1, 0, 9]]), background=9).tolist()
        [[-100, 1, -100, 0]]
    """
    values = _read(drawn, ignore_index)
    labels = np.where(values == 0, ignore_index, values)
    if background is not None:
        if background < 1:
            raise ValueError(f"background must be a drawn label, from 1 up, not {background}.")
        labels[values == background] = 0
    return _like(labels, drawn)


def labels_from_slices(
    drawn: Labels, *, axis: int | None = None, ignore_index: int = -100
) -> Labels:
    """Partial labels from a volume in which a few slices are drawn in full.

    In a slice that holds any label, 0 is background. All other slices are unlabelled. So draw
    every structure that a slice shows, and fill each outline. A slice that is tilted against the
    array's axes is refused, since the slices that it crosses are not drawn in full.

    Args:
        drawn: One 3D label map.
        axis: The axis across the slices. By default they are found, on one axis or on several,
            which needs a slice that is not drawn between any two that are.
        ignore_index: The label for voxels that nobody labelled.

    Examples:
        >>> drawn = np.zeros((3, 6, 6), int)
        >>> drawn[1, 1:4, 1:4] = 1
        >>> labels_from_slices(drawn)[:, 2, :].tolist()[:2]
        [[-100, -100, -100, -100, -100, -100], [0, 1, 1, 1, 0, 0]]
    """
    values = _read(drawn, ignore_index)
    if values.ndim != 3:
        raise ValueError(
            f"Slices are drawn in a 3D volume, but drawn has the shape {values.shape}."
        )
    if axis is not None and axis not in range(-3, 3):
        raise ValueError(f"axis must be 0, 1 or 2, but is {axis}.")
    marked = values > 0
    found = _find_slices(marked)
    across = [marked.any(others, keepdims=True) for others in [(1, 2), (0, 2), (0, 1)]]
    if found is None:
        likeliest = int(np.argmin([slices.sum() for slices in across])) if axis is None else axis
        if _is_tilted(marked, likeliest):
            raise ValueError(
                "The labels are a sheet that is tilted against the slices, so they fill none. "
                "Treat them as scribbles, and draw the background around them with another label."
            )
        if axis is None:
            raise OptionError(
                "It is unclear which slices were drawn: some labels lie in no single, filled "
                "slice. Give the axis across the slices, as in ",
                "axis",
                likeliest,
                ". For dots and lines, treat the labels as scribbles.",
            )
        found = np.asarray(across[axis])
    elif axis is not None and (found != across[axis]).any():
        raise OptionError("The labels fill slices across other axes. Leave out ", "axis", axis, ".")
    np.copyto(values, ignore_index, where=~found)
    return _like(values, drawn)


def labels_from_extreme_points(
    drawn: Labels, *, margin: int = 0, ignore_index: int = -100
) -> Labels:
    """Partial labels from dots on an organ's outermost points, two for each axis.

    The dots keep their labels. Outside the box around each organ's dots all is background. Organs
    may share a label, as both kidneys do, if their boxes lie apart.

    Args:
        drawn: One 2D or 3D label map.
        margin: Voxels by which to widen each box, for dots that were placed roughly.
        ignore_index: The label for voxels that nobody labelled.

    Examples:
        >>> drawn = np.array([[0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 0]])
        >>> labels_from_extreme_points(drawn, ignore_index=9).tolist()
        [[9, 1, 9, 0], [1, 9, 1, 0], [9, 1, 9, 0]]
    """
    values = _read(drawn, ignore_index)
    if margin < 0:
        raise ValueError(f"margin must be 0 or more, but is {margin}.")
    labels = np.zeros_like(values)
    for label in np.unique(values[values > 0]):
        box = bounding_box(values == label)
        assert box is not None
        if flat := [axis for axis, part in enumerate(box) if part.stop - part.start < 2]:
            raise ValueError(
                f"The dots of label {label} have no extent along axis {flat[0]}, so they bound no "
                "organ. Mark both ends on every axis, or use labels_from_scribbles."
            )
        dots = find_pieces(values[box] == label)
        everything = np.arange(len(dots.sizes))
        for organ in _split_dots(dots.corners, everything) or [everything]:
            labels[grow_box(nest_box(dots.box(organ), box), margin, values.shape)] = ignore_index
    if not values.any():
        labels[:] = ignore_index
    return _like(np.where(values > 0, values, labels), drawn)


def _split_dots(corners: np.ndarray, dots: np.ndarray) -> list[np.ndarray]:
    """Some `dots`, with the boxes `corners` `(P, 2, D)`, as the extreme points of several organs.

    An organ has two dots for each axis, of which one pair may touch, and each lies on a face of
    its box. The list is empty if no planes part the dots so.
    """
    start, stop = corners[dots].swapaxes(0, 1)
    full = 2 * start.shape[1]
    if len(dots) <= full:
        on_face = ((start == start.min(0)) | (stop == stop.max(0))).any(1)
        solid = (start.max(0) >= stop.min(0)).all()
        return [dots] if len(dots) >= full - 1 and on_face.all() and solid else []
    cuts = []
    for axis, order in enumerate(start.argsort(0).T):
        for first, rest in (np.split(order, [count]) for count in (full, full - 1)):
            gap = start[rest, axis].min() - stop[first, axis].max()
            enough = len(rest) >= math.ceil(len(rest) / full) * (full - 1)
            if gap > 0 and enough and _split_dots(corners, dots[first]):
                cuts.append((gap, dots[first], dots[rest]))
    if not cuts:
        return []
    _, first, rest = max(cuts, key=lambda cut: cut[0])
    others = _split_dots(corners, rest)
    return [first, *others] if others else []


def _find_slices(marked: np.ndarray) -> np.ndarray | None:
    """The voxels of single slices that hold all the marks, or `None` if there are no such slices.

    A drawn slice holds a patch of 3 by 3 voxels with nothing in front of it or behind it.
    """
    known, box = np.zeros(marked.shape, bool), bounding_box(marked)
    if box is None:
        return known
    for axis in range(3):
        crop = np.moveaxis(marked[box], axis, 0)
        padded = np.pad(crop, [(1, 1), (0, 0), (0, 0)])
        sheet = crop & ~padded[2:] & ~padded[:-2]
        found = scipy.ndimage.binary_erosion(sheet, np.ones((1, 3, 3))).any((1, 2))
        if (found[1:] & found[:-1]).any():  # the steps of a tilted slice
            return None
        np.moveaxis(known, axis, 0)[box[axis]][found] = True
    return None if (marked[box] & ~known[box]).any() else known


def _is_tilted(marked: np.ndarray, axis: int) -> bool:
    """Whether the largest piece is a flat sheet that passes through the slices across `axis`."""
    pieces = find_pieces(marked[bounding_box(marked) or ()])
    largest = [int(pieces.sizes.argmax())]
    stack = np.moveaxis(pieces.mask(largest, pieces.box(largest)), axis, 0)
    if len(stack) == 1:
        return False
    variances, directions = np.linalg.eigh(np.cov(np.nonzero(stack), bias=True))
    if variances[0] > 1 / 6:  # that of a sheet as thick as a pixel's diagonal
        return False
    # A large slice with a small one next to it is flat too, but the small one mostly lies on it.
    areas = stack.sum((1, 2))
    stacked = 2 * (stack[1:] & stack[:-1]).sum() > np.minimum(areas[1:], areas[:-1]).sum()
    return not (stacked and np.abs(directions[:, 0]).argmax() == 0)


def _read(drawn: Any, ignore_index: int) -> np.ndarray:
    """A copy, as integers that are wide enough for `ignore_index`."""
    values = as_labels(drawn, "drawn")
    if values.ndim not in (2, 3):
        raise ValueError(f"drawn must be one 2D or 3D label map, but has the shape {values.shape}.")
    marks = values[values != 0]
    wrong = marks[(marks < 0) | (marks == ignore_index)]
    if wrong.size or ignore_index == 0:
        raise ValueError(
            f"drawn must hold whole numbers from 0 up, other than ignore_index={ignore_index}, but "
            f"one is {wrong[0] if wrong.size else 0}."
        )
    widest = max(int(marks.max(initial=0)), abs(ignore_index))
    return values.astype(np.int16 if widest < 2**15 else np.int64)


def _like(labels: np.ndarray, drawn: Labels) -> Labels:
    """Tensors come back as int64, which torch's own losses need, and keep MONAI's metadata."""
    if isinstance(drawn, Tensor):
        return torch.empty_like(drawn, dtype=torch.long).copy_(torch.as_tensor(labels))
    return labels
