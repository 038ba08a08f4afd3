"""One value for each voxel from a file's colours or channels, and back."""

import numpy as np

from shapeloss.io.labels import fitting_type
from shapeloss.io.stored import Stored

_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


def brightness(stored: Stored) -> np.ndarray:
    """An image's intensities."""
    if stored.palette is not None:
        return (stored.palette @ _LUMA).take(stored.layers[0], mode="clip")
    if not stored.colour:
        return _only_layer(stored.layers)
    colours, _ = _split_alpha(stored.layers)
    return colours[0] if len(colours) == 1 else np.tensordot(_LUMA, colours, 1)


def merge_layers(stored: Stored) -> np.ndarray:
    """A mask's values. Grey stored as RGB counts as grey, and what is transparent as 0."""
    if stored.palette is not None:
        _refuse_reordered_palette(stored.layers[0], stored.palette)
    if not stored.colour:
        return _only_layer(stored.layers)
    colours, alpha = _split_alpha(stored.layers)
    if alpha is not None:
        if len(np.unique(alpha[alpha > 0])) > 1:
            raise ValueError("its edges fade into transparency. Threshold its alpha channel.")
        colours = colours * (alpha > 0)
    if (colours != colours[0]).any():
        raise ValueError(
            "it is in colour, so it is a photograph, or a mask whose colours name no labels. "
            "Save masks in grey, or with a palette."
        )
    drawn_in_black = alpha is not None and not alpha.all() and not colours.any()
    return np.asarray(alpha) > 0 if drawn_in_black else colours[0]


def spread_layers(stored: Stored, values: np.ndarray) -> np.ndarray:
    """The inverse of `merge_layers`, in the file's number type if the values fit it."""
    typed = values.astype(fitting_type(values, stored.layers.dtype))
    layers = np.stack([typed] * len(stored.layers))
    colours, alpha = _split_alpha(stored.layers) if stored.colour else (layers, None)
    if alpha is not None:
        opaque = alpha.max() or 255
        layers[-1] = opaque if alpha.all() else opaque * (values != 0)
        if not alpha.all() and not (colours * (alpha > 0)).any() and values.max() <= 1:
            layers[:-1] = 0  # drawn in black
    return layers


def _refuse_reordered_palette(indices: np.ndarray, palette: np.ndarray) -> None:
    """An optimiser may put white first, which turns a white organ on black inside out."""
    framed = indices[..., [0, -1], :].all() and indices[..., [0, -1]].all()
    if framed and palette.tolist() == [[255] * 3, [0] * 3]:
        raise ValueError(
            "it shows white on black, but its palette stores white as 0 and black as 1, so the "
            "organ is ambiguous. Save it in grey."
        )


def _only_layer(layers: np.ndarray) -> np.ndarray:
    if any(not np.array_equal(layer, layers[0]) for layer in layers[1:]):
        raise ValueError(
            f"it holds {len(layers)} values per voxel, as colours or channels. Save one value per "
            "voxel."
        )
    return layers[0]


def _split_alpha(layers: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return (layers[:-1], layers[-1]) if len(layers) in (2, 4) else (layers, None)
