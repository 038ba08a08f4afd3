"""The look that all pictures share. No global setting of matplotlib is changed."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from skimage.measure import find_contours

# Pairs that stay apart in the common kinds of colour blindness.
BLUE, ORANGE = "#2a78c2", "#e8702a"
TRUTH, PREDICTION = "#5ff0c8", "#ff7a3d"
INK, GREY, PALE = "#26313d", "#8b96a3", "#e6eaef"
# Bright enough for a dark scan. The first six are Okabe and Ito's, for colour-blind readers.
_CLASSES = (
    *("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#d55e00"),
    *("#9d7bff", "#9be564", "#ff5c8a", "#2fe0d5", "#b08968", "#4a6cf7", "#ffb3a7"),
)


def class_colour(label: int) -> str:
    """A label has the same colour in every picture."""
    return _CLASSES[(label - 1) % len(_CLASSES)]


def one_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """The caller's axes, or those of a new figure."""
    return several_axes(None if ax is None else [ax], 1, size)[0]


def several_axes(
    axes: Iterable[Axes] | None, count: int, size: tuple[float, float], **options: Any
) -> list[Axes]:
    """The caller's axes, or a new figure's row of `count`, each of `size` inches."""
    if axes is None:
        import matplotlib.pyplot as plt  # only now, since it chooses a backend

        figure = plt.figure(figsize=(count * size[0], size[1]), layout="constrained")
        axes = figure.subplots(1, count, squeeze=False, subplot_kw=options)[0]
    axes = list(axes)
    if len(axes) != count:
        raise ValueError(f"This picture needs {count} axes, but got {len(axes)}.")
    return axes


def as_chart(ax: Axes) -> None:
    """Quiet axes, so that the data stands out."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelcolor=INK, labelsize="small")
    ax.grid(axis="y", color=PALE)
    ax.set_axisbelow(True)


def as_picture(ax: Axes, shape: Sequence[int], spacing: Sequence[float]) -> None:
    """Rows down and columns across, in true proportion, without ticks."""
    ax.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5), xticks=[], yticks=[])
    ax.set_aspect(spacing[0] / spacing[1])
    ax.spines[:].set_visible(False)


def outline(ax: Axes, fields: np.ndarray, **line: Any) -> None:
    """Draw where 2D fields cross zero, as one line with gaps, so that it has one label."""
    gap = np.full((1, 2), np.nan)
    each = fields.reshape(-1, *fields.shape[-2:])
    rings = [np.vstack([ring, gap]) for field in each for ring in find_contours(field, 0)]
    points = np.concatenate([gap, *rings])
    ax.plot(points[:, 1], points[:, 0], solid_joinstyle="round", solid_capstyle="round", **line)


def fill(ax: Axes, field: np.ndarray, colour: str, alpha: float = 1.0) -> None:
    """Paint where a 2D field is negative."""
    if field.min() < 0:
        ax.contourf(field, [field.min() - 1, 0], colors=colour, alpha=alpha)
