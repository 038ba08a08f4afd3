"""PNG and JPEG, through Pillow."""

from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from shapeloss.io.errors import FileError
from shapeloss.io.stored import Stored

_BIT_DEPTH = 24  # its place in every PNG file


def read(path: Path) -> Stored:
    """The stored numbers, whatever their depth. Those of a palette picture are its indices."""
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as picture:
            picture.load()
        depth = path.read_bytes()[_BIT_DEPTH] if picture.format == "PNG" else 8
        if depth == 16:  # of colours, Pillow keeps only the upper byte
            pixels = imagecodecs.png_decode(path.read_bytes())
        else:
            pixels = np.asarray(picture.convert("RGB") if picture.mode == "CMYK" else picture)
    except Image.DecompressionBombError as error:
        raise FileError(f"its header declares a size over the limit. {error}") from error
    if picture.mode == "L" and depth < 8:  # Pillow stretches these to fill a byte
        pixels = pixels // (255 // (2**depth - 1))
    palette = np.reshape(picture.getpalette() or [], (-1, 3)) if picture.mode == "P" else None
    layers = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    return Stored(layers, partial(_save, picture), colour=len(layers) > 1, palette=palette)


def _save(like: Image.Image, path: Path, layers: np.ndarray) -> None:
    _check_range(layers)
    pixels = np.moveaxis(layers, 0, -1) if len(layers) > 1 else layers[0]
    if pixels.dtype.itemsize > 1:
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels, np.uint16)))
        return
    picture = Image.fromarray(pixels)
    kept = {key: like.info[key] for key in ("dpi", "transparency") if key in like.info}
    if like.mode == "P":
        palette = like.getpalette() or []
        picture.putpalette(palette + [255] * (3 * (int(pixels.max()) + 1) - len(palette)))
    picture.save(path, **kept)


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new grey picture. It has no place for a spacing."""
    if labels.ndim != 2:
        raise FileError("a PNG holds one 2D picture. Choose .nii.gz, .nrrd or .tif for a volume.")
    _check_range(labels)
    Image.fromarray(labels if labels.dtype == np.uint8 else labels.astype(np.uint16)).save(path)


def _check_range(labels: np.ndarray) -> None:
    if labels.min() < 0 or labels.max() >= 2**16:
        raise FileError("a PNG holds labels from 0 to 65,535 only. Choose .tif or .npy.")
