"""Distances between the surfaces of two masks."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss.geometry.components import bounding_box, grow_box
from shapeloss.inputs.labels import Image, as_array
from shapeloss.metrics.masks import as_masks, flat_axes, require_one_case

IGNORED_MARGIN = 16
"""How many voxels beyond the masks their surfaces are followed into what is ignored."""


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

    Where the target is negative, each mask is taken to go on as at the nearest labelled voxel, and
    only the surface that shows between labelled voxels is measured. If a mask shows none, all
    three are NaN.

    Args:
        prediction: A 2D or 3D mask. A volume of one slice counts as 2D.
        target: A mask of the same shape.
        spacing: A voxel's size along each axis. By default, distances are in voxels.

    Examples:
        >>> target = np.zeros((8, 8), bool)
        >>> target[2:4, 2:4] = True
        >>> surface_distances(np.roll(target, 1, axis=0), target, spacing=(2.0, 1.0))
        SurfaceDistances(hausdorff=2.0, hd95=2.0, mean=1.0)
    """
    return summarize(*_measure(prediction, target, spacing))


def surface_dice(
    prediction: Image, target: Image, *, tolerance: float, spacing: Spacing | None = None
) -> float:
    """The share of both surfaces that lies within `tolerance` of the other one, from 0 to 1.

    This is the normalised surface Dice as MONAI computes it, on the surfaces of
    `surface_distances`. It is 1 if both masks are empty, and 0 if only one is.

    Examples:
        >>> target = np.zeros((8, 8), bool)
        >>> target[2:4, 2:4] = True
        >>> surface_dice(np.roll(target, 2, axis=0), target, tolerance=1)
        0.5
    """
    return share_within(tolerance, *_measure(prediction, target, spacing))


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


def _measure(
    prediction: Image, target: Image, spacing: Spacing | None
) -> tuple[np.ndarray, np.ndarray]:
    predicted, truth = as_masks(prediction, target)
    require_one_case(truth)
    steps, ignored = spacing_tuple(spacing, truth.ndim), as_array(target) < 0
    box = bounding_box(predicted | truth) or (slice(0, 1),) * truth.ndim
    box = grow_box(box, IGNORED_MARGIN if ignored.any() else 1, truth.shape)
    masks = fill_ignored(predicted[box], truth[box], ignored[box], steps)
    return directed_distances(*masks, ignored[box], steps)


def fill_ignored(
    predicted: np.ndarray, truth: np.ndarray, ignored: np.ndarray, steps: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Both masks, with each ignored voxel as the nearest labelled one, so that it cuts neither."""
    if ignored.all() or not ignored.any():
        return predicted, truth
    nearest = scipy.ndimage.distance_transform_edt(
        ignored, steps, return_distances=False, return_indices=True
    )
    return predicted[*nearest], truth[*nearest]


def directed_distances(
    predicted: np.ndarray, truth: np.ndarray, ignored: np.ndarray, spacing: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """From each labelled voxel of the predicted surface to the true one, and back."""
    if not (predicted.any() and truth.any()):
        distance = np.array([math.inf if predicted.any() or truth.any() else 0.0])
        return distance, distance
    flat = flat_axes(truth.shape)
    steps, ignored = np.delete(spacing, flat), ignored.squeeze(flat)
    (ours, all_ours), (theirs, all_theirs) = (
        _surfaces(mask.squeeze(flat), ignored) for mask in (predicted, truth)
    )
    if not (ours.any() and theirs.any()):
        return np.array([math.nan]), np.array([math.nan])
    return _distances(ours, all_theirs, steps), _distances(theirs, all_ours, steps)


def summarize(there: np.ndarray, back: np.ndarray) -> SurfaceDistances:
    """Reduce the `directed_distances` to three numbers."""
    farthest = float(max(there.max(), back.max()))
    if farthest == math.inf:
        return SurfaceDistances(farthest, farthest, farthest)
    return SurfaceDistances(
        hausdorff=farthest,
        hd95=float(max(np.percentile(there, 95), np.percentile(back, 95))),
        mean=float(np.concatenate([there, back]).mean()),
    )


def share_within(tolerance: float, there: np.ndarray, back: np.ndarray) -> float:
    """Reduce the `directed_distances` to the surface Dice."""
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a length of 0 or more, but is {tolerance}.")
    if np.isnan(there).any():
        return math.nan
    # Rounding must not decide about a distance that equals the tolerance.
    return float(np.mean(np.concatenate([there, back]) <= tolerance * (1 + 1e-6)))


def _surfaces(mask: np.ndarray, ignored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The surface that shows between labelled voxels, and that with its guessed rest."""
    shown = _surface(mask | ignored) & ~ignored
    return shown, shown | _surface(mask, beyond=True) if ignored.any() else shown


def _surface(mask: np.ndarray, *, beyond: bool = False) -> np.ndarray:
    """A mask's outermost voxels. Slices are several times as fast as SciPy's erosion."""
    padded, interior = np.pad(mask, 1, constant_values=beyond), mask.copy()
    for axis in range(mask.ndim):
        for side in (slice(None, -2), slice(2, None)):
            interior &= padded[tuple(side if a == axis else slice(1, -1) for a in range(mask.ndim))]
    return mask & ~interior


def _distances(start: np.ndarray, goal: np.ndarray, steps: np.ndarray) -> np.ndarray:
    # A tree serves one query here, so it is built the quick way. Shared voxels need no query.
    tree = scipy.spatial.KDTree(np.argwhere(goal) * steps, balanced_tree=False, compact_nodes=False)
    apart, _ = tree.query(np.argwhere(start & ~goal) * steps)
    return np.concatenate([apart, np.zeros(np.count_nonzero(start & goal))])
