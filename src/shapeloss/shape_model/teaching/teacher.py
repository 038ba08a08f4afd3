"""From a network's prediction and a few labels to a mask that the network can learn from.

1. Match. Fit pose and modes to the prediction, which drops blobs and fills holes.
2. Correct. Take out the bias that recent matches share.
3. Anchor. Move the shape until it agrees with the labels. One click moves a whole outline.

It knows nothing of how the organ lies, so any augmentation may come first. All sizes are fixed and
every matrix is inverted beforehand, so nothing waits for the device. The constants of this package
were chosen on the validation patients of `benchmarks.partial`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off
from shapeloss.geometry.sampling import Grid, per_sample, resample
from shapeloss.shape_model.model import ShapeModel
from shapeloss.shape_model.teaching.anchor import Anchor
from shapeloss.shape_model.teaching.coarse_model import CoarseModel
from shapeloss.shape_model.teaching.matcher import Matcher
from shapeloss.shape_model.teaching.population import Population

# Multiplies the log-odds: the match should see the outline, and not how sure the network is.
_SHARPNESS = 3.0
# The mask's log-odds change by 1 over this many radii.
_EDGE = 0.025
# This share of the network's own log-odds is added, so that it keeps the image's edges where the
# modes miss them. They are capped first, so that no blob outvotes the shape.
_OWN_SAY, _SUREST = 0.8, 5.0
# Beyond this many truncations the maps level off, and a voxel is no part of the organ.
_FAR = 0.9
# If this share of the samples has labels on a further organ, any sample may show one. The share is
# a running mean, which each sample moves at this rate.
_CROWDED, _CROWDING_RATE = 0.05, 0.005


class Lesson(NamedTuple):
    """The masks `(B, C, *S)` as probabilities, and where they hold: booleans `(B, 1, *S)`."""

    masks: Tensor
    holds: Tensor


class Teacher(Module):
    """Makes a `Lesson` for the structures of one model, for up to `instances` organs in an image.

    Attributes:
        crowding: The share of recent samples whose labels lay on more organs than that.
    """

    crowding: Tensor

    def __init__(self, model: ShapeModel, instances: int) -> None:
        super().__init__()
        self.frame, self.instances, search = model.frame, instances, model.transformer.search
        with torch.inference_mode(False), autocast_off(torch.device("cpu")):
            self.model = CoarseModel(model)
            self.matcher = Matcher(self.model, None if search is None else search.rotations)
            self.population = Population(self.model, model.summary.scales)
            self.anchor = Anchor(self.model)
            self.register_state("crowding", torch.zeros((), dtype=torch.float32))

    def forward(
        self, odds: Tensor, truth: Tensor, known: Tensor, spacing: Tensor, learning: bool
    ) -> Lesson:
        """The lesson for one batch. No gradient passes through it.

        Args:
            odds: The predicted log-odds `(B, C, *S)` of the structures.
            truth: Their probabilities by the labels, and 0 where there is none.
            known: Where there is one, `(B, 1, *S)`.
            spacing: `(B, D)`.
            learning: Whether the running means move.
        """
        odds, truth, spacing = [x.detach().to(self.crowding) for x in (odds, truth, spacing)]
        odds = odds.nan_to_num().clamp_(-_SUREST, _SUREST)
        evidence = (_SHARPNESS * odds).sigmoid_().mul_(~known).add_(truth)
        marks, lessons, found = truth, [], []
        for instance in range(self.instances):
            if instance:
                evidence = evidence * ~lessons[-1].holds
            lesson, usable, beyond = self._teach_one(
                odds, evidence, marks, known, spacing, learning
            )
            marks = marks * ~lesson.holds
            lessons.append(lesson)
            found.append(usable)
        masks, near = lessons[0]
        for other in lessons[1:]:
            masks, near = torch.maximum(masks, other.masks), near | other.holds

        all_found = torch.stack(found).all(0)
        if learning:
            self.crowding.add_(
                ((beyond.float() - self.crowding) * all_found).sum() * _CROWDING_RATE
            )
        # Far away all is background, unless an organ is missing or there may be a further one.
        alone = all_found & (marks.flatten(1).amax(1) < 0.5) & (self.crowding < _CROWDED)
        return Lesson(masks, near | per_sample(alone, near))

    def _teach_one(
        self,
        odds: Tensor,
        evidence: Tensor,
        marks: Tensor,
        known: Tensor,
        spacing: Tensor,
        learning: bool,
    ) -> tuple[Lesson, Tensor, Tensor]:
        """The lesson near one organ, whether `(B,)` it counts, and whether marks lie far off."""
        frame, population = self.frame, self.population
        shape, usable = self.matcher(evidence, marks, spacing, population.expected_log_scale())
        if learning:
            population.remember(shape, usable)
        shape = population.correct(shape)
        labels = self.anchor.align(shape.pose, marks, known, spacing)
        shape = self.anchor(shape, labels)

        maps = self.model.distances(shape).unflatten(2, self.model.shape)
        image = Grid(tuple(known.shape[2:]), spacing)
        sdm = resample(maps, self.model.step, shape.pose.inverse(), image)
        near = sdm.amin(1, keepdim=True) < _FAR * frame.truncation
        near = near & per_sample(usable, near)
        depth = sdm.div_(-frame.radius * _EDGE).add_(population.growth / _EDGE)
        masks = depth.add_(odds, alpha=_OWN_SAY).sigmoid_().mul_(near)
        if learning:
            volumes = (evidence.sum(1, keepdim=True) * near).flatten(1).sum(1) * spacing.prod(1)
            population.regulate((volumes / frame.volume) ** (1 / frame.dims), usable)
        return Lesson(masks, near), usable, self.anchor.marked_beyond(labels)
