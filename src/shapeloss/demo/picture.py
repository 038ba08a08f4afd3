"""The demo's picture. Needs the extra `[plot]`."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from shapeloss import plot
from shapeloss.demo.experiment import LABELLED, MASKS, SPACING, Demo, Outcome
from shapeloss.plot.style import BLUE, INK, ORANGE, PREDICTION, TRUTH

_ROWS = ("Dice + CE", "ShapeLoss", "ShapeLoss, refined")
_RANKS = {"hardest scan": 0.0, "5th percentile": 0.05, "25th percentile": 0.25, "median": 0.5}


def render_picture(demo: Demo) -> bytes:
    """A PNG: the shape model's modes, then each method's scores and outlines."""
    figure = Figure((12, 6.3), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[1, 4])
    _draw_model(figure.add_subfigure(grid[0]), demo)
    _draw_scans(figure.add_subfigure(grid[1]), demo)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", pad_inches=0.2)
    return file.getvalue()


def _draw_model(panel: SubFigure, demo: Demo) -> None:
    panel.suptitle(f"1. Fit {len(MASKS)} masks", color=INK, weight="bold")
    for mode, ax in enumerate(panel.subplots(2)):
        plot.mode_contours(demo.model, mode, ax=ax)
        ax.set_title(f"mode {mode}", fontsize="medium", color=INK)
    _legend(panel, {"−2σ": BLUE, "+2σ": ORANGE})


def _draw_scans(panel: SubFigure, demo: Demo) -> None:
    images, truths = (part[:, 0] for part in demo.unseen)
    title = f"2. Train on {len(LABELLED)} simulated ultrasound scans, test on {len(images)} others"
    panel.suptitle(title, color=INK, weight="bold")
    # Scans are ranked by their mean Dice over all methods, so that the choice favours none.
    order = np.mean([outcome.dice for outcome in demo.outcomes.values()], 0).argsort()
    grid = panel.subplots(len(_ROWS), len(_RANKS) + 1, width_ratios=[1.3, 1, 1, 1, 1])
    for name, (margin, *axes) in zip(_ROWS, grid, strict=True):
        outcome = demo.outcomes[name]
        _write_scores(margin, name, outcome)
        for ax, rank in zip(axes, _RANKS.values(), strict=True):
            case = order[int(rank * len(order))]
            plot.prediction(images[case], outcome.masks[case], truths[case], spacing=SPACING, ax=ax)
            backing = {"facecolor": "black", "alpha": 0.55, "linewidth": 0, "pad": 2}
            ax.text(2, 5, f"Dice {outcome.dice[case]:.0f}", color="white", size=8, bbox=backing)
    for ax, rank_name in zip(grid[0, 1:], _RANKS, strict=True):
        ax.set_title(rank_name, fontsize="medium", color=INK)
    _legend(panel, {"truth": TRUTH, "prediction": PREDICTION})


def _write_scores(ax: Axes, name: str, outcome: Outcome) -> None:
    scores = f"mean Dice {outcome.dice.mean():.1f}\nmean HD95 {outcome.hd95.mean():.1f} mm"
    ax.text(0.97, 0.56, name, ha="right", size="large", weight="bold", color=INK)
    ax.text(0.97, 0.5, scores, ha="right", va="top", linespacing=1.5, color=INK)
    ax.set_axis_off()


def _legend(panel: SubFigure, colours: dict[str, str]) -> None:
    lines = [Line2D([], [], color=c, linewidth=2.5, label=name) for name, c in colours.items()]
    panel.legend(handles=lines, loc="outside lower center", ncols=2, frameon=False, labelcolor=INK)
