"""An ultrasound-like image of any mask: hard to segment in the ways that a shape model can mend."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.synthetic.kidney import random_rotation, voxel_centres

_ORGAN_ECHO = 0.33
_CAPSULE_ECHO = 0.5
_NOISE_FLOOR = 0.12


def ultrasound_image(
    mask: ArrayLike,
    *,
    spacing: Sequence[float] | None = None,
    seed: int = 0,
    shadows: int = 2,
    look_alikes: int = 3,
) -> np.ndarray:
    """Simulate a scan of an organ that is darker than its surroundings.

    The beam runs along the last axis. This is a caricature, not acoustics: uneven tissue, a capsule
    that shines where it faces the probe, patches as dark as the organ, shadows in which only noise
    is left, and Rayleigh speckle. Shadows and patches are sized relative to the organ.

    Args:
        mask: A 2D or 3D array, not zero inside the organ.
        spacing: The voxel's size along each axis; by default equal on all.
        seed: Fixes the image. Two seeds give two scans of one organ.
        shadows: How many acoustic shadows cross the organ.
        look_alikes: How many patches of similar tissue lie beside it.

    Returns:
        Float32 in [0, 1], shaped like the mask.

    Examples:
        >>> from shapeloss.synthetic import kidney_shape
        >>> kidney = kidney_shape(0)
        >>> ultrasound_image(kidney.mask, spacing=kidney.spacing, seed=1).shape
        (40, 32, 32)
    """
    from scipy.ndimage import gaussian_filter

    organ = np.asarray(mask) != 0
    if organ.ndim not in (2, 3) or min(organ.shape) < 2:
        raise ValueError(f"mask must be a 2D or 3D image, but has the shape {organ.shape}.")
    steps = np.array(spacing_tuple(spacing, organ.ndim))
    rng = np.random.default_rng(seed)
    points = voxel_centres(organ.shape, steps.tolist())
    # With no organ, the artefacts are placed as if it filled the view.
    anchors = points[organ] if organ.any() else points.reshape(-1, organ.ndim)
    radius = max(np.sqrt(anchors.var(axis=0).sum()), steps.max())

    def texture(size: float) -> np.ndarray:
        field = gaussian_filter(rng.normal(size=organ.shape), size * radius / steps, mode="wrap")
        return field / np.sqrt(np.mean(field**2))

    echo = np.exp(0.2 * texture(0.25))
    for _ in range(look_alikes):
        echo[_patch(points, anchors, radius, rng)] = _ORGAN_ECHO * rng.uniform(1.0, 1.6)
    echo[organ] = _ORGAN_ECHO
    echo *= np.exp(0.12 * texture(0.15))
    echo += _CAPSULE_ECHO * np.abs(np.gradient(organ.astype(float), axis=-1))
    echo = gaussian_filter(echo, 0.06 * radius / steps)
    for _ in range(shadows):
        echo *= _transmission(points, anchors, radius, rng)

    # Speckle is the envelope of many scatterers' waves, summed within the beam's width.
    scatter = (texture(0.04) + 1j * texture(0.04)) * np.hypot(echo, _NOISE_FLOOR)
    return (np.log1p(2 * np.abs(scatter)) / 2.5).clip(0, 1).astype(np.float32)


def _patch(
    points: np.ndarray, anchors: np.ndarray, radius: float, rng: np.random.Generator
) -> np.ndarray:
    """An ellipsoid that lies near the organ, and often touches it."""
    dims = points.shape[-1]
    direction = rng.normal(size=dims)
    direction /= np.linalg.norm(direction)
    centre = anchors[np.argmax(anchors @ direction)] + direction * radius * rng.uniform(0.2, 0.9)
    half_axes = radius * rng.uniform(0.35, 0.9, dims)
    local = (points - centre) @ random_rotation(rng, dims, 180) / half_axes
    return (local**2).sum(axis=-1) < 1


def _transmission(
    points: np.ndarray, anchors: np.ndarray, radius: float, rng: np.random.Generator
) -> np.ndarray:
    """The share of the beam that passes a rib lying above a random point of the organ."""
    offset = points - rng.choice(anchors)
    sideways = np.linalg.norm(offset[..., :-1], axis=-1)
    half_width = radius * rng.uniform(0.15, 0.3) * (points.shape[-1] - 1)
    behind = (offset[..., -1] / radius + rng.uniform(0.8, 1.6)).clip(0, 0.3) / 0.3
    return 1 - 0.97 * behind * np.exp(-((sideways / half_width) ** 4))
