"""A loss's terms and their weights over training."""

import re
from collections.abc import Mapping, Sequence
from typing import SupportsFloat, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from shapeloss.plot.style import GREY, INK, as_chart, one_axes

History: TypeAlias = Sequence[Mapping[str, SupportsFloat]]

_COLOURS = {"total": INK, "base": GREY, "anchor": "rosybrown"}
_POINTS = 50
_MOST_KINDS = 10  # the colours in matplotlib's cycle


def terms(history: History, *, ax: Axes | None = None) -> Axes:
    """The plain terms over training, on a logarithmic scale.

    Terms of one kind, such as `mode_0`, `mode_1` and those of other structures, are drawn as their
    mean, in a band that holds four in five of them. Of more than ten kinds, the smallest are drawn
    together as "other". A long history is drawn as the means of runs of steps. A term that no
    sample used leaves a gap.

    Args:
        history: `criterion.terms`, once per step.
        ax: Where to draw.

    Examples:
        >>> history = [{"base": 1 / step, "1/mode_0": 2, "2/mode_1": 3} for step in range(1, 9)]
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
    steps, kinds = _run_means(np.arange(1.0, len(history) + 1)), _by_kind(history)
    ax = one_axes(ax, (6.4, 3.6))
    # Those have no weight. Counting without them lets a term and its weight share a colour.
    own = [kind for kind in kinds if kind not in _COLOURS]
    colours = _COLOURS | {kind: f"C{index}" for index, kind in enumerate(own)}
    for kind, curves in kinds.items():
        used = ~np.isnan(curves).all(0)
        if not used.any():
            continue
        mean, low, high = np.full((3, len(steps)), np.nan)
        mean[used] = np.nanmean(curves[:, used], 0)
        ax.plot(steps, mean, color=colours[kind], linewidth=1.8, label=kind, zorder=3)
        if len(curves) > 1:
            low[used], high[used] = np.nanpercentile(curves[:, used], [10, 90], axis=0)
            ax.fill_between(steps, low, high, color=colours[kind], alpha=0.14, linewidth=0)
    values = np.concatenate([curves.ravel() for curves in kinds.values()])
    if (values < 0).any():  # as a boundary loss may be
        ax.set_yscale(
            "symlog", linthresh=10 ** np.floor(np.log10(np.nanmedian(np.abs(values))) - 1)
        )
    else:
        ax.set_yscale("log")
    ax.set(xlabel="step", ylabel=quantity, xmargin=0)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    as_chart(ax)
    return ax


def _by_kind(history: History) -> dict[str, np.ndarray]:
    """The curves `(terms, points)` of each kind of term."""
    curves: dict[str, list[np.ndarray]] = {}
    for name in history[0]:
        values = np.array([float(record[name]) for record in history])
        kind = re.sub(r"(?<![^/])[\d+]+/|_\d+$", "", name)  # without its structure and its number
        curves.setdefault(kind, []).append(_run_means(values))
    own = [kind for kind in curves if kind not in _COLOURS]
    if len(own) > _MOST_KINDS:
        own.sort(key=lambda kind: -np.nansum(np.abs(curves[kind])) / len(curves[kind]))
        small = [curve for kind in own[_MOST_KINDS - 1 :] for curve in curves.pop(kind)]
        curves.setdefault("other", []).extend(small)
    return {kind: np.stack(members) for kind, members in curves.items()}


def _run_means(values: np.ndarray) -> np.ndarray:
    """At most `_POINTS` means of the values that are not 0, which stands for unused."""
    runs = np.array_split(values, min(len(values), _POINTS))
    return np.array([run[run != 0].mean() if run.any() else np.nan for run in runs])
