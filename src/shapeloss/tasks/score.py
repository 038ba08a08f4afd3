"""`ShapeModel.score` and `explain`: how unusual a whole label map is, and why."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.errors import read_count
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, require_tensor
from shapeloss._utils.words import plural
from shapeloss.geometry.components import NEGLIGIBLE_SHARE, find_holes, find_pieces
from shapeloss.inputs.classes import resolve_structures
from shapeloss.inputs.kinds import refuse_scores
from shapeloss.inputs.labels import labels_in, read_label_maps
from shapeloss.organs.finder import Scene
from shapeloss.organs.instances import Instance
from shapeloss.organs.measures import Measures, departures, measure_organ, unusualness
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures, name_structure
from shapeloss.shape_model.topology import Count

# A departure is worth a word from here on: twice the typical one.
_NOTABLE = 2.0
# Extra holes count in full from this share of their structure. A kidney's sinus is smaller.
_FULL_HOLE = 0.05
# The surprise of a count that the caller gave: that of one never seen in 45 masks.
_WRONG_COUNT = 3.0
# An image under this many times as wide as its organ is a crop. Crops of kidneys reach 1.6, and
# echo frames start at 2.
_CROP_WIDTH = 1.8
# A position counts from this many standard deviations, which 3% of organs reach in 3D.
_USUAL_SHIFT = 3.0

UNCOUNTED = "a model of crops does not count organs: pass instances"

Reasons = list[tuple[float, str]]


@dataclass(frozen=True)
class ScoreReport:
    """How unusual one label map is, and why. As text, it is one line.

    Attributes:
        score: As `ShapeModel.score`.
        unusual: Whether that is above `ShapeModel.threshold`.
        organs: How many organs it holds.
        dice: How well the model rebuilds the worst structure of any of them.
        reasons: What is unusual, the gravest first.

    Examples:
        >>> print(ScoreReport(4.02, True, 1, 0.94, ("1 organ in place of 2",)))
        4.02, unusual: 1 organ in place of 2
    """

    score: float
    unusual: bool
    organs: int
    dice: float
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        verdict = f"{self.score:.2f}, {'unusual' if self.unusual else 'usual'}"
        return f"{verdict}: {'; '.join(self.reasons)}" if self.reasons else verdict


@torch.no_grad()
def explain_batch(
    model: FittedModel,
    mask: Tensor,
    spacing: Spacing | None,
    labels: Any,
    check_position: bool,
    instances: int | None,
) -> list[ScoreReport]:
    """`ShapeModel.explain`, for a model on the CPU."""
    require_tensor(mask, "mask")
    instances, dims = read_count("instances", instances), model.frame.dims
    soft = labels is None and model.structures is None
    refuse_scores(mask, dims, soft=soft)
    maps, masks = read_label_maps(mask, dims, "mask", soft=soft), mask.dtype == torch.bool
    present = (1,) if masks else labels_in(maps)
    structures = resolve_structures(model.summary, labels, present, masks=masks)
    steps = model.host_spacings(spacing, maps)
    with autocast_off(torch.device("cpu")):
        cases = zip(maps, steps, strict=True)
        return [
            _explain(model, case, structures, own, check_position, instances) for case, own in cases
        ]


def _explain(
    model: FittedModel,
    labels: np.ndarray,
    structures: Structures,
    spacing: tuple[float, ...],
    check_position: bool,
    instances: int | None,
) -> ScoreReport:
    """The root mean square of the organs' scores, plus the surprise of each wrong count."""
    scene = Scene(model, labels, structures, spacing)
    if len(scene.volumes) == 0:
        missing = name_structure(sorted(set().union(*structures)))
        return ScoreReport(math.inf, True, 0, 0.0, (f"no voxel has the {missing}",))
    groups, strays = scene.sort()
    groups = groups or [np.arange(len(scene.volumes))]
    counted = _count_organs(model, groups, instances)
    sizeable = scene.volumes[strays] >= NEGLIGIBLE_SHARE * scene.volumes[groups[0]].sum()
    if sizeable.any():
        pieces = model.topology.pieces[-1]
        surprise = pieces.surprise(pieces.usual + int(sizeable.sum()))
        counted.append((surprise, plural(int(sizeable.sum()), "stray piece")))

    scores, overlaps, surprises, reasons = [], [], [w for w, _ in counted], list(counted)
    for number, group in enumerate(groups, 1):
        organ = scene.instance(group)
        stray = scene.volumes[strays].sum() / scene.volumes[group].sum() if number == 1 else 0
        measures = measure_organ(model, organ, labels.shape, spacing, float(stray))
        score, why = _judge_shape(model, measures, structures)
        faults = _judge_topology(model, organ, structures)
        faults += _judge_position(model, measures.position) if check_position else []
        scores.append(score)
        surprises += [weight for weight, _ in faults]
        overlaps.append(measures.dice.min().item())
        prefix = f"organ {number}: " * (len(groups) > 1)
        reasons += [(weight, prefix + text) for weight, text in faults + why]
    score = math.hypot(*scores) / math.sqrt(len(scores)) + math.hypot(*surprises)
    unusual = score > model.threshold
    texts = [text for weight, text in sorted(reasons, reverse=True) if weight >= _NOTABLE]
    if unusual and not texts:
        texts = [max(reasons)[1]]
    if len(groups) > 1 and instances is None and saw_only_crops(model):
        texts.append(UNCOUNTED)
    return ScoreReport(score, unusual, len(groups), min(overlaps), tuple(texts))


def _count_organs(model: FittedModel, groups: list[np.ndarray], instances: int | None) -> Reasons:
    if instances is not None:
        text = f"{plural(len(groups), 'organ')} in place of {instances}"
        return [(_WRONG_COUNT, text)] * (len(groups) != instances)
    if saw_only_crops(model):  # a piece that is no organ still shows in its shape's score
        return []
    return _miscount(model.topology.organs, len(groups), "organ", "")


def saw_only_crops(model: FittedModel) -> bool:
    """Whether the fit says nothing of how many organs a whole image has."""
    extents, frame = model.summary.extents, model.frame
    room = (np.median(extents.prod(1)) / frame.volume) ** (1 / frame.dims)
    return model.instances == 1 and room < _CROP_WIDTH


def _judge_shape(
    model: FittedModel, measures: Measures, structures: Structures
) -> tuple[float, Reasons]:
    found = departures(*measures[:4], model.limits.scale_spread)
    unexplained, modes, size = found[0][0].tolist(), found[1].item(), found[2].item()
    reasons = [
        (modes, f"its modes lie {modes:.1f} standard deviations from the mean"),
        (abs(size), f"it is {measures.scale.item():.2f} times as wide as usual"),
    ]
    for index, labels in enumerate(structures):
        dice, usual = measures.dice[0, index], measures.typical_dice[index]
        text = f"{name_structure(labels)} is rebuilt at a Dice of {dice:.2f}, not {usual:.2f}"
        reasons.append((unexplained[index], text))
    return unusualness(*found).item(), reasons


def _judge_topology(model: FittedModel, organ: Instance, structures: Structures) -> Reasons:
    masks, names = list(organ.masks), list(map(name_structure, structures))
    if len(masks) > 1:
        masks, names = [*masks, np.asarray(organ.masks.any(0))], [*names, "the whole"]
    reasons = []
    for mask, name, pieces, holes in zip(masks, names, *model.topology[1:], strict=False):
        volume = max(np.count_nonzero(mask), 1)
        shares = [np.sort(find(mask).sizes)[::-1] / volume for find in (find_pieces, find_holes)]
        found, hollow = (part[part >= NEGLIGIBLE_SHARE] for part in shares)
        if not pieces.is_common(len(found)):
            reasons += _miscount(pieces, len(found), "piece", f"{name} has ")
        if len(found) and not holes.is_common(len(hollow)):
            weight = min(hollow[holes.usual :].sum() / _FULL_HOLE, 1) or 1
            miscounted = _miscount(holes, len(hollow), "hole", f"{name} has ")
            reasons += [(weight * surprise, text) for surprise, text in miscounted]
    return reasons


def _judge_position(model: FittedModel, position: np.ndarray) -> Reasons:
    shift = min(
        float(np.linalg.norm((position - usual.translation) / usual.translation_spread))
        for usual in model.usual_poses
    )
    text = f"it lies {shift:.1f} standard deviations from its usual place"
    return [(shift - _USUAL_SHIFT, text)] if shift > _USUAL_SHIFT else []


def _miscount(count: Count, found: int, noun: str, subject: str) -> Reasons:
    text = f"{subject}{plural(found, noun)} in place of {count.usual}"
    return [] if found == count.usual else [(count.surprise(found), text)]
