"""Distances between the surfaces of two masks."""

import math
from typing import NamedTuple

import numpy as np

from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss.metrics.masks import Image, as_masks, require_one_case


class SurfaceDistances(NamedTuple):
    """Three summaries of the distances between two surfaces.

    Attributes:
        hausdorff: The largest distance, in either direction.
        hd95: The larger of the two directions' 95th percentiles.
        mean: The mean over the voxels of both surfaces.
    """

    hausdorff: float
    hd95: float
    mean: float


def surface_distances(
    prediction: Image, target: Image, *, spacing: Spacing | None = None
) -> SurfaceDistances:
    """The Hausdorff distance, HD95 and mean surface distance, from one computation.

    A surface is the voxels of a mask that share a face with the background or the image's border.
    Each is measured to the nearest voxel of the other surface, centre to centre, as MONAI does.
    All three are 0 if both masks are empty, and infinite if only one is.

    Args:
        prediction: A 2D or 3D mask.
        target: A mask of the same shape.
        spacing: A voxel's size along each axis. By default, distances are in voxels.

    Examples:
        >>> target = np.zeros((8, 8), bool)
        >>> target[2:4, 2:4] = True
        >>> surface_distances(np.roll(target, 1, axis=0), target, spacing=(2.0, 1.0))
        SurfaceDistances(hausdorff=2.0, hd95=2.0, mean=1.0)
    """
    from scipy.spatial import KDTree

    predicted, truth = as_masks(prediction, target)
    require_one_case(truth)
    steps = spacing_tuple(spacing, truth.ndim)
    if not (predicted.any() and truth.any()):
        distance = math.inf if predicted.any() or truth.any() else 0.0
        return SurfaceDistances(distance, distance, distance)
    ours, theirs = _surface(predicted) * steps, _surface(truth) * steps
    there, back = KDTree(theirs).query(ours)[0], KDTree(ours).query(theirs)[0]
    return SurfaceDistances(
        hausdorff=float(max(there.max(), back.max())),
        hd95=float(max(np.percentile(there, 95), np.percentile(back, 95))),
        mean=float(np.concatenate([there, back]).mean()),
    )


def hausdorff(prediction: Image, target: Image, *, spacing: Spacing | None = None) -> float:
    """The largest distance from either surface to the other; see `surface_distances`."""
    return surface_distances(prediction, target, spacing=spacing).hausdorff


def hd95(prediction: Image, target: Image, *, spacing: Spacing | None = None) -> float:
    """The Hausdorff distance without each surface's worst 5%; see `surface_distances`."""
    return surface_distances(prediction, target, spacing=spacing).hd95


def mean_surface_distance(
    prediction: Image, target: Image, *, spacing: Spacing | None = None
) -> float:
    """The mean distance from either surface to the other; see `surface_distances`."""
    return surface_distances(prediction, target, spacing=spacing).mean


def _surface(mask: np.ndarray) -> np.ndarray:
    """The indices `(N, D)` of a mask's outermost voxels."""
    from scipy import ndimage

    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    crop = mask[box]
    return np.argwhere(crop & ~ndimage.binary_erosion(crop)) + np.array([s.start for s in box])
