"""From stored numbers to labels, refusing what only looks like a mask."""

import numpy as np

from shapeloss.inputs.labels import as_labels

WHITES = (255, 65535)

# Pictures span more grey levels than this; label maps seldom do.
_NARROW_RANGE = 64
_FEW_LABELS = 16
_RAMP_SHARE = 0.15  # scans have about 0.5, and the parcels of a brain at 2 mm under 0.1


def copy_labels(values: np.ndarray) -> np.ndarray:
    """A new array of integers, as uint8 if they fit."""
    values = as_labels(values, "it")
    low, high = int(values.min()), int(values.max())
    return np.array(values, dtype=np.uint8 if low >= 0 and high <= 255 else np.int64, order="C")


def fitting_type(labels: np.ndarray, wanted: np.dtype) -> np.dtype:
    """The `wanted` number type if it holds the labels, and else one that does."""
    ends = np.array([labels.min(), labels.max()])
    if np.array_equal(ends.astype(wanted), ends):
        return wanted
    return np.dtype(np.uint8 if ends[0] >= 0 and ends[1] < 256 else np.int32)


def white_of(values: np.ndarray) -> int | None:
    """The value of white, if the mask holds nothing but black and white."""
    high = values.max()
    return int(high) if high in WHITES and ((values == 0) | (values == high)).all() else None


def refuse_grey_levels(labels: np.ndarray) -> None:
    """Labels meet in steps, be they regions, clicks or specks. Grey levels meet in ramps."""
    if int(labels.max()) - int(labels.min()) <= _NARROW_RANGE:
        return
    if labels.ndim == 3:  # the fullest slice tells, at a small part of the cost
        axis = int(np.argmin(labels.shape))
        others = tuple(other for other in range(3) if other != axis)
        labels = labels.take(np.count_nonzero(labels, axis=others).argmax(), axis)
    levels = np.unique(labels)
    if _rings_like_jpeg(labels, levels) or (len(levels) > _FEW_LABELS and _has_ramps(labels)):
        raise ValueError(
            f"it holds {len(levels)} scattered grey levels, so it is an image, or a mask blurred "
            "by JPEG or by resizing. If it is a mask, threshold it and save it without loss."
        )


def _has_ramps(labels: np.ndarray) -> bool:
    """Whether, where the value changes, it often rises or falls twice in a row."""
    ramps = changes = 0
    for lines in (labels, labels.T):
        signs = np.sign(np.diff(lines.astype(np.int64)))
        ramps += int(np.count_nonzero(signs[:, 1:] * signs[:, :-1] > 0))
        changes += int(np.count_nonzero(signs))
    return ramps > _RAMP_SHARE * changes


def _rings_like_jpeg(labels: np.ndarray, levels: np.ndarray) -> bool:
    """At its best quality, JPEG blurs nothing, and leaves specks of nearly black and white."""
    if len(levels) <= 3 or levels[-1] != 255 or levels[-2] <= 240:
        return False
    grey = (labels[:, 1:] > 0) & (labels[:, 1:] < 255)
    specks = grey & (labels[:, 1:] != labels[:, :-1])
    return bool(specks.sum() > grey.sum() / 2)
