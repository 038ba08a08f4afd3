"""A label map of three structures that touch and nest, like a heart's short axis."""

from collections.abc import Sequence

import numpy as np

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.synthetic.kidney import random_rotation, voxel_centres

_HALF_AXES_MM = (26.0, 22.0, 30.0)


def heart_labels(
    seed: int,
    *,
    shape: Sequence[int] = (64, 64),
    spacing: Sequence[float] | None = None,
    max_angle: float = 30.0,
    max_shift: float = 6.0,
) -> np.ndarray:
    """Draw a ventricle (label 1), the closed wall around it (2), and a chamber beside that (3).

    A grid that spans 128 mm on every axis holds any default draw whole.

    Args:
        seed: Fixes the pose, the size, the wall's thickness and the chamber's size and place.
        shape: The grid, with two or three axes.
        spacing: The voxel's size in millimetres; by default 2 on every axis.
        max_angle: The largest rotation, in degrees; 180 reaches every orientation.
        max_shift: The largest translation along each axis, in millimetres.

    Examples:
        >>> np.unique(heart_labels(0)).tolist()
        [0, 1, 2, 3]
    """
    dims = len(shape)
    if dims not in (2, 3):
        raise ValueError(f"shape must have two or three axes, but is {tuple(shape)}.")
    steps = (2.0,) * dims if spacing is None else spacing_tuple(spacing, dims)
    rng = np.random.default_rng(seed)
    points = voxel_centres(shape, steps) - rng.uniform(-max_shift, max_shift, dims)
    points = points @ random_rotation(rng, dims, max_angle) / rng.uniform(0.9, 1.1)
    half_axes = np.array(_HALF_AXES_MM[:dims]) * rng.uniform(0.93, 1.07, dims)
    # The ventricle is off centre, so that the whole is centred.
    unit = points / half_axes + 0.3 * np.eye(dims)[0]
    reach = np.linalg.norm(unit, axis=-1)
    place = np.array([0.9, rng.uniform(0.3, 0.5), 0.25][:dims])
    chamber = np.linalg.norm(unit - place, axis=-1) < rng.uniform(0.7, 0.85)
    return np.select([reach < rng.uniform(0.55, 0.7), reach < 1, chamber], [1, 2, 3]).astype(
        np.uint8
    )
