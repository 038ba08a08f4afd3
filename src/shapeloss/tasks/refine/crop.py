"""One organ of a prediction, and what the model makes of it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.components import (
    Box,
    Pieces,
    box_centre,
    find_pieces,
    nears_border,
    nest_box,
)
from shapeloss.inputs.labels import select_labels
from shapeloss.matching.search import match_shape
from shapeloss.organs.finder import knows_outline
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.tasks.refine.certainty import (
    WEAK,
    Classes,
    measure_certainty,
    usual_margin,
)
from shapeloss.tasks.refine.prediction import Prediction, Voxels
from shapeloss.tasks.refine.scale import logit_scale

# Pieces and holes up to this share of their structure are mended unasked. If they were right after
# all, that costs under one point of Dice.
SMALL = 0.015
# Evidence for a structure grows linearly up to this share of its usual margin, and evidence against
# it up to this share of the background's. So an organ that the network hardly sees is matched with
# the weak background around it. But it is never fainter than a fifth of certain, as it would be
# where the background's logits bar it.
_CERTAIN, _FAINTEST = 0.45, 0.2
# A model of few masks understates how organs vary, so its match may bend further than by default.
_STIFFNESS = 0.25
# The match to the bare labels asks whether the model can draw them at all.
_LOOSE = 0.05
# Shares of the prediction that must lie near the match, and of the match that it must cover, and
# what is near, in truncations. Two organs of one size fail the first, and a speck the second.
_LEAST_EXPLAINED, _LEAST_COVERED, _NEAR = 0.65, 0.25, 0.7


class Move(NamedTuple):
    """What to add to a crop's logits: `offsets` `(K, V)`, at the `V` voxels of the mask `where`."""

    where: np.ndarray
    offsets: Tensor


class Crop:
    """The box around one organ, whose voxels are `own`.

    Attributes:
        locked: Voxels of other organs, and of classes that the model does not describe.
        logits: Of the background and the labels of the model, `(K, *box)`, divided by `scale`.
        scale: Of the network's logits, at each voxel.
        notes: Why its outline was left alone, if it was.
    """

    def __init__(
        self,
        model: FittedModel,
        prediction: Prediction,
        classes: Classes,
        box: Box,
        own: np.ndarray,
        spacing: tuple[float, ...],
    ) -> None:
        self.model, self.classes, self.spacing = model, classes, spacing
        self.box, self.own = box, own
        self.labels = prediction.labels[box].copy()
        self.shape = prediction.labels.shape
        self.locked = (self.labels != 0) & ~own
        logits = prediction.logits(box, classes.labels)
        margins = classes.margins(logits)
        self.scale = logit_scale(margins, self.labels, own, classes.labels)
        self.logits = logits[:-1] / torch.from_numpy(self.scale)
        margins /= self.scale
        self.certainty = measure_certainty(
            margins, self.labels, own, classes, spacing, model.frame.radius
        )
        self.notes: list[str] = []

    def voxels(self, mask: np.ndarray) -> Voxels:
        """The indices of a mask of the crop, in the whole image."""
        return tuple(axis + part.start for axis, part in zip(mask.nonzero(), self.box, strict=True))

    def nears_border(self, box: Box) -> bool:
        """Whether a box within the crop reaches the image's border."""
        return nears_border(nest_box(box, self.box), self.shape)

    @cached_property
    def match(self) -> Tensor | None:
        """The maps `(C, *box)` of the best plausible shape, in truncations; `None` if none fits."""
        if not knows_outline(self.model):
            self.leave_outline("the model fits its own masks badly")
            return None
        sdm = self._match(self._evidence(), _STIFFNESS)
        union = sdm.amin(0).numpy()
        expected = (union < 0) & ~self.locked
        explained = (union[self.own] < _NEAR).mean() > _LEAST_EXPLAINED
        if explained and (self.own & expected).sum() > _LEAST_COVERED * expected.sum():
            return sdm
        self.leave_outline("no plausible shape matches it")
        return None

    def match_labels(self) -> Tensor:
        """The maps of the closest that the model comes to the labels, whatever their doubt."""
        masks = [select_labels(self.labels, labels) for labels in self.classes.structures]
        return self._match(torch.from_numpy(np.stack(masks)).float(), _LOOSE)

    @cached_property
    def absent(self) -> list[int]:
        """The structures that the organ lacks, as some of the fit did, or shows only as noise."""
        absent, counts = [], self.model.topology.pieces
        for index, labels in enumerate(self.classes.structures):
            if counts[index].frequencies[0]:
                pieces = find_pieces(self.own & select_labels(self.labels, labels))
                seldom_two = not counts[index].is_common(2)
                if len(pieces.sizes) == 0 or (seldom_two and self._is_noise(pieces)):
                    absent.append(index)
        return absent

    def leave_outline(self, reason: str) -> None:
        """Note why the outline does not move."""
        self.notes.append(f"left its outline alone, since {reason}")

    def labels_after(self, move: Move) -> np.ndarray:
        """The organ's own labels, once the move is made."""
        labels = np.where(self.locked, 0, self.labels)
        winners = (self.logits[:, torch.from_numpy(move.where)] + move.offsets).argmax(0)
        labels[move.where] = np.take(self.classes.labels, winners)
        return labels

    def _is_noise(self, pieces: Pieces) -> bool:
        """Whether there are several pieces, all faint specks without an inside, in a noisy crop."""
        certainty, sizes = self.certainty, pieces.sizes
        specks = (sizes < SMALL * self.own.sum()) & (pieces.count(certainty.deep) == 0)
        if len(sizes) < 2 or not specks.all() or not certainty.doubt.any():
            return False
        voxels = torch.from_numpy(pieces.mask(np.arange(len(sizes))))
        best, second = self.logits[:, voxels].topk(2, 0).values
        return bool((best - second).median() < WEAK * certainty.inside) and self.match is not None

    def _match(self, evidence: Tensor, stiffness: float) -> Tensor:
        visible = torch.from_numpy(~self.locked).float()[None, None]
        spacing = torch.tensor([self.spacing], dtype=torch.float32)
        centre = torch.as_tensor(box_centre(self.box, self.shape), dtype=torch.float32) * spacing
        probability = evidence[None].mul_(visible)
        sdm = match_shape(self.model, probability, spacing, visible, centre, stiffness=stiffness)
        return reconcile(sdm, self.model.summary, 1.0)[0]

    def _evidence(self) -> Tensor:
        """For each structure, `(C, *box)`: from 0 for surely outside to 1 for surely inside."""
        log_odds = self.classes.log_odds(self.logits)
        against = max(
            min(_CERTAIN * self.certainty.outside, self.certainty.inside / _FAINTEST), 1e-30
        )
        for odds in log_odds.numpy():
            inside = odds > 0
            if len(own := odds[inside & self.own]):
                odds[inside] *= against / min(_CERTAIN * usual_margin(own), against)
        return log_odds.div_(2 * against).add_(0.5).clamp_(0, 1)
