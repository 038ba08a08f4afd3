"""The report of `shapeloss inspect`: one HTML file that needs nothing else."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shapeloss import plot
from shapeloss.api import ShapeModel
from shapeloss.cli.facts import describe
from shapeloss.cli.poses import PoseReadout
from shapeloss.cli.text import printable
from shapeloss.plot.modes import section_widths, sections_along, structure_colours
from shapeloss.plot.style import BLUE, INK, as_chart, as_picture, class_colour, fill, outline
from shapeloss.shape_model.structures import name_structure

_LEADING_MODES = 6
_UNUSUAL_MASKS = 10


def render_report(model: ShapeModel, title: str) -> str:
    """The page. File names reach it only through the template, which escapes them."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shapeloss.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"printable": printable, "data_url": _data_url}
    summary, readout = model.summary, PoseReadout(model.summary)
    modes = range(min(model.num_modes, _LEADING_MODES))
    return environment.get_template("report.html").render(
        title=title,
        facts=describe(model),
        summary=summary,
        dims=model.frame.dims,
        mean=_mean_figure(model),
        modes=[_mode_figure(model, mode) for mode in modes],
        variance=_variance_figure(model),
        dice=_dice_figure(model),
        poses={
            name: np.percentile(values.numpy(), [0, 5, 50, 95, 100])
            for name, values in readout.numbers(readout.fitted).items()
        },
        mirrored=int(readout.mirrored(readout.fitted).sum()),
        unusual=np.argsort(-summary.held_out_scores)[:_UNUSUAL_MASKS],
        structures=_structure_rows(model),
        unusual_pictures=_unusual_figures(model),
    )


def _section_axes(figure: Figure, model: ShapeModel) -> dict[int, Axes]:
    """A panel for each central section, by the axis across it. All have one scale."""
    widths = section_widths(model.frame.shape)
    panels = figure.subplots(1, len(widths), squeeze=False, width_ratios=list(widths.values()))
    return dict(zip(widths, panels[0], strict=True))


def _mean_figure(model: ShapeModel) -> Figure:
    figure = Figure((5, 3), layout="constrained")
    for axis, ax in _section_axes(figure, model).items():
        plot.mean_shape(model, axis=axis, ax=ax)
    return figure


def _structure_rows(model: ShapeModel) -> list[dict[str, Any]]:
    summary = model.summary
    if model.structures is None or len(model.structures) == 1:
        return []
    return [
        {
            "name": name_structure(labels),
            "colour": colour,
            "volume": np.median(volumes),
            "dice": dice.mean(),
        }
        for labels, colour, volumes, dice in zip(
            model.structures,
            structure_colours(model),
            summary.volumes.T,
            summary.structure_dice.T,
            strict=True,
        )
    ]


def _unusual_figures(model: ShapeModel) -> dict[int, Figure]:
    """The sections that the fit kept, under the outline of the mean, by row of the summary."""
    summary, figures = model.summary, {}
    for row, sections in zip(summary.unusual_rows.tolist(), summary.unusual_sections, strict=True):
        figure = figures[row] = Figure((3.4, 2.4), layout="constrained")
        for axis, ax in _section_axes(figure, model).items():
            maps = sections_along(model, 0, 0, axis)
            margins = (len(sections[axis]) - np.array(maps.shape[1:])) // 2
            labels = sections[axis][tuple(map(slice, margins, margins + maps.shape[1:]))]
            for label in np.unique(labels[labels > 0]).tolist():
                fill(ax, 0.5 - (labels == label), class_colour(label), alpha=0.8)
            outline(ax, maps, color=INK, linewidth=0.7)
            as_picture(ax, labels.shape, (1, 1))
    return figures


def _mode_figure(model: ShapeModel, mode: int) -> Figure:
    if model.frame.dims == 2:
        figure = Figure((3.6, 2.8), layout="constrained")
        plot.mode_contours(model, mode, ax=figure.subplots()).set_title("")
        return figure
    figure = Figure((10, 2.3))
    grid = figure.add_gridspec(1, 5, left=0, right=1, bottom=0.03, top=0.88, wspace=0.05)
    plot.mode_surfaces(
        model, mode, axes=[figure.add_subplot(grid[i], projection="3d") for i in range(3)]
    )
    for cell, axis, view in ((3, 2, "front section"), (4, 1, "side section")):
        ax = plot.mode_contours(model, mode, axis=axis, ax=figure.add_subplot(grid[cell]))
        ax.set_title(view, fontsize="medium")
    return figure


def _variance_figure(model: ShapeModel) -> Figure:
    figure = Figure((5, 3), layout="constrained")
    plot.variance_curve(model, ax=figure.subplots())
    return figure


def _dice_figure(model: ShapeModel) -> Figure:
    figure = Figure((5, 3), layout="constrained")
    ax = figure.subplots()
    ax.hist(100 * model.summary.held_out_dice, bins=24, color=BLUE, edgecolor="white")
    ax.set(xlabel="Dice", ylabel="masks")
    ax.locator_params(axis="y", integer=True)
    as_chart(ax)
    return figure


def _data_url(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
