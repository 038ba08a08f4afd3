"""Simulated OCT volumes of a diseased macula, with the photoreceptor layer as the target."""

from typing import NamedTuple

import numpy as np

FIELD_MM = 6.0
DEPTH_MM = 0.64


class OCTVolume(NamedTuple):
    """One eye.

    Attributes:
        image: Float32 `(B-scans, H, W)`, from 0 to 1.
        mask: Booleans of that shape, true in the photoreceptor layer.
        spacing: Millimetres between B-scans, rows and A-scans.
    """

    image: np.ndarray
    mask: np.ndarray
    spacing: tuple[float, float, float]


class _Anatomy(NamedTuple):
    """Maps `(B-scans, 1, W)` over the en-face plane. Depths and thicknesses are in millimetres."""

    surface: np.ndarray  # where the retina begins
    layer_top: np.ndarray
    layer_bottom: np.ndarray
    epithelium: np.ndarray  # the top of the bright band that lies under the layer
    oedema: np.ndarray  # from 0, healthy, to 1
    damage: np.ndarray  # likewise
    broken: np.ndarray


def oct_volume(
    seed: int = 0, *, shape: tuple[int, int, int] = (17, 64, 96), severity: float | None = None
) -> OCTVolume:
    """Simulate a scan of 6 × 6 mm around the fovea.

    In the periphery the photoreceptor layer is a bright, even band. Towards the centre it thins,
    fades and breaks, fluid lifts it, cysts and exudates shade it, and debris that is not
    photoreceptors fills its gaps. The image is a caricature for testing losses, not for training
    clinical models.

    Args:
        seed: Picks the patient. The same arguments give the same volume.
        shape: `(B-scans, H, W)`. The field of view stays the same.
        severity: From 0, healthy, to 1. By default it is drawn between 0.3 and 1.

    Examples:
        >>> image, mask, spacing = oct_volume(seed=3)
        >>> image.shape, mask.dtype, spacing[1:]
        ((17, 64, 96), dtype('bool'), (0.01, 0.0625))
    """
    if len(shape) != 3 or shape[0] < 1 or min(shape[1:]) < 32:
        raise ValueError(
            "shape must be (B-scans, H, W), with H and W at least 32 to resolve the layer, "
            f"but is {shape}."
        )
    if severity is not None and not 0 <= severity <= 1:
        raise ValueError(f"severity must be from 0 to 1, but is {severity}.")
    rng = np.random.default_rng(seed)
    drawn = rng.uniform(0.3, 1.0)
    scans, height, width = shape
    spacing = (FIELD_MM / scans, DEPTH_MM / height, FIELD_MM / width)
    y = (np.arange(scans)[:, None, None] - (scans - 1) / 2) * spacing[0]
    x = (np.arange(width)[None, None, :] - (width - 1) / 2) * spacing[2]
    depth = (np.arange(height)[None, :, None] + 0.5) * spacing[1]

    eye = _grow(rng, y, x, spacing, drawn if severity is None else severity)
    mask = (depth >= eye.layer_top) & (depth < eye.layer_bottom) & ~eye.broken
    echo = _reflectivity(rng, eye, depth, spacing)
    speckle = rng.gamma(8.0, 1 / 8.0, shape)
    image = rng.uniform(0.75, 1.0) * echo * speckle + rng.normal(0.04, 0.025, shape)
    return OCTVolume(image.clip(0, 1).astype(np.float32), mask, spacing)


def _grow(
    rng: np.random.Generator,
    y: np.ndarray,
    x: np.ndarray,
    spacing: tuple[float, ...],
    severity: float,
) -> _Anatomy:
    def texture(size: float) -> np.ndarray:
        return _smooth_noise(rng, (y.size, 1, x.size), (size, 0, size), spacing)

    def bump(radius: float, scatter: float) -> np.ndarray:
        off_y, off_x = rng.normal(0, scatter, 2)
        return np.exp(-((y - off_y) ** 2 + (x - off_x) ** 2) / radius**2)

    tilt_y, tilt_x = rng.normal(0, 0.006, 2)
    bowl = rng.uniform(0, 0.004) * (x**2 + y**2)
    epithelium = rng.uniform(0.47, 0.52) + tilt_y * y + tilt_x * x - bowl + 0.003 * texture(0.6)

    lesion = severity * bump(rng.uniform(0.8, 1.3), 0.12)
    damage = (1.3 * lesion * (1 + 0.25 * texture(0.2))).clip(0, 1)
    oedema = severity * bump(rng.uniform(0.9, 1.5), 0.15)
    fluid = severity * rng.uniform(-0.08, 0.14) * (bump(0.8, 0.2) - 0.2).clip(0) / 0.8
    bottom = epithelium - 0.012 - fluid.clip(0)
    top = bottom - (rng.uniform(0.038, 0.046) + 0.002 * texture(0.4)) * (1 - 0.55 * damage)
    retina = rng.uniform(0.19, 0.23) - 0.1 * bump(0.5, 0.0) + 0.14 * oedema
    broken = texture(0.13) > 4.0 - 4.2 * np.sqrt(damage)
    return _Anatomy(top - retina, top, bottom, epithelium, oedema, damage, broken & (damage > 0.1))


def _reflectivity(
    rng: np.random.Generator, eye: _Anatomy, depth: np.ndarray, spacing: tuple[float, ...]
) -> np.ndarray:
    shape = np.broadcast_shapes(eye.surface.shape, depth.shape)

    def texture(across: float, down: float) -> np.ndarray:
        return _smooth_noise(rng, shape, (across, down, across), spacing)

    def band(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
        """The part of each pixel that lies between two depths."""
        half = spacing[1] / 2
        inside = np.minimum(bottom, depth + half) - np.maximum(top, depth - half)
        return inside.clip(0) / spacing[1]

    # The inner retina's bands, from the nerve fibres at 0 to the outer nuclear layer at 1.
    level = (depth - eye.surface) / (eye.layer_top - eye.surface)
    bands = np.interp(
        level, (0, 0.1, 0.2, 0.35, 0.5, 0.62, 0.75, 1), (0.7, 0.6, 0.3, 0.45, 0.2, 0.42, 0.16, 0.18)
    )
    middle = np.exp(-(((level - 0.6) / 0.3) ** 2))
    cysts = texture(0.12, 0.025) > 3.0 - 4.0 * eye.oedema * middle
    exudates = (texture(0.06, 0.008) > 3.6 - 2.2 * eye.oedema) & (level > 0.4) & (level < 1)
    inner = np.where(exudates, 0.8, np.where(cysts & (level > 0.2), 0.04, bands))
    debris = 0.2 + 0.06 * texture(0.08, 0.01)
    layer = np.where(eye.broken, debris, 0.75 - 0.42 * eye.damage)
    under = 0.2 - 0.13 * ((eye.epithelium - eye.layer_bottom - 0.012) / 0.02).clip(0, 1)
    choroid = (0.3 + 0.07 * texture(0.1, 0.012)) * np.exp(-(depth - eye.epithelium).clip(0) / 0.12)
    echo = (
        inner * band(eye.surface, eye.layer_top)
        + layer * band(eye.layer_top, eye.layer_bottom)
        + under * band(eye.layer_bottom, eye.epithelium)
        + 0.85 * band(eye.epithelium, eye.epithelium + 0.03)
        + choroid * band(eye.epithelium + 0.03, depth + 1)
    )
    # Swollen tissue and exudates shade all that lies under them.
    shade = 0.3 * eye.oedema * level.clip(0, 1) + 8 * spacing[1] * exudates.cumsum(1)
    return echo.clip(0) * np.exp(-shade)


def _smooth_noise(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    sizes: tuple[float, ...],
    spacing: tuple[float, ...],
) -> np.ndarray:
    """Noise of unit variance, whose blobs have these sizes in millimetres along the axes."""
    from scipy.ndimage import gaussian_filter

    noise = gaussian_filter(rng.normal(size=shape), np.divide(sizes, spacing), mode="wrap")
    return (noise - noise.mean()) / noise.std()
