"""Refining one case: drop its stray pieces, then correct each organ in a crop."""

import numpy as np
import torch

from shapeloss._utils.words import plural
from shapeloss.organs.finder import Scene
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures
from shapeloss.tasks.refine.certainty import WEAK, Classes
from shapeloss.tasks.refine.crop import SMALL, Crop
from shapeloss.tasks.refine.outline import move_outline
from shapeloss.tasks.refine.prediction import Prediction, Voxels
from shapeloss.tasks.refine.repair import Repair
from shapeloss.tasks.refine.report import RefineReport

# Room around an organ for the parts that the network missed, in radii.
_MARGIN = 0.5


def refine_case(
    model: FittedModel,
    prediction: Prediction,
    structures: Structures,
    spacing: tuple[float, ...],
    strength: float,
) -> RefineReport:
    """Correct `prediction` in place. `model` is on the CPU."""
    if not prediction.finite or strength == 0:
        return RefineReport(0, {}, {}, ("strength is 0" if strength == 0 else "it holds NaN",))
    before, classes = prediction.labels.copy(order="K"), Classes(structures)
    scene = Scene(model, before, structures, spacing)

    def certainty(group: np.ndarray) -> float:
        logits = prediction.logits(scene.voxels(group), classes.labels)
        return float(np.median(classes.margins(logits)))

    if len(scene.volumes) == 0:
        return RefineReport(0, {}, {}, ("it holds none of the model's labels",))
    usual = certainty(scene.volumes.argmax(keepdims=True))

    def is_sure(group: np.ndarray) -> bool:
        return certainty(group) >= WEAK * usual

    organs, strays = scene.sort(is_sure)
    if not organs:
        return RefineReport(0, {}, {}, ("it holds only specks",))

    notes = []
    sizeable = strays[scene.volumes[strays] > SMALL * scene.volumes[np.concatenate(organs)].sum()]
    if tips := [piece for piece in sizeable if scene.is_tip(piece) and is_sure(piece[None])]:
        strays = np.setdiff1d(strays, tips)
        notes.append(f"kept {plural(len(tips), 'piece')} at the border, which may be real")
    if len(strays):
        voxels = scene.voxels(strays)
        _assign(prediction, voxels, np.zeros(len(voxels[0]), int), classes, usual)
        notes.append(f"removed {plural(len(strays), 'stray piece')}")
    for number, group in enumerate(organs, 1):
        box = scene.box(group, _MARGIN * model.frame.radius)
        crop = Crop(model, prediction, classes, box, scene.mask(group, box), spacing)
        prefix = f"organ {number}: " * (len(organs) > 1)
        notes += [prefix + note for note in _correct(crop, prediction, strength, usual)]
    if len(organs) != model.instances:
        notes.append(f"the model's masks usually had {plural(model.instances, 'organ')}")
    changed = before != prediction.labels
    added, removed = (_tally(labels[changed]) for labels in (prediction.labels, before))
    return RefineReport(len(organs), added, removed, tuple(notes))


def _correct(crop: Crop, prediction: Prediction, strength: float, usual: float) -> list[str]:
    move = move_outline(crop, strength)
    repair = Repair(crop, crop.labels_after(move))
    repair.run()
    offsets = move.offsets * torch.from_numpy(crop.scale[move.where])
    prediction.write(crop.voxels(move.where), crop.classes.labels, offsets)
    mended = repair.labels != prediction.labels[crop.box]
    mended &= ~crop.locked
    _assign(prediction, crop.voxels(mended), repair.labels[mended], crop.classes, usual)
    return crop.notes + repair.notes


def _assign(
    prediction: Prediction, voxels: Voxels, labels: np.ndarray, classes: Classes, margin: float
) -> None:
    """Raise the logits of `labels` until they win by `margin`."""
    logits = prediction.logits(voxels, classes.labels)
    chosen = torch.as_tensor(np.equal.outer(classes.labels, labels))
    # A structure beats all others together, so that a threshold of a half keeps it too. The
    # background is read again later, and must not come to depend on the logits' scale.
    rival = torch.where(chosen[0], logits.amax(0), logits.logsumexp(0))
    prediction.write(voxels, classes.labels, chosen * (rival + margin - logits[:-1]))


def _tally(labels: np.ndarray) -> dict[int, int]:
    found, counts = np.unique(labels[labels != 0], return_counts=True)
    return dict(zip(map(int, found), counts.tolist(), strict=True))
