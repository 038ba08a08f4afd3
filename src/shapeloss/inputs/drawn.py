"""Labels as people draw them, where 0 means both background and "not drawn"."""

from typing import Any, TypeVar

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss.geometry.components import bounding_box, grow_box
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
    every structure that a slice shows, and fill each outline.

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
    marked = values > 0
    if axis is None:
        known = _find_slices(marked)
    elif axis in range(-3, 3):
        known = _slices_through(marked, axis % 3)
    else:
        raise ValueError(f"axis must be 0, 1 or 2, but is {axis}.")
    np.copyto(values, ignore_index, where=~known)
    return _like(values, drawn)


def labels_from_extreme_points(
    drawn: Labels, *, margin: int = 0, ignore_index: int = -100
) -> Labels:
    """Partial labels from dots on an organ's outermost points, two for each axis.

    The dots keep their labels. Outside the box around each label's dots all is background, so give
    each organ a label of its own.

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
        labels[grow_box(box, margin, values.shape)] = ignore_index
    if not values.any():
        labels[:] = ignore_index
    return _like(np.where(values > 0, values, labels), drawn)


def _find_slices(marked: np.ndarray) -> np.ndarray:
    """A drawn slice holds a patch of 3 by 3 voxels with nothing in front of it or behind it."""
    known = np.zeros(marked.shape, bool)
    box = bounding_box(marked)
    if box is None:
        return known
    for axis in range(3):
        crop = np.moveaxis(marked[box], axis, 0)
        padded = np.pad(crop, [(1, 1), (0, 0), (0, 0)])
        sheet = crop & ~padded[2:] & ~padded[:-2]
        patches = scipy.ndimage.binary_erosion(sheet, np.ones((1, 3, 3)))
        np.moveaxis(known, axis, 0)[box[axis]][patches.any((1, 2))] = True
    if (marked[box] & ~known[box]).any():
        raise ValueError(
            "It is unclear which slices were drawn: some labels lie in no single, filled slice. "
            "Give the axis across the slices. For dots and lines, treat the labels as scribbles."
        )
    return known


def _slices_through(marked: np.ndarray, axis: int) -> np.ndarray:
    others = tuple(other for other in range(3) if other != axis)
    return np.asarray(marked.any(others, keepdims=True))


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
