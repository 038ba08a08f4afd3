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
from shapeloss._utils.words import Remark, plural
from shapeloss.geometry.components import NEGLIGIBLE_SHARE, find_holes, find_pieces
from shapeloss.inputs.classes import resolve_structures
from shapeloss.inputs.kinds import refuse_scores
from shapeloss.inputs.labels import labels_in, read_label_maps
from shapeloss.organs.finder import find_organs
from shapeloss.organs.instance import Instance
from shapeloss.organs.measures import Measures, departures, measure_organ, unusualness
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures, name_structure, unite
from shapeloss.shape_model.topology import Count

# A departure is worth a word from here on: twice the typical one.
_NOTABLE = 2.0
# Extra holes count in full from this share of their structure. A kidney's sinus is smaller.
_FULL_HOLE = 0.05
# The rarity of a count that the caller gave: that of one never seen in 45 masks.
_WRONG_COUNT = 3.0
# An image under this many times as wide as its organ is a crop. Crops of kidneys reach 1.6, and
# echo frames start at 2.
_CROP_WIDTH = 1.8
# A position counts from this many standard deviations, which 3% of organs reach in 3D.
_USUAL_SHIFT = 3.0

Reasons = list[tuple[float, Remark]]


@dataclass(frozen=True)
class ScoreReport:
    """How unusual one label map is, and why. As text, it is one line.

    Attributes:
        score: As `ShapeModel.score`.
        unusual: Whether that is above `ShapeModel.threshold`.
        organs: How many organs it holds.
        dice: How well the model rebuilds the worst structure of any of them.
        reasons: What is unusual, the gravest first. Each is text with a `code`: `empty`, `organs`,
            `strays`, `pieces`, `holes`, `modes`, `size`, `dice`, `position` or `uncounted`.

    Examples:
        >>> print(ScoreReport(4.02, True, 1, 0.94, ("1 organ in place of 2",)))
        4.02, unusual: 1 organ in place of 2
    """

    score: float
    unusual: bool
    organs: int
    dice: float
    reasons: tuple[Remark, ...]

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
    steps = model.host_spacings(spacing, len(maps), maps.shape[1:])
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
    """The root mean square of the organs' scores, plus the rarity of each wrong count."""
    organs, pieces, strays, _ = find_organs(labels, structures, spacing, model=model)
    if not organs:
        missing = Remark(f"no voxel has the {name_structure(unite(structures))}", "empty")
        return ScoreReport(math.inf, True, 0, 0.0, (missing,))
    counted = _count_organs(model, len(organs), instances)
    shares = pieces.sizes[strays] / np.count_nonzero(organs[0].masks.any(0))
    if extra := int((shares >= NEGLIGIBLE_SHARE).sum()):
        usual = model.topology.pieces[-1]
        remark = Remark(plural(extra, "stray piece"), "strays")
        counted.append((usual.rarity(usual.usual + extra), remark))

    scores, overlaps, rarities, reasons = [], [], [w for w, _ in counted], list(counted)
    for number, organ in enumerate(organs, 1):
        stray = float(shares.sum()) * (number == 1)
        measures = measure_organ(model, organ, labels.shape, spacing, stray)
        score, why = _judge_shape(model, measures, structures)
        faults = _judge_topology(model, organ, structures)
        faults += _judge_position(model, measures.position) if check_position else []
        scores.append(score)
        rarities += [weight for weight, _ in faults]
        overlaps.append(measures.dice.min().item())
        prefix = f"organ {number}: " * (len(organs) > 1)
        reasons += [(weight, remark.after(prefix)) for weight, remark in faults + why]
    score = math.hypot(*scores) / math.sqrt(len(scores)) + math.hypot(*rarities)
    unusual = score > model.threshold
    remarks = [remark for weight, remark in sorted(reasons, reverse=True) if weight >= _NOTABLE]
    if unusual and not remarks:
        remarks = [max(reasons)[1]]
    if len(organs) > 1 and instances is None and saw_only_crops(model):
        remarks.append(
            Remark("a model of crops does not count organs: pass instances", "uncounted")
        )
    return ScoreReport(score, unusual, len(organs), min(overlaps), tuple(remarks))


def _count_organs(model: FittedModel, found: int, instances: int | None) -> Reasons:
    if instances is not None:
        text = f"{plural(found, 'organ')} in place of {instances}"
        return [(_WRONG_COUNT, Remark(text, "organs"))] * (found != instances)
    if saw_only_crops(model):  # a piece that is no organ still shows in its shape's score
        return []
    return _miscount(model.topology.organs, found, "organ", "")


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
        (modes, Remark(f"its modes lie {modes:.1f} standard deviations from the mean", "modes")),
        (abs(size), Remark(f"it is {measures.scale.item():.2f} times as wide as usual", "size")),
    ]
    for index, labels in enumerate(structures):
        dice, usual = measures.dice[0, index], measures.typical_dice[index]
        text = f"{name_structure(labels)} is rebuilt at a Dice of {dice:.2f}, not {usual:.2f}"
        reasons.append((unexplained[index], Remark(text, "dice")))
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
            reasons += [(weight * rarity, text) for rarity, text in miscounted]
    return reasons


def _judge_position(model: FittedModel, position: np.ndarray) -> Reasons:
    shift = min(
        float(np.linalg.norm((position - usual.translation) / usual.translation_spread))
        for usual in model.usual_poses
    )
    text = f"it lies {shift:.1f} standard deviations from its usual place"
    return [(shift - _USUAL_SHIFT, Remark(text, "position"))] if shift > _USUAL_SHIFT else []


def _miscount(count: Count, found: int, noun: str, subject: str) -> Reasons:
    text = f"{subject}{plural(found, noun)} in place of {count.usual}"
    return [] if found == count.usual else [(count.rarity(found), Remark(text, f"{noun}s"))]
