"""Connected components. Voxels that touch by a face, an edge or a corner are connected."""

import numpy as np

from shapeloss.metrics.masks import Image, as_mask, as_masks, require_one_case


def largest_component(mask: Image) -> np.ndarray:
    """Keep the largest connected part of a 2D or 3D mask. An empty mask stays empty.

    Examples:
        >>> largest_component(np.array([[1, 0, 1, 1]]))
        array([[False, False,  True,  True]])
    """
    parts, count = _label(as_mask(mask, "mask"))
    if count == 0:
        return parts > 0
    return parts == np.bincount(parts.ravel())[1:].argmax() + 1


def stray_components(prediction: Image, target: Image | None = None) -> int:
    """Count the connected parts of a 2D or 3D prediction that should not be there.

    With a target, these are the parts that do not overlap it. Without, all but the largest.
    An empty prediction has none.

    Examples:
        >>> prediction = np.array([[1, 0, 1, 1, 0, 1]])
        >>> target = np.array([[1, 1, 1, 0, 0, 0]])
        >>> stray_components(prediction), stray_components(prediction, target)
        (2, 1)
    """
    if target is None:
        return max(_label(as_mask(prediction, "prediction"))[1] - 1, 0)
    predicted, truth = as_masks(prediction, target)
    parts, count = _label(predicted)
    return count - len(np.unique(parts[predicted & truth]))


def _label(mask: np.ndarray) -> tuple[np.ndarray, int]:
    from scipy import ndimage

    require_one_case(mask)
    return ndimage.label(mask, structure=np.ones((3,) * mask.ndim))
