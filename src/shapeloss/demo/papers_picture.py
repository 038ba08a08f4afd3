"""The demo's picture. Needs the extra `[plot]`."""

from collections.abc import Sequence

from matplotlib.figure import Figure, SubFigure

from shapeloss import plot
from shapeloss.demo.papers import Case, Demo, dice
from shapeloss.plot.style import INK


def draw(demo: Demo) -> Figure:
    """A part for each paper, with predictions on unseen scans."""
    figure = Figure((10.5, 5.6), dpi=150, layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[1, 2.35], wspace=0.07)[0]
    for part, title in ((left, "Amplified-target loss"), (right, "Shape feature loss")):
        part.suptitle(title, color=INK, size=15, weight="bold")
    top, bottom = right.subfigures(2, 1, height_ratios=[1, 1.12], hspace=0.08)
    modes, weights = bottom.subfigures(1, 2, wspace=0.05)
    _draw_eye(left, demo)
    _draw_poses(top, demo)
    _draw_modes(modes, demo)
    weights.suptitle("Learned uncertainty weights", color=INK)
    plot.term_weights(demo.term_weights, ax=weights.subplots())
    return figure


def typical_kidneys(cases: Sequence[Case]) -> list[Case]:
    """Of the middle fifth by Dice, the two that lie most across the scan: their poses show best."""
    start = 2 * len(cases) // 5
    middle = sorted(cases, key=dice)[start : len(cases) - start]
    return sorted(middle, key=lambda case: case.truth.any(1).sum())[:2]


def _draw_eye(part: SubFigure, demo: Demo) -> None:
    top, bottom = part.subplots(2, 1, height_ratios=[4, 3])
    image, predicted, truth = (volume[len(volume) // 2] for volume in demo.eyes[0])
    plot.weight_map(image, demo.weight_map, ax=top).set_title("A weight map", color=INK)
    top.child_axes[0].set(ylabel="", yticks=[1, round(demo.weight_map.max().item())])
    top.child_axes[0].tick_params(bottom=False)
    plot.prediction(image, predicted, truth, ax=bottom)
    bottom.set_title("The layer, in simulated OCT", color=INK)
    bottom.legend(loc="upper center", ncols=2, frameon=False, labelcolor="white")


def _draw_poses(part: SubFigure, demo: Demo) -> None:
    height, width = demo.shape_model.frame.shape
    halves = part.subfigures(1, 2, squeeze=False, wspace=0.05)[0]
    for half, case in zip(halves, typical_kidneys(demo.kidneys), strict=False):
        scan, view = half.subplots(1, 2, width_ratios=[1, width / height])
        plot.prediction(*case, ax=scan).set_title("A simulated scan", color=INK)
        view.set_title("Pose undone", color=INK)
        if case.predicted.any():
            plot.standard_view(demo.shape_model, *case, axes=[view])
        else:
            view.text(0.5, 0.5, "no kidney found", ha="center", color=INK)
            view.set_axis_off()


def _draw_modes(part: SubFigure, demo: Demo) -> None:
    part.suptitle("The shape model's modes", color=INK)
    for mode, ax in enumerate(part.subplots(1, 2)):
        plot.mode_contours(demo.shape_model, mode, deviations=3, ax=ax)
    ax.legend(loc="center left", bbox_to_anchor=(0.95, 0.5), frameon=False, fontsize="small")
