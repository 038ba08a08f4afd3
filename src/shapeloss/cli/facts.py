"""What a model holds, in words."""

import numpy as np

from shapeloss.shape_model.model import ShapeModel

_ALIGNMENTS = {
    "stn": "by moments, then the spatial transformer",
    "moments": "by moments",
    "none": "none: the images count as aligned",
}


def describe(model: ShapeModel) -> dict[str, str]:
    """A few facts by name, for the terminal and the report."""
    summary, frame = model.summary, model.frame
    spacing = "differs between masks"
    if summary.spacing is not None:
        spacing = " x ".join(f"{step:.4g}" for step in summary.spacing)
    held = summary.variance_ratios[: model.num_modes].sum()
    dice = 100 * summary.held_out_dice
    oddest = int(np.argmax(summary.held_out_scores))
    return {
        "Masks": f"{len(summary.names)}, in {frame.dims}D",
        "Spacing": spacing,
        "Typical size": f"that of a {'disc' if frame.dims == 2 else 'ball'} of radius "
        f"{frame.radius:.3g}",
        "Alignment": _ALIGNMENTS[model.transformer.method],
        "Modes": f"{model.num_modes}, holding {held:.1%} of the variance",
        "Grid": f"{' x '.join(map(str, frame.shape))} cells of side {frame.step:.3g}",
        "Held-out Dice": f"{dice.mean():.1f} on average, {dice.min():.1f} at worst",
        "Most unusual": f"{summary.names[oddest]}, at {summary.held_out_scores[oddest]:.2f}",
    }
