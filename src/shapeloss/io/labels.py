"""From stored numbers to labels, refusing what only looks like a mask."""

import numpy as np

_ROUNDING = 0.05
_FEW_LABELS = 16
_WHITE = (255, 65535)


def as_labels(values: np.ndarray) -> np.ndarray:
    """Return a new array of integer labels, with black and white as 0 and 1."""
    if values.dtype.kind == "f":
        values = _rounded(values)
    low, high = int(values.min()), int(values.max())
    if high in _WHITE and ((values == 0) | (values == high)).all():
        return np.array(values != 0, dtype=np.uint8, order="C")
    if high - low > _FEW_LABELS:
        _refuse_grey_levels(values)
    return np.array(values, dtype=np.uint8 if low >= 0 and high <= 255 else np.int64, order="C")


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


def _refuse_grey_levels(values: np.ndarray) -> None:
    """Labels fill regions, however many there are; most grey levels are scattered or in lines."""
    levels, counts = np.unique(values, return_counts=True)
    fringe_of_white = len(levels) > 3 and levels[-1] == 255 and levels[-2] > 240
    if len(levels) <= _FEW_LABELS and not fringe_of_white:
        return
    borders = np.zeros(len(levels))
    for axis in range(values.ndim):
        lines = np.moveaxis(values, axis, 0)
        differs = lines[1:] != lines[:-1]
        for side in (lines[1:], lines[:-1]):
            borders += np.bincount(np.searchsorted(levels, side[differs]), minlength=len(levels))
    # A voxel has two faces per axis: a level is scattered if half of them meet another level.
    if np.mean(borders >= counts * values.ndim) >= 0.5:
        raise ValueError(
            f"it holds {len(levels)} scattered grey levels, so it is an image, or a mask blurred "
            "by JPEG or by resizing. If it is a mask, threshold it and save it without loss."
        )
