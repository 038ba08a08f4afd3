"""Simulated annotators. Each takes a full label map, and leaves some of it unlabelled or none."""

import numpy as np

from benchmarks.augmentation import UNLABELLED
from shapeloss import labels_from_extreme_points


def everything(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return labels


def clicks(
    labels: np.ndarray, rng: np.random.Generator, counts: tuple[int, ...] = (4, 1, 3, 1)
) -> np.ndarray:
    """`counts[k]` single voxels of class `k`, each drawn evenly from all of that class."""
    partial = np.full_like(labels, UNLABELLED)
    for label, count in enumerate(counts):
        partial.flat[rng.permutation(np.flatnonzero(labels == label))[:count]] = label
    return partial


def central_slice(labels: np.ndarray, rng: np.random.Generator, axis: int) -> np.ndarray:
    """The slice through the organ's centroid."""
    return _slices(labels, axis, [round(np.nonzero(labels)[axis].mean())])


def random_slice(labels: np.ndarray, rng: np.random.Generator, axis: int) -> np.ndarray:
    """Any one slice that shows the organ."""
    return _slices(labels, axis, [rng.choice(np.unique(np.nonzero(labels)[axis]))])


def three_slices(labels: np.ndarray, rng: np.random.Generator, axis: int) -> np.ndarray:
    """The slices at a quarter, a half and three quarters of the organ's length."""
    along = np.nonzero(labels)[axis]
    places = along.min() + np.ptp(along) * np.array([0.25, 0.5, 0.75])
    return _slices(labels, axis, places.round().astype(int).tolist())


def extreme_points(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One voxel at each end of the organ, on every axis."""
    inside, drawn = rng.permutation(np.argwhere(labels)), np.zeros_like(labels)
    drawn[tuple(inside[np.concatenate([inside.argmin(0), inside.argmax(0)])].T)] = 1
    return labels_from_extreme_points(drawn).astype(labels.dtype)


def _slices(labels: np.ndarray, axis: int, places: list[int]) -> np.ndarray:
    partial = np.full_like(labels, UNLABELLED)
    np.moveaxis(partial, axis, 0)[places] = np.moveaxis(labels, axis, 0)[places]
    return partial
