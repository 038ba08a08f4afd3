"""The demo's picture. Needs the extra `[plot]`."""

import io

import numpy as np
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from shapeloss import plot
from shapeloss.demo.experiment import LABELLED, MASKS, SPACING, Demo
from shapeloss.plot.style import BLUE, INK, ORANGE, PREDICTION, TRUTH

# Scans are ranked by their mean Dice over all methods, so that the choice favours none.
_RANKS = {"hardest scan": 0.0, "5th percentile": 0.05, "25th percentile": 0.25, "median": 0.5}
_CELL = 1.75


def render_picture(demo: Demo) -> bytes:
    """A PNG: the shape model's modes, then each method's outlines and scores."""
    rows = len(demo.outcomes)
    figure = Figure((6.9 * _CELL, rows * _CELL + 1), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[1.5, 5.4], wspace=0.03)
    _draw_model(left, demo)
    _draw_scans(right, demo)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()


def _draw_model(panel: SubFigure, demo: Demo) -> None:
    panel.suptitle(f"Learn a shape from {len(MASKS)} masks", color=INK, weight="bold")
    for mode, ax in enumerate(panel.subplots(2, 2).flat):
        plot.mode_contours(demo.model, mode, ax=ax)
        ax.set_title(f"mode {mode}", fontsize="small", color=INK)
    _legend(panel, {"−2σ": BLUE, "+2σ": ORANGE})


def _draw_scans(panel: SubFigure, demo: Demo) -> None:
    images, truths = (part[:, 0] for part in demo.unseen)
    title = f"Train on {len(LABELLED)} simulated ultrasound scans, test on {len(images)} others"
    panel.suptitle(title, color=INK, weight="bold")
    order = np.mean([outcome.dice for outcome in demo.outcomes.values()], 0).argsort()
    grid = panel.subplots(len(demo.outcomes), len(_RANKS) + 1, width_ratios=[1.3, 1, 1, 1, 1])
    for (name, outcome), (summary, *axes) in zip(demo.outcomes.items(), grid, strict=True):
        for ax, rank in zip(axes, _RANKS.values(), strict=True):
            case = order[int(rank * len(order))]
            plot.prediction(images[case], outcome.masks[case], truths[case], spacing=SPACING, ax=ax)
            dice = f"Dice {outcome.dice[case]:.0f}"
            ax.text(0.04, 0.04, dice, color="white", size="small", transform=ax.transAxes)
        scores = f"mean Dice {outcome.dice.mean():.1f}\nmean HD95 {outcome.hd95.mean():.1f} mm"
        summary.text(0.97, 0.56, name, ha="right", size="large", weight="bold", color=INK)
        summary.text(0.97, 0.5, scores, ha="right", va="top", linespacing=1.5, color=INK)
        summary.set_axis_off()
    for ax, rank_name in zip(grid[0, 1:], _RANKS, strict=True):
        ax.set_title(rank_name, fontsize="small", color=INK)
    _legend(panel, {"truth": TRUTH, "prediction": PREDICTION})


def _legend(panel: SubFigure, colours: dict[str, str]) -> None:
    lines = [Line2D([], [], color=c, linewidth=2.5, label=name) for name, c in colours.items()]
    panel.legend(handles=lines, loc="outside lower center", ncols=2, frameon=False, labelcolor=INK)
