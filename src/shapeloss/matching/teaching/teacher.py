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
from shapeloss.matching.teaching.anchor import Anchor
from shapeloss.matching.teaching.coarse_model import CoarseModel, Shape
from shapeloss.matching.teaching.matcher import Matcher
from shapeloss.matching.teaching.population import Population
from shapeloss.shape_model.fitted import FittedModel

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
# a running mean, which remembers about this many samples.
_CROWDED, _CROWDING_MEMORY = 0.05, 200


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

    def __init__(self, model: FittedModel, instances: int) -> None:
        super().__init__()
        self.frame, self.instances, search = model.frame, instances, model.transformer.search
        rotations = None if search is None else search.rotations
        parts = [label for labels in model.structures or () for label in labels]
        self.nested = len(parts) > len(set(parts))
        with torch.inference_mode(False), autocast_off(torch.device("cpu")):
            self.model = CoarseModel(model)
            self.matcher = Matcher(self.model, rotations, several=instances > 1)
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
        marks, untried, found = truth, truth, []
        lessons: list[Lesson] = []
        for instance in range(self.instances):
            if instance:
                evidence = evidence * ~lessons[-1].holds
            expected = self.population.expected_log_scale()
            shape, usable = self.matcher(evidence, untried, spacing, expected)
            if learning:
                self.population.remember(shape, usable)
            sdm, beyond = self._draw(shape, marks, known, spacing)
            covered = sdm.amin(1, keepdim=True) < _FAR * self.frame.truncation
            near = covered & per_sample(usable, covered)
            depth = sdm.div_(-self.frame.radius * _EDGE).add_(self.population.growth / _EDGE)
            lessons.append(Lesson(depth.add_(odds, alpha=_OWN_SAY).sigmoid_().mul_(near), near))
            if learning:
                self.population.regulate(self._scales(evidence, near, spacing), usable)
            # After an organ that does not count, such as a cut one, the next has its turn.
            marks, untried = marks * ~near, untried * ~covered
            found.append(usable)
        masks, near = lessons[0]
        for other in lessons[1:]:
            masks, near = torch.maximum(masks, other.masks), near | other.holds

        all_found = torch.stack(found).all(0)
        if learning:
            change = ((beyond.float() - self.crowding) * all_found).sum()
            self.crowding.add_(change / all_found.sum().clamp(min=_CROWDING_MEMORY))
        # Far away all is background, unless an organ is missing or there may be a further one.
        alone = all_found & (marks.flatten(1).amax(1) < 0.5) & (self.crowding < _CROWDED)
        return Lesson(masks, near | per_sample(alone, near))

    def _draw(
        self, match: Shape, marks: Tensor, known: Tensor, spacing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The corrected and anchored maps `(B, C, *S)`, and whether `(B,)` marks lie far off."""
        shape = self.population.correct(match)
        labels = self.anchor.align(shape.pose, marks, known, spacing)
        shape = self.anchor(shape, labels)
        maps = self.model.distances(shape).unflatten(2, self.model.shape)
        image = Grid(tuple(known.shape[2:]), spacing)
        sdm = resample(maps, self.model.step, shape.pose.inverse(), image)
        return sdm, self.anchor.marked_beyond(labels)

    def _scales(self, evidence: Tensor, near: Tensor, spacing: Tensor) -> Tensor:
        """Of the predicted organs `(B,)`, by their volumes."""
        whole = evidence.sum(1, keepdim=True)
        if self.nested:
            whole = whole.clamp(max=1)
        volumes = (whole * near).flatten(1).sum(1) * spacing.prod(1)
        return (volumes / self.frame.volume) ** (1 / self.frame.dims)
