"""A simulated frame of cardiac ultrasound, seen from the heart's apex, with its label map."""

import math
from typing import NamedTuple

import numpy as np

from shapeloss.synthetic.kidney import random_rotation

_SIZE = 64
_HALF_FAN = math.radians(38)
_BLOOD = 0.12


class EchoFrame(NamedTuple):
    """A frame of 64×64 pixels. The probe is at the top.

    Attributes:
        image: Float32 in [0, 1], and 0 outside the probe's fan.
        labels: The left ventricle (1), its wall (2) and the left atrium (3).
    """

    image: np.ndarray
    labels: np.ndarray


def echo_frame(seed: int) -> EchoFrame:
    """Draw a heart, and scan it.

    This is a caricature, not acoustics. It has what makes real frames hard: the wall has no outer
    edge and fades in places, half of the frames show the right heart's similar chambers, and haze
    and speckle cover all of it. A random warp keeps the shapes from being a simple family.

    Examples:
        >>> image, labels = echo_frame(0)
        >>> image.shape, np.unique(labels).tolist()
        ((64, 64), [0, 1, 2, 3])
    """
    rng = np.random.default_rng(seed)
    pixels = np.moveaxis(np.indices((_SIZE, _SIZE)), 0, -1) + 0.5
    labels, echo = _anatomy(pixels, rng)
    return EchoFrame(_scan(echo, pixels, rng), labels)


def _anatomy(pixels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The label map, and how strongly each pixel reflects."""
    length = rng.uniform(20, 35)
    width, thickness = length * rng.uniform(0.19, 0.32), rng.uniform(4.3, 6.3)
    valve = np.array([length + thickness + rng.uniform(3, 7), rng.uniform(31, 38)])
    warp = np.stack([_texture(7, rng), _texture(7, rng)], -1)
    # From the centre of the mitral valve: down towards the atrium, and across.
    points = (pixels + 1.1 * warp - valve) @ random_rotation(rng, 2, 16)
    down, across = np.moveaxis(points, -1, 0)

    def chamber(centre: tuple[float, float], half_axes: tuple[float, float]) -> np.ndarray:
        return np.linalg.norm((points - centre) / half_axes, axis=-1) < 1

    above = down < 0
    middle, long = (-0.25 * length, 0.0), 0.75 * length
    ventricle = above & chamber(middle, (long, width))
    muscle = above & chamber(middle, (long + thickness, width + thickness))
    depth, breadth = rng.uniform(7, 11), rng.uniform(6, 10)
    atrium = ~above & chamber((0.7 * depth, 0), (depth, breadth))
    labels = np.select([ventricle, muscle, atrium], [1, 2, 3]).astype(np.uint8)

    echo = 0.5 * np.exp(0.45 * _texture(4, rng))
    if rng.random() < 0.5:  # a view of all four chambers
        side = -(width + thickness + rng.uniform(3, 6))
        echo[chamber((-0.3 * length, side), (0.45 * length, 6))] = _BLOOD
        echo[chamber((depth, -breadth - 8), (depth, 6.5))] = _BLOOD
    echo[muscle] = (0.55 * np.exp(0.4 * _texture(5, rng)))[muscle]
    echo[ventricle | atrium] = _BLOOD
    leaflets = (np.abs(down + rng.uniform(-1, 3)) < 0.8) & (np.abs(across) < width)
    echo[leaflets] += rng.uniform(0, 0.5)
    return labels, echo


def _scan(echo: np.ndarray, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur, a rib's shadow, haze and speckle, inside the probe's fan."""
    from scipy.ndimage import gaussian_filter

    down, across = pixels[..., 0], pixels[..., 1] - _SIZE / 2
    angle, distance = np.arctan2(across, down), np.hypot(down, across)
    shadow = np.exp(-(((angle - rng.uniform(-_HALF_FAN, _HALF_FAN)) / 0.15) ** 2))
    haze = rng.uniform(0.05, 0.2) * np.exp(0.4 * _texture(4, rng)) * (1 + np.exp(1 - distance / 12))
    echo = np.hypot(gaussian_filter(echo, (0.8, 1.2)) * (1 - 0.75 * shadow), haze)
    # Each pixel of so small a frame averages several grains of speckle.
    image = np.tanh(rng.uniform(0.7, 1.3) * echo * np.exp(0.2 * _texture((0.4, 0.8), rng)))
    return (image * ((np.abs(angle) < _HALF_FAN) & (distance < _SIZE))).astype(np.float32)


def _texture(size: float | tuple[float, float], rng: np.random.Generator) -> np.ndarray:
    """Smooth noise with a mean square of 1, whose features are about `size` pixels wide."""
    from scipy.ndimage import gaussian_filter

    field = gaussian_filter(rng.normal(size=(_SIZE, _SIZE)), size, mode="wrap")
    return field / np.sqrt(np.mean(field**2))
