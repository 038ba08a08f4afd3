"""Boolean masks, from what users hold and from a network's scores."""

import numpy as np

from shapeloss.inputs.labels import Image, as_array, as_labels


def as_mask(image: Image, name: str) -> np.ndarray:
    """The foreground of a mask."""
    values = as_labels(image, name)
    return values if values.dtype == bool else values > 0


def as_label_maps(prediction: Image, target: Image) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays of one shape. Where the target is negative, as -100 is, neither holds a label."""
    predicted, truth = as_labels(prediction, "prediction"), as_labels(target, "target")
    if predicted.shape != truth.shape:
        raise ValueError(
            f"prediction and target must have one shape, but have {predicted.shape} and "
            f"{truth.shape}."
        )
    if truth.dtype.kind == "i" and truth.min(initial=0) < 0:
        predicted = predicted * (truth >= 0)
    return predicted, truth


def as_masks(prediction: Image, target: Image) -> tuple[np.ndarray, np.ndarray]:
    """Two masks of one shape. Two label maps are refused: as masks, swapped labels would agree."""
    predicted, truth = as_label_maps(prediction, target)
    masks = predicted > 0, truth > 0
    if predicted.dtype != bool and truth.dtype != bool:
        ours, theirs = set(np.unique(predicted[masks[0]])), set(np.unique(truth[masks[1]]))
        white_for_one = ours | theirs == {1, 255} and len(ours) == len(theirs) == 1
        if len(ours | theirs) > 1 and not white_for_one:
            raise ValueError(
                f"prediction and target hold several labels, from {min(ours | theirs)} to "
                f"{max(ours | theirs)}. Score each with metrics.by_label, or pass masks such as "
                "`labels == 2` or `labels > 0`."
            )
    return masks


def flat_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axis of a volume that is one slice thick, if there is one. It is no direction."""
    return (shape.index(1),) if len(shape) == 3 and 1 in shape else ()


def require_one_case(mask: np.ndarray) -> None:
    """Refuse batch and channel axes, which would be taken for directions in space."""
    if mask.ndim not in (2, 3):
        raise ValueError(
            f"Expected one 2D or 3D mask, but got the shape {mask.shape}. "
            "Index away the batch and channel axes."
        )


def otsu_mask(scores: Image) -> np.ndarray:
    """Threshold scores where Otsu's method splits them best.

    Otsu's method splits whatever it is given, even the noise of a blank slice. So pass a whole
    volume, which gets one threshold. Constant scores give an empty mask.

    Args:
        scores: Foreground probabilities, of any shape.

    Returns:
        Booleans of that shape.

    Examples:
        >>> otsu_mask(np.array([0.0, 0.05, 0.3, 0.35]))
        array([False, False,  True,  True])
    """
    from skimage.filters import threshold_otsu

    values = as_array(scores).astype(np.float64)
    if not np.isfinite(values).all():
        raise ValueError("scores must be finite, but hold NaN or infinity. Did training diverge?")
    if values.size == 0 or values.min() == values.max():
        return np.zeros(values.shape, bool)
    # Split at a bin's upper edge: its centre would cut through the bin that holds the background.
    counts, edges = np.histogram(values, bins=256)
    return values >= threshold_otsu(hist=(counts, edges[1:]))
