"""Moving one organ's outline towards its match: where the network doubts, and the model objects."""

import math

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.components import find_pieces
from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.structures import name_structure
from shapeloss.tasks.refine.certainty import pool
from shapeloss.tasks.refine.crop import Crop, Move

# The match's say grows with the distance from its surface, up to this many truncations, where it is
# this many times the doubt. So it moves little near its surface, where it is unsure itself.
_RAMP, _GAIN = 0.7, 5.0
# The match is seldom wrong by the first of these, in truncations, and hardly ever by the second.
_FAR, _VERY_FAR = 0.5, 0.9
# A weak patch with more of a label than this is no leak, but the structure itself.
_LARGEST_PATCH = 1 / 3
# A match has failed if it leaves out the first share of the organ's sure voxels, takes in as much
# sure background, or holds less than the second share of a structure.
_MOST_MISSED, _LEAST_FOUND = 0.2, 0.1
# A shape is implausible if the match to the bare labels objects to it this much, as a share of
# what the match to the logits does.
_LEAST_OBJECTION = 0.5


def move_outline(crop: Crop, strength: float) -> Move:
    """The move towards the match, or an empty one."""
    certainty = crop.certainty
    unsure = certainty.doubt.any() or (certainty.weak & certainty.deep).any()
    if (unsure or strength == math.inf) and (match := crop.match) is not None:
        leaks = _find_leaks(crop, match)
        move = _towards(crop, match, leaks, strength)
        if strength == math.inf or _is_warranted(crop, match, leaks, crop.labels_after(move)):
            return move
    return Move(np.zeros_like(crop.own), torch.zeros(len(crop.logits), 0))


def _is_warranted(crop: Crop, match: Tensor, leaks: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the model has grounds to give the organ these labels. Doubt alone is none."""
    moved = (labels != crop.labels) & ~crop.locked
    if not moved.any():
        return False
    if fault := _fault_of(crop, match):
        crop.leave_outline(f"the closest plausible shape {fault}")
        return False
    if leaks[moved].mean() > 0.5 or _restores(crop, labels) or _mends_shape(crop, match, moved):
        return True
    crop.leave_outline("it is plausible as it is")
    return False


def _towards(crop: Crop, match: Tensor, leaks: np.ndarray, strength: float) -> Move:
    """Favour a class more, the deeper the match holds it."""
    support = crop.classes.depths(match).div_(_RAMP).clamp_(-1, 1)
    support[crop.classes.members[:, crop.absent].any(1)] = -1  # none is invented
    idle = crop.locked | ((crop.labels == 0) & (support[0] >= 1).numpy())
    if strength == math.inf:
        offsets = support * crop.certainty.inside - _pooled(crop)
    else:
        doubt = np.where(leaks, crop.certainty.shortfall, crop.certainty.doubt)
        offsets = support.mul_(torch.from_numpy(doubt) * (strength * _GAIN / 2))
    # The winner keeps its logit, so that no class outside the model overtakes it.
    offsets += crop.logits.amax(0) - (crop.logits + offsets).amax(0)
    where = offsets.ne(0).any(0) & ~torch.from_numpy(idle)
    return Move(where.numpy(), offsets[:, where])


def _find_leaks(crop: Crop, match: Tensor) -> np.ndarray:
    """Weak patches of which most lies far from where the match has its label, as a leak does.

    A band along the outline is no such patch, and neither is a weak half of the organ.
    """
    depth = crop.classes.of_labels(crop.classes.depths(match).numpy(), crop.labels) * ~crop.locked
    weak, far = crop.certainty.weak, depth < -_FAR
    core = weak & crop.certainty.deep & (depth < -_VERY_FAR)
    if not core.any():
        return core
    patches = find_pieces(weak)
    # A match that is as far off where the network is sure has no say.
    least = np.maximum(patches.sizes / 2, (far & ~weak).sum())
    refuted = (patches.count(far) > least) & (patches.count(core) > 0)
    for label in crop.classes.labels[1:]:
        mask = crop.own & (crop.labels == label)
        refuted &= patches.count(mask) <= _LARGEST_PATCH * mask.sum()
    return patches.mask(np.flatnonzero(refuted))


def _pooled(crop: Crop) -> Tensor:
    """For each class, the highest logit among those of the same structures."""
    pooled = torch.empty_like(crop.logits)
    for rows in crop.classes.kinds:
        pooled[rows] = pool(crop.logits, rows)
    return pooled


def _fault_of(crop: Crop, match: Tensor) -> str | None:
    """How the match has failed, if it has. That happens to unusual organs that are right."""
    inside, sure = match.numpy() < 0, crop.certainty.sure
    union, sure_organ = inside.any(0), sure & crop.own
    if (sure_organ & ~union).sum() > _MOST_MISSED * sure_organ.sum():
        return "leaves out much that the network is sure of"
    if (sure & (crop.labels == 0) & union).sum() > _MOST_MISSED * crop.own.sum():
        return "takes in much sure background"
    for index, labels in enumerate(crop.classes.structures):
        held = inside[index][crop.own & select_labels(crop.labels, labels)]
        if held.sum() < _LEAST_FOUND * len(held) and index not in crop.absent:
            return f"misses {name_structure(labels)}"
    return None


def _restores(crop: Crop, labels: np.ndarray) -> bool:
    """Whether a structure that the organ lacks would appear."""
    before = crop.labels[crop.own]
    return any(
        select_labels(labels, structure).any() and not select_labels(before, structure).any()
        for structure in crop.classes.structures
    )


def _mends_shape(crop: Crop, match: Tensor, moved: np.ndarray) -> bool:
    """Whether the model objects to what would move, even when it sees none of the doubt.

    The match follows the doubt, so it differs from any outline that is less sure on one side. If
    the model can draw that outline too, it has no ground to prefer its own.
    """

    def objection(sdm: Tensor) -> float:
        depths = crop.classes.depths(sdm[:, torch.from_numpy(moved)]).numpy()
        return -float(crop.classes.of_labels(depths, crop.labels[moved]).sum())

    return objection(crop.match_labels()) > _LEAST_OBJECTION * objection(match)
