"""Every score of a label map, label by label."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss.geometry.components import NEGLIGIBLE_SHARE, Box, bounding_box, grow_box
from shapeloss.inputs.labels import Image, labels_in
from shapeloss.metrics.components import Topology, topology
from shapeloss.metrics.masks import as_label_maps, require_one_case
from shapeloss.metrics.overlap import dice
from shapeloss.metrics.surface import (
    IGNORED_MARGIN,
    directed_distances,
    fill_ignored,
    share_within,
    summarize,
)

DEFAULT_TOLERANCE = 2.0
"""In millimetres, two or three voxels of a usual CT scan."""

_LARGEST_INDEXED = 2**16  # SciPy lists one box for every number up to the largest label


class LabelScores(NamedTuple):
    """The scores of one label. If only one of the two maps holds it, the distances are infinite.

    If ignored voxels hide all of a surface, the distances and the surface Dice are NaN.

    Attributes:
        dice: From 0 to 1.
        hd95: As `hd95` gives it.
        mean_distance: As `mean_surface_distance` gives it.
        surface_dice: From 0 to 1.
        predicted: The `topology` of the prediction.
        expected: That of the target.
        wrong_topology: Whether the prediction has more pieces or holes than the target, or fewer
            than it has of 0.5% of its volume or more. Smaller ones are slips of the labeller's
            hand, which a prediction need not repeat.
    """

    dice: float
    hd95: float
    mean_distance: float
    surface_dice: float
    predicted: Topology
    expected: Topology
    wrong_topology: bool


def by_label(
    prediction: Image,
    target: Image,
    *,
    spacing: Spacing | None = None,
    labels: Iterable[int] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> dict[int, LabelScores]:
    """Score a 2D or 3D label map against its target, one label at a time.

    Args:
        prediction: Whole numbers.
        target: Likewise, in the same shape. Where it is negative, the prediction does not count.
        spacing: A voxel's size along each axis. By default, lengths are in voxels.
        labels: Which to score. By default, every positive label that either map holds.
        tolerance: That of the `surface_dice`.

    Examples:
        >>> target = np.array([[1, 1, 0, 2, 2, 0, 3]])
        >>> scores = by_label(np.array([[1, 1, 0, 2, 0, 0, 0]]), target)
        >>> {label: (round(each.dice, 2), each.hd95) for label, each in scores.items()}
        {1: (1.0, 0.0), 2: (0.67, 0.95), 3: (0.0, inf)}
    """
    predicted, truth = as_label_maps(prediction, target)
    require_one_case(truth)
    steps = spacing_tuple(spacing, truth.ndim)
    ours, theirs = label_boxes(predicted), label_boxes(truth)
    chosen = sorted(ours | theirs) if labels is None else list(map(int, labels))
    if min(chosen, default=1) < 1:
        raise ValueError(f"labels must be 1 or more, but are {chosen}.")
    scores, margin = {}, IGNORED_MARGIN if truth.min(initial=0) < 0 else 1
    for label in chosen:
        boxes = [each[label] for each in (ours, theirs) if label in each]
        box = box_around(boxes, margin, truth.shape)  # an organ of one slice stays in a volume
        pair, ignored = (predicted[box] == label, truth[box] == label), truth[box] < 0
        whole = fill_ignored(*pair, ignored, steps)
        distances = directed_distances(*whole, ignored, steps)
        _, hd95, mean = summarize(*distances)
        within = share_within(tolerance, *distances)
        found, expected = map(topology, whole)
        wrong = found != expected and _is_wrong(found, expected, whole[1])
        scores[label] = LabelScores(dice(*pair), hd95, mean, within, found, expected, wrong)
    return scores


def _is_wrong(found: Topology, expected: Topology, truth: np.ndarray) -> bool:
    fewest = topology(truth, least_share=NEGLIGIBLE_SHARE)
    return not all(a <= b <= c for a, b, c in zip(fewest, found, expected, strict=True))


def label_boxes(labels: np.ndarray) -> dict[int, Box]:
    """The bounding box of each positive label, in one pass where that is possible."""
    if labels.max(initial=0) > _LARGEST_INDEXED:
        return {label: box for label in labels_in(labels) if (box := bounding_box(labels == label))}
    boxes = scipy.ndimage.find_objects(labels.view(np.uint8) if labels.dtype == bool else labels)
    return {label: box for label, box in enumerate(boxes, 1) if box}


def box_around(boxes: list[Box], margin: int, shape: tuple[int, ...]) -> Box:
    """All the boxes with a margin. Without any, a corner of the image."""
    sides = zip(*boxes or [(slice(0, 1),) * len(shape)], strict=True)
    joint = tuple(slice(min(s.start for s in side), max(s.stop for s in side)) for side in sides)
    return grow_box(joint, margin, shape)
