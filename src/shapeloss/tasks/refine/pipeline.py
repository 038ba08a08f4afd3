"""From the user's tensor to its cases and back: drop stray pieces, then correct each organ."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.errors import OptionError
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, require_tensor, to_float32
from shapeloss._utils.words import Remark, plural
from shapeloss.inputs.classes import Labels, resolve_structures
from shapeloss.inputs.labels import labels_in
from shapeloss.matching.matcher import Matcher
from shapeloss.organs.finder import SPECK_SHARE, Found, find_organs
from shapeloss.organs.measures import knows_outline
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.refine.classes import Classes, usual_margin
from shapeloss.tasks.refine.crop import Crop
from shapeloss.tasks.refine.outline import move_outline
from shapeloss.tasks.refine.prediction import Prediction, Voxels, read_predictions
from shapeloss.tasks.refine.report import RefineReport
from shapeloss.tasks.refine.settings import Refining
from shapeloss.tasks.refine.strays import may_continue
from shapeloss.tasks.refine.topology import Repair


@torch.no_grad()
def refine_batch(
    model: FittedModel,
    prediction: Tensor,
    spacing: Spacing | None,
    labels: Labels,
    strength: float,
    settings: Refining,
) -> tuple[Tensor, list[RefineReport]]:
    """`ShapeModel.refine`, for a model on the CPU."""
    require_tensor(prediction, "prediction")
    if not strength >= 0:
        raise ValueError(f"strength must be 0 or more, but is {strength}.")
    if prediction.numel() == 0:
        return to_float32(prediction) if prediction.is_floating_point() else prediction, []
    refined, cases, channels = read_predictions(prediction, model.frame.dims)
    limit = 2 if prediction.dtype == torch.bool else channels
    present = range(1, limit) if limit else labels_in(refined.numpy())
    structures = resolve_structures(model.summary, labels, present, masks=limit == 2, strict=True)
    if limit and max(map(max, structures)) >= limit:
        raise OptionError(
            f"This prediction allows labels from 1 to {limit - 1}, but the structures are "
            f"{structures}. Pass ",
            "labels",
            after=" with the network's channels, with 0 for the background.",
        )
    steps = model.host_spacings(spacing, len(cases), cases[0].labels.shape)
    refiner = _Refiner(model, Classes(structures), strength, settings)
    with autocast_off(torch.device("cpu")):
        reports = list(map(refiner.refine, cases, steps))
    refined = refined.reshape(prediction.shape)
    if channels is None:
        refined = refined.to(prediction.device, prediction.dtype)
    if hasattr(prediction, "copy_meta_from"):  # MONAI's MetaTensor
        refined = type(prediction)(refined).copy_meta_from(prediction)  # type: ignore[attr-defined]
    return refined, reports


@dataclass
class _Refiner:
    model: FittedModel
    classes: Classes
    strength: float
    settings: Refining

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.model, self.settings.matching)

    def refine(self, prediction: Prediction, spacing: tuple[float, ...]) -> RefineReport:
        """Correct one case in place."""
        model = self.model
        if self.strength == 0:
            return _unchanged("strength is 0", "no_strength")
        if not prediction.finite:
            return _unchanged("it holds NaN", "nan")
        found = find_organs(prediction.labels, self.classes.structures, spacing, model=model)
        if not found.organs:
            return _unchanged("it holds none of the model's labels", "empty")
        if found.pieces.sizes.max() * np.prod(spacing) < SPECK_SHARE * model.frame.volume:
            return _unchanged("it holds only specks", "specks")
        if not knows_outline(model):
            return _unchanged("the model fits its own masks badly", "poor_model", len(found.organs))

        before, notes = prediction.labels.copy(order="K"), self._drop_strays(prediction, found)
        for number, organ in enumerate(found.organs, 1):
            crop = Crop(model, prediction, self.classes, organ, spacing, self.settings)
            self._correct(prediction, crop)
            notes += [
                note.after(f"organ {number}: " * (len(found.organs) > 1)) for note in crop.notes
            ]
        if len(found.organs) != model.instances:
            usual = plural(model.instances, "organ")
            notes.append(Remark(f"the model's masks usually had {usual}", "organ_count"))
        changed = before != prediction.labels
        added, removed = (_tally(labels[changed]) for labels in (prediction.labels, before))
        return RefineReport(len(found.organs), added, removed, tuple(notes))

    def _drop_strays(self, prediction: Prediction, found: Found) -> list[Remark]:
        """Erase the pieces that lie far from every organ, unless they may be the tip of one."""
        _, pieces, strays, region = found
        if len(strays) == 0:
            return []
        inside, labels = pieces.index > 0, prediction.labels
        voxels = tuple(axis + p.start for axis, p in zip(inside.nonzero(), region, strict=True))
        owners = pieces.index[inside] - 1
        margins = self.classes.margins(prediction.logits(voxels, self.classes.labels))
        usual = usual_margin(margins)
        sure = np.bincount(owners, margins >= self.settings.weak * usual) > pieces.sizes / 4
        foreign = (labels[region] != 0) & ~inside
        kept = may_continue(pieces, foreign, sure, region, labels.shape, self.settings)
        # Among many labels, every speck touches one.
        kept = (kept & sure & (pieces.sizes > self.settings.speck * pieces.sizes.max()))[strays]
        notes = []
        if kept.any():
            text = f"kept {plural(kept.sum(), 'piece')} at the border or beside another label"
            notes.append(Remark(f"{text}, which may be real", "kept_piece"))
        if not kept.all():
            stray = np.isin(owners, strays[~kept])
            background = np.zeros(stray.sum(), int)
            self._assign(prediction, tuple(axis[stray] for axis in voxels), background, usual)
            notes.append(Remark(f"removed {plural((~kept).sum(), 'stray piece')}", "removed_piece"))
        return notes

    def _correct(self, prediction: Prediction, crop: Crop) -> None:
        if (offsets := move_outline(crop, self.matcher, self.strength)) is not None:
            moved = offsets.ne(0).any(0)
            prediction.write(crop.voxels(moved.numpy()), self.classes.labels, offsets[:, moved])
        labels = prediction.labels[crop.box] * ~crop.locked
        Repair(crop, labels).run()
        mended = (labels != prediction.labels[crop.box]) & ~crop.locked
        self._assign(prediction, crop.voxels(mended), labels[mended], crop.typical)

    def _assign(
        self, prediction: Prediction, voxels: Voxels, labels: np.ndarray, margin: float
    ) -> None:
        """Raise the logits of `labels` until they win by `margin`."""
        logits = prediction.logits(voxels, self.classes.labels)
        chosen = torch.as_tensor(np.equal.outer(self.classes.labels, labels))
        # A structure beats all others together, so that a threshold of a half keeps it too. The
        # background is read again later, and must not come to depend on the logits' scale.
        rival = torch.where(chosen[0], logits.amax(0), logits.logsumexp(0))
        prediction.write(voxels, self.classes.labels, chosen * (rival + margin - logits[:-1]))


def _unchanged(reason: str, code: str, organs: int = 0) -> RefineReport:
    return RefineReport(organs, {}, {}, (Remark(reason, code),))


def _tally(labels: np.ndarray) -> dict[int, int]:
    found, counts = np.unique(labels[labels != 0], return_counts=True)
    return dict(zip(map(int, found), counts.tolist(), strict=True))
