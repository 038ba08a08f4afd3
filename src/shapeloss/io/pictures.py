"""PNG, TIFF and JPEG, through Pillow."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shapeloss.core.extras import needs_extra
from shapeloss.io.limits import check_size

if TYPE_CHECKING:
    from PIL.Image import Image


def read_label_picture(path: Path) -> np.ndarray:
    """The labels that a picture shows, as `(pages, rows, columns)`."""
    return _read_pages(path, _shown_labels)


def read_grey_picture(path: Path) -> np.ndarray:
    """A picture's brightness, as `(pages, rows, columns)`."""
    return _read_pages(path, lambda page: np.asarray(page.convert("F")))


def _read_pages(path: Path, read_page: Callable[["Image"], np.ndarray]) -> np.ndarray:
    with needs_extra("io"):
        from PIL import Image, ImageSequence

    try:
        with Image.open(path, formats=("PNG", "TIFF", "JPEG")) as picture:
            check_size((getattr(picture, "n_frames", 1), picture.height, picture.width))
            return np.stack([read_page(page) for page in ImageSequence.Iterator(picture)])
    except Image.DecompressionBombError as error:
        raise ValueError(f"its header declares a size over the limit. {error}") from error
    except (OSError, SyntaxError, TypeError, EOFError) as error:  # all Pillow's, for a bad file
        raise ValueError(f"it is truncated, damaged or not a picture ({error}).") from error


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
