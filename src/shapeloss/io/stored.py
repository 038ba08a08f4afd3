"""What the reader of every format returns: a file's content, as it is stored."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shapeloss.io.errors import FileError

MAX_VOXELS = 2**30

_MILLIMETRES = {
    **dict.fromkeys(["m", "meter", "metre"], 1e3),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1.0),
    # The micro sign, the Greek letter, and ImageJ's escape for the first.
    **dict.fromkeys(["um", "µm", "μm", r"\u00b5m", "micron", "micrometer", "micrometre"], 1e-3),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-6),
}


@dataclass(frozen=True)
class Stored:
    """A file's voxels and geometry, in the file's own axis order.

    Attributes:
        layers: `(L, *S)`, with one layer for each value that a voxel holds.
        save: Writes other layers to another path, under this file's header.
        spacing: In millimetres, for each axis of `S`.
        directions: `(3, D)`: where each axis points, in right, anterior and superior.
        origin: The position of the first voxel, in the same terms.
        colour: Whether the layers are grey and alpha, RGB or RGBA.
        palette: `(N, 3)`: the colour that each value stands for.
        fields: The header's named texts.
        pad: Gives this file with some empty voxels more on both ends of each axis, if it can.
        with_fields: Gives this file with some named texts added or changed, if it can.
    """

    layers: np.ndarray
    save: Callable[[Path, np.ndarray], None]
    spacing: Sequence[float] | None = None
    directions: np.ndarray | None = None
    origin: np.ndarray | None = None
    colour: bool = False
    palette: np.ndarray | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    pad: Callable[[Sequence[int]], "Stored"] | None = None
    with_fields: Callable[[Mapping[str, str]], "Stored"] | None = None


def check_size(shape: Sequence[int]) -> None:
    """Refuse a grid that no scan has, before any voxel is allocated."""
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise FileError(
            f"its header declares {' x '.join(map(str, shape))} voxels, over the limit of "
            f"{MAX_VOXELS:,}. If the file is sound, crop or downsample it."
        )


def millimetres(unit: str) -> float | None:
    """The length of a unit, or `None` for a word such as "pixel"."""
    return _MILLIMETRES.get(unit.strip().lower().removesuffix("s"))
