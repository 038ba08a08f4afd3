"""One organ of a prediction, and what the model makes of it."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.components import Box, box_centre, find_pieces, nears_border, nest_box
from shapeloss.shape_model.matching import match_shape
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.shape_model.organs import knows_outline
from shapeloss.shape_model.refinement.certainty import (
    Classes,
    measure_certainty,
    pool,
    usual_margin,
)
from shapeloss.shape_model.refinement.prediction import Prediction, Voxels
from shapeloss.shape_model.structures import select_labels

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel

# Evidence for a structure grows linearly up to this share of its usual margin, and evidence against
# it up to this share of the background's. So an organ that the network hardly sees is matched with
# the weak background around it. But it is never fainter than a fifth of certain, as it would be
# where the background's logits bar it.
_CERTAIN, _FAINTEST = 0.45, 0.2
# A model of few masks understates how organs vary, so its match may bend further than by default.
_STIFFNESS = 0.25
# The match's say grows with the distance from its surface, up to this many truncations, where it is
# this many times the doubt. So it moves little near its surface, where it is unsure itself.
_RAMP, _GAIN = 0.7, 5.0
# The match is seldom wrong by the first of these, in truncations, and hardly ever by the second.
_FAR, _VERY_FAR = 0.5, 0.9
# A weak patch with more of a label than this is no leak, but the structure itself.
_LARGEST_PATCH = 1 / 3
# Shares of the prediction that must lie near the match, and of the match that it must cover, and
# what is near, in truncations. Two organs of one size fail the first, and a speck the second.
_LEAST_EXPLAINED, _LEAST_COVERED, _NEAR = 0.65, 0.25, 0.7


class Crop:
    """The box around one organ, whose voxels are `own`.

    Attributes:
        locked: Voxels of other organs, and of classes that the model does not describe.
        logits: Of the background and the labels of the model, `(K, *box)`.
        notes: Why its outline was left alone, if it was.
    """

    def __init__(
        self,
        model: "ShapeModel",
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
        self.logits = logits[:-1]
        self.certainty = measure_certainty(
            classes.margins(logits), self.labels, own, classes, spacing, model.frame.radius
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
        model, visible = self.model, torch.from_numpy(~self.locked).float()[None, None]
        if not knows_outline(model):
            self.notes.append("left its outline alone, since the model fits its own masks badly")
            return None
        probability = self._evidence()[None].mul_(visible)
        spacing = torch.tensor([self.spacing], dtype=torch.float32)
        centre = self._centre() * spacing
        sdm = match_shape(model, probability, spacing, visible, centre, stiffness=_STIFFNESS)
        sdm = reconcile(sdm, model.summary, 1.0)[0]
        union = sdm.amin(0).numpy()
        expected = (union < 0) & ~self.locked
        explained = (union[self.own] < _NEAR).mean() > _LEAST_EXPLAINED
        if explained and (self.own & expected).sum() > _LEAST_COVERED * expected.sum():
            return sdm
        self.notes.append("left its outline alone, since no plausible shape matches it")
        return None

    def offsets(self, strength: float) -> Tensor:
        """What to add to the logits `(K, *box)`: more, the deeper the match holds a class."""
        unsure = self.certainty.doubt.any() or (self.certainty.weak & self.certainty.deep).any()
        if (strength < math.inf and not unsure) or self.match is None:
            return torch.zeros_like(self.logits)
        signs = 1 - 2 * self.classes.members.view(*self.classes.members.shape, *[1] * self.own.ndim)
        depths = torch.stack([(self.match * sign).amin(0) for sign in signs])
        support = (depths / _RAMP).clamp_(-1, 1)
        support[self.classes.members[:, self._rightly_absent()].any(1)] = -1
        if strength == math.inf:
            offsets = support * self.certainty.inside - self._pooled()
        else:
            refuted = self._refuted(depths.numpy())
            doubt = np.where(refuted, self.certainty.shortfall, self.certainty.doubt)
            offsets = support.mul_(torch.from_numpy(doubt) * (strength * _GAIN / 2))
        # The winner keeps its logit, so that no class outside the model overtakes it.
        offsets += self.logits.amax(0) - (self.logits + offsets).amax(0)
        idle = self.locked | (~self.own & (support[0] >= 1).numpy() & (self.labels == 0))
        return offsets.masked_fill_(torch.from_numpy(idle), 0)

    def labels_after(self, offsets: Tensor) -> np.ndarray:
        """The organ's own labels, once `offsets` are added."""
        labels, moved = np.where(self.locked, 0, self.labels), offsets.ne(0).any(0)
        winners = (self.logits[:, moved] + offsets[:, moved]).argmax(0)
        labels[moved.numpy()] = np.take(self.classes.labels, winners)
        return labels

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

    def _refuted(self, depths: np.ndarray) -> np.ndarray:
        """Weak patches of which most lies far from where the match has its label, as a leak does.

        A band along the outline is no such patch, and neither is a weak half of the image.
        """
        own_depth = np.zeros_like(depths[0])
        for label, depth in zip(self.classes.labels, depths, strict=True):
            np.copyto(own_depth, depth, where=(self.labels == label) & ~self.locked)
        weak, far = self.certainty.weak, own_depth < -_FAR
        core = weak & self.certainty.deep & (own_depth < -_VERY_FAR)
        if not core.any():
            return core
        patches = find_pieces(weak)
        # A match that is as far off where the network is sure has no say.
        least = np.maximum(patches.sizes / 2, (far & ~weak).sum())
        refuted = (patches.count(far) > least) & (patches.count(core) > 0)
        for label in self.classes.labels[1:]:
            mask = self.own & (self.labels == label)
            refuted &= patches.count(mask) <= _LARGEST_PATCH * mask.sum()
        return patches.mask(np.flatnonzero(refuted))

    def _rightly_absent(self) -> list[int]:
        """The structures that the organ lacks, as some of the fit did. None is invented."""
        own, counts = self.labels[self.own], self.model.topology.pieces
        return [
            index
            for index, labels in enumerate(self.classes.structures)
            if counts[index].frequencies[0] and not select_labels(own, labels).any()
        ]

    def _pooled(self) -> Tensor:
        """For each class, the highest logit among those of the same structures."""
        pooled = torch.empty_like(self.logits)
        for rows in self.classes.kinds:
            pooled[rows] = pool(self.logits, rows)
        return pooled

    def _centre(self) -> Tensor:
        return torch.as_tensor(box_centre(self.box, self.shape), dtype=torch.float32)[None]
