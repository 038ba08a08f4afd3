"""A shape model's mean, modes and spectrum, as flat pictures."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from shapeloss.plot.style import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PALE,
    as_chart,
    as_picture,
    one_axes,
    outline,
)
from shapeloss.shape_model.model import ShapeModel


def mean_shape(model: ShapeModel, *, axis: int = -1, ax: Axes | None = None) -> Axes:
    """The outline of the mean shape.

    Args:
        model: A 2D or 3D model. Its axes run from the organ's longest to its shortest.
        axis: In 3D, the axis across which the central section is cut.
        ax: Where to draw.
    """
    ax = one_axes(ax, (3, 3.6))
    mean = central_section(shape_along(model, 0, 0), axis)
    outline(ax, mean, fill=PALE, color=INK, linewidth=1.2, label="mean")
    as_picture(ax, mean.shape, (1, 1))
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
    shapes = {amount: shape_along(model, mode, amount) for amount in (-deviations, deviations)}
    ax = mean_shape(model, axis=axis, ax=ax)
    for (amount, sdm), colour in zip(shapes.items(), (BLUE, ORANGE), strict=True):
        outline(ax, central_section(sdm, axis), color=colour, linewidth=2, label=in_sigmas(amount))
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
    """Eq. 1 for one mode: a signed distance map on the model's grid."""
    if not 0 <= mode < model.num_modes:
        raise ValueError(f"mode must be from 0 to {model.num_modes - 1}, but is {mode}.")
    coefficients = torch.zeros_like(model.basis.deviations)
    coefficients[mode] = deviations * model.basis.deviations[mode]
    return model.basis.reconstruct(coefficients[None])[0, 0].numpy(force=True)


def central_section(image: np.ndarray, axis: int) -> np.ndarray:
    """The middle slice of a volume. A 2D image is its own."""
    return image if image.ndim == 2 else image.take(image.shape[axis] // 2, axis)


def in_sigmas(deviations: float) -> str:
    """Such as `+2σ`."""
    return f"{deviations:+g}σ".replace("-", "−") if deviations else "mean"
