"""A loss's terms and their weights over training."""

import re
from collections.abc import Mapping, Sequence
from typing import SupportsFloat, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from shapeloss.plot.style import GREY, INK, as_chart, one_axes

History: TypeAlias = Sequence[Mapping[str, SupportsFloat]]

_COLOURS = {"total": INK, "base": GREY}
_POINTS = 50


def terms(history: History, *, ax: Axes | None = None) -> Axes:
    """The plain terms over training, on a logarithmic scale.

    Numbered terms such as `mode_0` and `mode_1` are drawn faintly around their mean, and a long
    history as the means of runs of steps. A term that no sample used leaves a gap.

    Args:
        history: `criterion.terms`, once per step.
        ax: Where to draw.

    Examples:
        >>> history = [{"base": 1 / step, "mode_0": 2, "mode_1": 3} for step in range(1, 9)]
        >>> terms(history).get_legend_handles_labels()[1]
        ['base', 'mode']
    """
    return _draw_history(history, "term", ax)


def term_weights(history: History, *, ax: Axes | None = None) -> Axes:
    """The calibrated weights `1 / σ²` over training, drawn as `terms` draws the terms.

    Args:
        history: `criterion.term_weights`, once per step.
        ax: Where to draw.
    """
    return _draw_history(history, "weight 1 / σ²", ax)


def _draw_history(history: History, quantity: str, ax: Axes | None) -> Axes:
    if not history:
        raise ValueError("history is empty. Append the criterion's values to it after each step.")
    families: dict[str, list[np.ndarray]] = {}
    for name in history[0]:
        values = np.array([float(record[name]) for record in history])
        families.setdefault(re.sub(r"_\d+$", "", name), []).append(_run_means(values))
    steps = _run_means(np.arange(1.0, len(history) + 1))

    ax = one_axes(ax, (6.4, 3.6))
    # Counted apart from "total" and "base", so that a term and its weight share their colour.
    shape_terms = [family for family in families if family not in _COLOURS]
    colours = _COLOURS | {family: f"C{index}" for index, family in enumerate(shape_terms)}
    for family, members in families.items():
        curves = np.stack(members, 1)
        if np.isnan(curves).all():
            continue
        if len(members) > 1:
            ax.plot(steps, curves, color=colours[family], linewidth=0.5, alpha=0.2)
        ax.plot(steps, curves.mean(1), color=colours[family], linewidth=1.8, label=family, zorder=3)
    ax.set(xlabel="step", ylabel=quantity, yscale="log", xmargin=0)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    as_chart(ax)
    return ax


def _run_means(values: np.ndarray) -> np.ndarray:
    """At most `_POINTS` means of the values that are not 0, which stands for unused."""
    runs = np.array_split(values, min(len(values), _POINTS))
    return np.array([run[run != 0].mean() if run.any() else np.nan for run in runs])
