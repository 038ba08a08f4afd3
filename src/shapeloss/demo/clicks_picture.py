"""The picture of the demo on clicks. Needs the extra `[plot]`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import Tensor

from shapeloss.demo.clicks import DENSE, GUIDED, PLAIN, STRUCTURES, Demo, Outcome
from shapeloss.plot.style import GREY, INK, as_picture, fill

_PERCENTILES = (10, 30, 50, 70, 90)
_COLOURS = {0: GREY, 1: "#3f8fd2", 2: "#bfe0f5", 3: "#3cb99a"}  # cool, so that errors stand out
_WRONG = "#f0382b"


def draw(demo: Demo) -> Figure:
    """A row for each network: what it learned from, then what it predicts."""
    figure = Figure((13, 6.1), dpi=110, layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[2.2, len(_PERCENTILES)], wspace=0.02)
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    left.suptitle("One U-Net, trained in three ways", color=INK, weight="bold")
    right.suptitle("Its predictions on unseen, simulated ultrasound", color=INK, weight="bold")
    _draw_training(left.subplots(len(demo.outcomes), 2, width_ratios=[1.2, 1]), demo)
    _draw_predictions(right.subplots(len(demo.outcomes), len(_PERCENTILES)), demo)
    figure.legend(
        handles=_legend(), loc="outside lower center", ncols=5, frameon=False, labelcolor=INK
    )
    return figure


def typical_cases(outcomes: dict[str, Outcome]) -> np.ndarray:
    """The frames at fixed percentiles of the shape model's gain in Dice, lowest first."""
    order = (outcomes[GUIDED].dice - outcomes[PLAIN].dice).argsort()
    return order[np.multiply(_PERCENTILES, len(order)) // 100]


def clear_errors(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The pixels whose predicted class is true neither there nor in a pixel beside them."""
    from scipy.ndimage import binary_dilation

    return ~predicted.choose([binary_dilation(truth == label) for label in _COLOURS])


def _draw_training(grid: np.ndarray, demo: Demo) -> None:
    image, labels, clicks = (part[0, 0] for part in (*demo.training, demo.clicks))
    for (margin, ax), (name, outcome) in zip(grid, demo.outcomes.items(), strict=True):
        _write_scores(margin, name, outcome)
        _draw_image(ax, image)
        if name == DENSE:
            _draw_labels(ax, labels.numpy())
        else:
            _draw_clicks(ax, clicks)
        if name == GUIDED:
            _draw_mean_shape(ax.inset_axes((0.72, 0.54, 0.28, 0.46)), demo)
    grid[0, 1].set_title("a frame for training", size="medium", color=INK)


def _draw_predictions(grid: np.ndarray, demo: Demo) -> None:
    images, truths = (part[:, 0] for part in demo.unseen)
    for axes, outcome in zip(grid, demo.outcomes.values(), strict=True):
        for ax, case in zip(axes, typical_cases(demo.outcomes), strict=True):
            _draw_image(ax, images[case])
            _draw_labels(ax, outcome.labels[case])
            fill(ax, 0.5 - clear_errors(outcome.labels[case], truths[case].numpy()), _WRONG)
            ax.text(1, 5, f"Dice {outcome.dice[case]:.0f}", color="white", size="small")
    for ax, percentile in zip(grid[0], _PERCENTILES, strict=True):
        ax.set_title(f"gain: {percentile}th percentile", size="medium", color=INK)


def _write_scores(ax: Axes, name: str, outcome: Outcome) -> None:
    scores = f"mean Dice {outcome.dice.mean():.1f}\nmean HD95 {outcome.hd95.mean():.1f} px"
    scores += f"\nright topology {outcome.right_topology.mean():.0%}"
    ax.text(0.97, 0.56, name.replace(" + ", " +\n"), ha="right", size=14, weight="bold", color=INK)
    ax.text(0.97, 0.48, scores, ha="right", va="top", size=11, linespacing=1.5, color=INK)
    ax.set_axis_off()


def _draw_image(ax: Axes, image: Tensor) -> None:
    ax.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1.1, interpolation="bilinear")
    as_picture(ax, image.shape, (1, 1))


def _draw_labels(ax: Axes, labels: np.ndarray) -> None:
    for label in STRUCTURES:
        fill(ax, 0.5 - (labels == label), _COLOURS[label], alpha=0.85)


def _draw_clicks(ax: Axes, clicks: Tensor) -> None:
    for label, colour in _COLOURS.items():
        rows, columns = np.nonzero(clicks.numpy() == label)
        ax.scatter(columns, rows, s=44, color=colour, edgecolors="white", linewidths=0.8)


def _draw_mean_shape(ax: Axes, demo: Demo) -> None:
    labels = demo.shape_model.label_map().numpy()
    _draw_labels(ax, labels)
    as_picture(ax, labels.shape, (1, 1))


def _legend() -> list[Patch | Line2D]:
    return [
        *(Patch(color=_COLOURS[label], label=name) for label, name in STRUCTURES.items()),
        Patch(color=_WRONG, label="wrong by more than a pixel"),
        Line2D([], [], color=_COLOURS[0], marker="o", linestyle="", label="background click"),
    ]
