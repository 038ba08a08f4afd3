"""A kidney-like shape with a known pose and known modes of variation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shapeloss._utils.spacing import spacing_tuple

KIDNEY_MODES = ("elongation", "bend", "taper", "hilum depth")
"""What each coefficient of `kidney_shape` changes."""

_HALF_AXES_MM = (44.0, 25.0, 18.0)


class KidneyShape(NamedTuple):
    """A mask and what made it. The pose is `x = scale * rotation @ u + translation`.

    Attributes:
        mask: Booleans of the grid's shape.
        rotation: `(D, D)`, orthogonal, in array axis order.
        translation: `(D,)`, in millimetres from the grid's centre.
        scale: The size, relative to a kidney 88 mm long.
        coefficients: One for each of `KIDNEY_MODES`, in standard deviations.
        spacing: The voxel's size in millimetres.
    """

    mask: np.ndarray
    rotation: np.ndarray
    translation: np.ndarray
    scale: float
    coefficients: np.ndarray
    spacing: tuple[float, ...]


def kidney_shape(
    seed: int,
    *,
    shape: Sequence[int] = (40, 32, 32),
    spacing: Sequence[float] | None = None,
    rotation: ArrayLike | None = None,
    translation: ArrayLike | None = None,
    scale: float | None = None,
    coefficients: ArrayLike | None = None,
    max_angle: float = 30.0,
    max_shift: float = 6.0,
) -> KidneyShape:
    """Draw a bent, tapered and notched ellipsoid, in 2D or 3D.

    The shape has no symmetry, and no rotation turns it into its mirror image. Unrotated, its long
    axis is the first. What is not given is drawn from the seed, and giving one part leaves the
    others as they were. A grid that spans 128 mm on every axis holds any default draw whole.

    Args:
        seed: Fixes everything that is drawn.
        shape: The grid, with two or three axes.
        spacing: The voxel's size in millimetres; by default 4 on every axis.
        rotation: An orthogonal `(D, D)` matrix. A determinant of -1 gives the mirror image.
        translation: `(D,)`, in millimetres.
        scale: Drawn between 0.9 and 1.1.
        coefficients: One for each of `KIDNEY_MODES`; drawn from a normal distribution cut at ±2.
        max_angle: The largest drawn rotation, in degrees; 180 reaches every orientation.
        max_shift: The largest drawn translation along each axis, in millimetres.

    Examples:
        >>> kidney = kidney_shape(0, shape=(64, 48), spacing=(2.0, 2.5), scale=1.0)
        >>> kidney.mask.shape, kidney.rotation.shape, kidney.scale
        ((64, 48), (2, 2), 1.0)
    """
    dims = len(shape)
    if dims not in (2, 3):
        raise ValueError(f"shape must have two or three axes, but is {tuple(shape)}.")
    steps = (4.0,) * dims if spacing is None else spacing_tuple(spacing, dims)

    rng = np.random.default_rng(seed)
    rotation = _given_or("rotation", rotation, random_rotation(rng, dims, max_angle))
    translation = _given_or("translation", translation, rng.uniform(-max_shift, max_shift, dims))
    scale = float(_given_or("scale", scale, np.array(rng.uniform(0.9, 1.1))))
    usual = rng.normal(size=len(KIDNEY_MODES)).clip(-2, 2)
    coefficients = _given_or("coefficients", coefficients, usual)
    if not np.allclose(rotation @ rotation.T, np.eye(dims), atol=1e-4):
        raise ValueError("rotation must be orthogonal. Give a change of size as scale.")
    if scale <= 0:
        raise ValueError(f"scale must be positive, but is {scale:g}. To mirror, use rotation.")

    points = (voxel_centres(shape, steps) - translation) @ rotation / scale
    mask = _is_inside(points, coefficients)
    return KidneyShape(mask, rotation, translation, scale, coefficients, steps)


def voxel_centres(shape: Sequence[int], spacing: Sequence[float]) -> np.ndarray:
    """Each voxel's position `(*S, D)`, measured from the grid's centre."""
    indices = np.moveaxis(np.indices(shape), 0, -1)
    return (indices - (np.array(shape) - 1) / 2) * spacing


def random_rotation(rng: np.random.Generator, dims: int, max_angle: float) -> np.ndarray:
    """A rotation by at most `max_angle` degrees, in a uniformly drawn plane."""
    angle = math.radians(rng.uniform(-max_angle, max_angle))
    plane = np.linalg.qr(rng.normal(size=(dims, 2)))[0]
    planar = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return np.eye(dims) + plane @ (planar - np.eye(2)) @ plane.T


def _given_or(name: str, given: ArrayLike | None, drawn: np.ndarray) -> np.ndarray:
    value = drawn if given is None else np.asarray(given, dtype=float)
    if value.shape != drawn.shape or not np.isfinite(value).all():
        raise ValueError(f"{name} must be finite and of shape {drawn.shape}, but is {given!r}.")
    return value


def _is_inside(points: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Undo each deformation in turn, until the kidney is a unit ball less a notch."""
    elongation, bend, taper, hilum = coefficients
    unit = points / _HALF_AXES_MM[: points.shape[-1]]
    stretch = math.exp(0.05 * elongation)
    along = unit[..., 0] / stretch
    girth = np.exp((0.18 + 0.06 * taper) * along) / stretch
    across = (unit[..., 1] - (0.4 + 0.1 * bend) * (along**2 - 0.3)) / girth
    body = along**2 + across**2
    notch = ((along + 0.1) / 0.3) ** 2 + ((across - 1.05 + 0.1 * hilum) / 0.6) ** 2
    if points.shape[-1] == 3:
        # A twist, poles that curve out of the plane and a notch off it make the shape chiral.
        depth = (unit[..., 2] - 0.3 * (along**2 - 0.3)) / girth - 0.6 * along * across
        body += depth**2
        notch += ((depth - 0.3) / 0.7) ** 2
    return (body < 1) & (notch > 1)
