"""PNG, TIFF and JPEG, through Pillow."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from shapeloss._utils.extras import needs_extra
from shapeloss.io.limits import check_size

if TYPE_CHECKING:
    from PIL.Image import Image

Pages: TypeAlias = tuple[np.ndarray, tuple[float, ...] | None]
"""An array `(pages, rows, columns)`, and its spacing if the file has one."""

_DESCRIPTION = 270  # a TIFF tag
_MILLIMETRES = {"cm": 10, "mm": 1, "micron": 1e-3, "um": 1e-3, r"\u00B5m": 1e-3, "nm": 1e-6}


def read_label_picture(path: Path) -> Pages:
    """The labels that a picture shows."""
    return _read_pages(path, _shown_labels)


def read_grey_picture(path: Path) -> Pages:
    """A picture's brightness."""
    return _read_pages(path, lambda page: np.asarray(page.convert("F")))


def _read_pages(path: Path, read_page: Callable[["Image"], np.ndarray]) -> Pages:
    with needs_extra("io"):
        from PIL import Image, ImageSequence

    try:
        with warnings.catch_warnings():
            # Of a truncated stack Pillow only warns, and returns the pages that are left.
            warnings.filterwarnings("error", "(?i).*(corrupt|truncated)", module="PIL.Tiff")
            with Image.open(path, formats=("PNG", "TIFF", "JPEG")) as picture:
                check_size((getattr(picture, "n_frames", 1), picture.height, picture.width))
                description = str(getattr(picture, "tag_v2", {}).get(_DESCRIPTION, ""))
                spacing = _imagej_spacing(description, picture.info.get("resolution"))
                pages = [read_page(page) for page in ImageSequence.Iterator(picture)]
        return np.stack(pages), spacing
    except Image.DecompressionBombError as error:
        raise ValueError(f"its header declares a size over the limit. {error}") from error
    except (OSError, SyntaxError, TypeError, EOFError, UserWarning) as error:  # all Pillow's
        raise ValueError(
            f"it is truncated, damaged or not a picture of at most 32 bits ({error})."
        ) from error


def _imagej_spacing(description: str, resolution: Any) -> tuple[float, ...] | None:
    """ImageJ's calibration. Other pictures' resolution is meant for printing."""
    fields = dict(line.split("=", 1) for line in description.splitlines() if "=" in line)
    unit = _MILLIMETRES.get(fields.get("unit", ""))
    if "ImageJ" not in fields or unit is None or not resolution or not all(resolution):
        return None
    across, down = map(float, resolution)
    steps = float(fields.get("spacing", 1)), 1 / down, 1 / across
    return tuple(float(f"{unit * step:.6g}") for step in steps)


def _shown_labels(page: "Image") -> np.ndarray:
    if page.mode == "P":
        return _palette_labels(page)
    if len(page.getbands()) == 1:
        return np.asarray(page)
    red, green, blue, alpha = np.moveaxis(np.asarray(page.convert("RGBA")), -1, 0)
    visible = alpha > 0
    if (visible & ((red != green) | (red != blue))).any():
        raise ValueError(
            "it is in colour, so it is a photograph, or a mask whose colours name no labels. "
            "Save masks in grey, or with a palette."
        )
    if len(np.unique(alpha[visible])) > 1:
        raise ValueError("its edges fade into transparency. Threshold its alpha channel.")
    drawn_in_black = not visible.all() and not red[visible].any()
    return visible if drawn_in_black else red * visible


def _palette_labels(page: "Image") -> np.ndarray:
    indices, shown = np.asarray(page), np.asarray(page.convert("RGBA").convert("L"))
    # Optimisers reorder the palette of a black and white mask, and may put white first.
    if np.isin(shown, (0, 255)).all() and (shown == 255).any() and indices[shown == 0].any():
        return shown
    return indices
