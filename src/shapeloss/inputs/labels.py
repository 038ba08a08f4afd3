"""From an array or a tensor to integer labels on the host."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from torch import Tensor

from shapeloss._utils.tensors import strip_metadata, to_float32

Image: TypeAlias = np.ndarray | Tensor

LABEL_TOLERANCE = 0.1
"""How far a float may lie from its label. Files that scale their values store 1 as 0.988, say."""


def as_array(image: Image) -> np.ndarray:
    """Bring an image to the host."""
    if not isinstance(image, Tensor):
        return np.asarray(image)
    plain = to_float32(image) if image.is_floating_point() else strip_metadata(image)
    return plain.numpy(force=True)


def as_labels(image: Image, name: str, *, soft: bool = False) -> np.ndarray:
    """Integers or booleans as they are, and floats as the labels that they stand for.

    Args:
        image: Of any shape.
        name: What to call it in an error.
        soft: Whether only the foreground matters, so that any float is rounded.
    """
    values = as_array(image)
    if values.dtype.kind != "f":
        return values
    largest = float(np.abs(values).max(initial=0))
    if not largest < 2**53:
        raise ValueError(
            f"{name} holds NaN, infinite or enormous values, which are no labels. Replace them by "
            "0 if they are background."
        )
    labels = np.rint(values)
    if not soft and (fractions := values[np.abs(values - labels) > LABEL_TOLERANCE]).size:
        raise ValueError(
            f"{name} holds fractions such as {fractions[0]:.3g}, so it is an image, a probability "
            "map or an interpolated mask. Threshold it, or resample it by nearest neighbour."
        )
    return labels.astype(np.int32 if largest < 2**31 else np.int64)


def read_label_maps(labels: Tensor, dims: int, name: str, *, soft: bool = False) -> np.ndarray:
    """`as_labels` of maps `(*S)`, `(B, *S)` or `(B, 1, *S)`, in the shape `(B, *S)`."""
    shape = tuple(labels.shape)
    if not (len(shape) in (dims, dims + 1) or (len(shape) == dims + 2 and shape[1] == 1)):
        raise ValueError(
            f"This is a {dims}D model, so {name} must have the shape (B, 1, *S), (B, *S) or (*S) "
            f"with {dims} spatial axes, but has {shape}. For one-hot masks, take the argmax."
        )
    count = 1 if len(shape) == dims else shape[0]
    return as_labels(labels, name, soft=soft).reshape(count, *shape[-dims:])


def labels_in(labels: np.ndarray) -> tuple[int, ...]:
    """The positive labels of a label map, in order."""
    return tuple(map(int, np.unique(labels[labels > 0])))


def select_labels(labels: np.ndarray, chosen: Iterable[int]) -> np.ndarray:
    """Where a label map holds one of `chosen`. Unlike `np.isin`, it makes no wider copy."""
    mask = np.zeros_like(labels, bool)
    for label in chosen:
        mask |= labels == label
    return mask
