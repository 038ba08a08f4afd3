"""A shape model's mean, modes and spectrum, as flat pictures."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.ticker import MaxNLocator, PercentFormatter

from shapeloss.api import ShapeModel
from shapeloss.plot.style import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PALE,
    as_chart,
    as_picture,
    class_colour,
    fill,
    one_axes,
    outline,
)
from shapeloss.shape_model.neighbours import paint_labels, reconcile
from shapeloss.shape_model.structures import name_structure


def mean_shape(model: ShapeModel, *, axis: int = -1, ax: Axes | None = None) -> Axes:
    """The outline of the mean shape. Several structures get a colour each, and a legend entry.

    Args:
        model: A 2D or 3D model. Its axes run from the organ's longest to its shortest.
        axis: In 3D, the axis across which the central section is cut.
        ax: Where to draw.
    """
    ax = one_axes(ax, (3, 3.6))
    _draw_mean(ax, model, axis, strength=0.75)
    return ax


def mode_contours(
    model: ShapeModel,
    mode: int = 0,
    *,
    deviations: float = 2.0,
    axis: int = -1,
    ax: Axes | None = None,
) -> Axes:
    """One mode of variation, as two outlines around the mean shape. `ax.legend()` names them.

    Args:
        model: A 2D or 3D model.
        mode: Counted from 0.
        deviations: How many standard deviations to go each way.
        axis: In 3D, the axis across which the central section is cut.
        ax: Where to draw.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(8)]
        >>> ax = mode_contours(sl.fit_shape_model(masks, pose="moments"), 1)
        >>> [line.get_label() for line in ax.lines]
        ['mean', '−2σ', '+2σ']
    """
    shapes = {n: sections_along(model, mode, n, axis) for n in (-deviations, deviations)}
    ax = one_axes(ax, (3, 3.6))
    _draw_mean(ax, model, axis, strength=0.25)
    for (amount, sections), colour in zip(shapes.items(), (BLUE, ORANGE), strict=True):
        width = 2 if len(sections) == 1 else 1.3
        outline(ax, sections, color=colour, linewidth=width, label=in_sigmas(amount))
    ax.set_title(f"mode {mode}: {model.summary.variance_ratios[mode]:.0%}", fontsize="medium")
    return ax


def variance_curve(model: ShapeModel, *, ax: Axes | None = None) -> Axes:
    """The share of the variance that the first modes hold, with a mark at those that are kept."""
    ax = one_axes(ax, (5, 3.2))
    kept = model.num_modes
    held = np.cumsum([0, *model.summary.variance_ratios[: max(4 * kept, 20)]])
    ax.plot(held, color=GREY, linewidth=1.5)
    ax.plot(held[: kept + 1], color=BLUE, linewidth=2.5, marker="o", markevery=[-1])
    ax.fill_between(range(kept + 1), held[: kept + 1], color=BLUE, alpha=0.1, linewidth=0)
    ax.annotate(
        f"{kept} kept: {held[kept]:.0%}",
        (kept, held[kept]),
        (6, -16),
        textcoords="offset points",
        color=BLUE,
    )
    ax.set(xlabel="modes", ylabel="variance held", xlim=(0, None), ylim=(0, 1.04))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    as_chart(ax)
    return ax


def shape_along(model: ShapeModel, mode: int, deviations: float) -> np.ndarray:
    """The mean plus `deviations` of one mode: signed distances `(C, *G)` on the model's grid."""
    if not 0 <= mode < model.num_modes:
        raise ValueError(f"mode must be from 0 to {model.num_modes - 1}, but is {mode}.")
    coefficients = torch.zeros_like(model.basis.deviations)
    coefficients[mode] = deviations * model.basis.deviations[mode]
    maps = model.basis.reconstruct(coefficients[None])
    return reconcile(maps, model.summary, model.frame.truncation)[0].numpy(force=True)


def sections_along(model: ShapeModel, mode: int, deviations: float, axis: int) -> np.ndarray:
    """The central sections `(C, H, W)` of `shape_along`."""
    return np.stack([central_section(sdm, axis) for sdm in shape_along(model, mode, deviations)])


def structure_colours(model: ShapeModel) -> list[str]:
    """Each structure has the colour of the label that it is painted in."""
    each_alone = 1 - 2 * torch.eye(model.basis.shape[0])
    return list(map(class_colour, paint_labels(each_alone, model.structures).tolist()))


def _draw_mean(ax: Axes, model: ShapeModel, axis: int, strength: float) -> None:
    sections = sections_along(model, 0, 0, axis)
    if model.structures is None or len(model.structures) == 1:
        fill(ax, sections[0], PALE)
    else:
        parts = zip(model.structures, sections, structure_colours(model), strict=True)
        for labels, section, colour in sorted(parts, key=lambda part: -len(part[0])):
            tint = to_hex(1 - strength * (1 - np.array(to_rgb(colour))))
            fill(ax, section, tint)
            ax.fill([], [], color=tint, label=name_structure(labels))
    outline(ax, sections, color=INK, linewidth=1.2 if len(sections) == 1 else 0.6, label="mean")
    as_picture(ax, sections.shape[1:], (1, 1))


def central_section(image: np.ndarray, axis: int) -> np.ndarray:
    """The middle slice of a volume. A 2D image is its own."""
    return image if image.ndim == 2 else image.take(image.shape[axis] // 2, axis)


def section_widths(shape: tuple[int, ...]) -> dict[int, int]:
    """The width of each central section of a grid, by the axis across it."""
    return {0: shape[1]} if len(shape) == 2 else {2: shape[1], 1: shape[2], 0: shape[2]}


def in_sigmas(deviations: float) -> str:
    """Such as `+2σ`."""
    return f"{deviations:+g}σ".replace("-", "−") if deviations else "mean"
