"""From stored numbers to labels, refusing what only looks like a mask."""

import numpy as np

WHITES = (255, 65535)

_ROUNDING = 0.05  # what scaling to 8 or 16 bits and back leaves of a whole number
# Pictures span more grey levels than this; label maps seldom do.
_NARROW_RANGE = 64
_FEW_LABELS = 16


def as_labels(values: np.ndarray) -> np.ndarray:
    """A new array of integers, as uint8 if they fit."""
    if values.dtype.kind == "f":
        values = _rounded(values)
    low, high = int(values.min()), int(values.max())
    return np.array(values, dtype=np.uint8 if low >= 0 and high <= 255 else np.int64, order="C")


def labels_in(labels: np.ndarray) -> tuple[int, ...]:
    """The positive labels of a label map, in order."""
    return tuple(np.unique(labels[labels > 0]).tolist())


def white_of(values: np.ndarray) -> int | None:
    """The value of white, if the mask holds nothing but black and white."""
    high = values.max()
    return int(high) if high in WHITES and ((values == 0) | (values == high)).all() else None


def _rounded(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all() or float(np.abs(values).max()) > 2**53:
        raise ValueError("it holds NaN, infinite or enormous values, which are no labels.")
    labels = np.rint(values)
    fractions = values[np.abs(values - labels) > _ROUNDING]
    if fractions.size:
        raise ValueError(
            f"it holds fractions such as {fractions[0]:.3g}, so it is an image, a probability map "
            "or an interpolated mask. Threshold it, or resample it by nearest neighbour."
        )
    return labels


def refuse_grey_levels(labels: np.ndarray) -> None:
    """A label fills a region, or marks one spot. Most grey levels are thin, and recur."""
    from skimage.measure import label as connected_pieces

    if int(labels.max()) - int(labels.min()) <= _NARROW_RANGE:
        return
    if labels.ndim == 3:  # the fullest slice tells, at a small part of the cost
        axis = int(np.argmin(labels.shape))
        others = tuple(other for other in range(3) if other != axis)
        labels = labels.take(np.count_nonzero(labels, axis=others).argmax(), axis)
    levels, ranks, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ringing_of_jpeg = len(levels) > 3 and levels[-1] == 255 and levels[-2] > 240
    if len(levels) <= _FEW_LABELS and not ringing_of_jpeg:
        return
    ranks, borders = ranks.reshape(labels.shape), np.zeros(len(levels))
    for lines in (ranks, ranks.T):
        differs = lines[1:] != lines[:-1]
        for side in (lines[1:], lines[:-1]):
            borders += np.bincount(side[differs], minlength=len(levels))
    thin = borders >= 2 * counts  # half of its pixels' sides meet another level
    pieces = connected_pieces((ranks + 1) * thin[ranks]).max()
    if thin.mean() >= 0.5 and pieces > 1.1 * thin.sum():
        raise ValueError(
            f"it holds {len(levels)} scattered grey levels, so it is an image, or a mask blurred "
            "by JPEG or by resizing. If it is a mask, threshold it and save it without loss."
        )
