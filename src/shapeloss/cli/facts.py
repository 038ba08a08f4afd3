"""What a model holds, in words."""

import numpy as np

from shapeloss.api import ShapeModel
from shapeloss.cli.text import printable
from shapeloss.fit.selection import describe_left_out
from shapeloss.shape_model.structures import name_structure

_POOR_DICE = 0.7  # a shape that is rebuilt no better is hardly recognisable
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
    facts = {
        "Shapes": f"{len(summary.names)}, in {frame.dims}D"
        + ", from slices" * ("slices" in summary.notes),
        "Structures": _structures(model),
        "Per image": f"usually {model.instances} organs" if model.instances > 1 else "",
        "Left out": describe_left_out(summary.left_out) if summary.left_out else "",
        "Spacing": spacing
        + (f", along {summary.axes}" if summary.axes and summary.spacing else ""),
        "Typical size": f"that of a {'disc' if frame.dims == 2 else 'ball'} of radius "
        f"{frame.radius:.3g}",
        "Alignment": _ALIGNMENTS[model.transformer.method],
        "Modes": f"{model.num_modes}, holding {held:.1%} of the variance",
        "Grid": f"{' x '.join(map(str, frame.shape))} cells of side {frame.step:.3g}",
        "Held-out Dice": f"{dice.mean():.1f} on average, {dice.min():.1f} at worst",
        "Poor fit": _poor_structures(model),
        "Most unusual": f"{summary.names[oddest]}, at {summary.held_out_scores[oddest]:.2f}",
    }
    return {name: fact for name, fact in facts.items() if fact}


def print_facts(model: ShapeModel) -> None:
    """As two columns."""
    facts = describe(model)
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {printable(fact)}" for name, fact in facts.items()))


def _poor_structures(model: ShapeModel) -> str:
    dice, structures = model.summary.structure_dice, model.structures or ()
    if len(structures) < 2:
        return ""
    means = zip(structures, dice.mean(0), strict=True)
    poor = [
        f"{name_structure(labels)} ({100 * own:.0f})" for labels, own in means if own < _POOR_DICE
    ]
    advice = "Structures that move against each other need a model each."
    return f"{', '.join(poor)}. {advice}" if poor else ""


def _structures(model: ShapeModel) -> str:
    if segment := model.summary.notes.get("segment"):
        return f"segment {segment!r}"
    if model.structures is None:
        return "all labels as one"
    return ", ".join(map(name_structure, model.structures))
