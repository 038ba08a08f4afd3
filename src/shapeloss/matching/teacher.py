"""From a network's prediction and a few labels to a mask that the network can learn from.

1. Match. Fit pose and modes to the prediction, which drops blobs and fills holes.
2. Correct. Take out the bias that recent matches share.
3. Anchor. Move the shape until it agrees with the labels. One click moves a whole outline.

It knows nothing of how the organ lies, so any augmentation may come first. All sizes are fixed and
every matrix is inverted beforehand, so nothing waits for the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off
from shapeloss.geometry.sampling import Grid, per_sample
from shapeloss.matching.anchor import Anchor
from shapeloss.matching.matcher import BAND, Matcher, Overlap
from shapeloss.matching.population import Population
from shapeloss.matching.settings import Teaching
from shapeloss.matching.space import Shape
from shapeloss.organs.exposure import Status
from shapeloss.shape_model.fitted import FittedModel


class PseudoLabels(NamedTuple):
    """What the teacher makes of a batch.

    Attributes:
        masks: Probabilities `(B, C, *S)`.
        valid: Where they hold: booleans `(B, 1, *S)`.
        status: The `Status` of each organ, `(B, I)`. Only a whole one has a mask.
    """

    masks: Tensor
    valid: Tensor
    status: Tensor


class Teacher(Module):
    """Makes `PseudoLabels` for the structures of one model, for `instances` organs in an image.

    With the anchored shape's SDM `φ` in radii and the capped log-odds `ℓ`, a mask is

        q = sigmoid((growth - φ) / edge + own_weight · ℓ)

    Attributes:
        crowding: The share of recent samples whose labels lay on more organs than that.
    """

    crowding: Tensor

    def __init__(self, model: FittedModel, instances: int, settings: Teaching) -> None:
        super().__init__()
        self.frame, self.instances, self.settings = model.frame, instances, settings
        self.smallest_scale = model.limits.plausible_scales[0]
        with autocast_off(torch.device("cpu")):
            self.matcher = Matcher(model, settings.matching, several=instances > 1)
            self.population = Population(self.matcher.space, model.summary.scales, settings)
            self.anchor = Anchor(self.matcher.space, settings)
            self.register_state("crowding", torch.zeros((), dtype=torch.float32))

    def forward(
        self, odds: Tensor, truth: Tensor, known: Tensor, spacing: Tensor, learning: bool
    ) -> PseudoLabels:
        """The masks of one batch. No gradient passes through them.

        Args:
            odds: The predicted log-odds `(B, C, *S)` of the structures.
            truth: Their probabilities by the labels, and 0 where there is none.
            known: Where there is one, `(B, 1, *S)`.
            spacing: `(B, D)`.
            learning: Whether the running means move.
        """
        settings, population, frame = self.settings, self.population, self.frame
        odds, truth, spacing = [x.detach().to(self.crowding) for x in (odds, truth, spacing)]
        odds = odds.nan_to_num().clamp_(-settings.surest, settings.surest)
        # The match should see the outline, and not how sure the network is.
        evidence = truth + ((odds > 0) & ~known)
        masks, valid = torch.zeros_like(odds), torch.zeros_like(known)
        marks, untried, statuses = truth, truth, []
        for _ in range(self.instances):
            seed, size = untried.amax(1, keepdim=True), population.expected_log_scale()
            shape, overlap = self.matcher(evidence, spacing, seed=seed, log_scale=size)
            statuses.append(self._judge(shape, overlap, untried))
            usable = statuses[-1] == int(Status.WHOLE)
            if learning:
                population.remember(shape, usable)
            shape, beyond = self.anchor(population.correct(shape), marks, known, spacing)
            sdm = self.matcher.space.render(shape, Grid(tuple(known.shape[2:]), spacing))
            covered = sdm.amin(1, keepdim=True) < BAND
            near = covered & per_sample(usable, covered)
            depth = sdm.mul_(-frame.truncation / frame.radius).add_(population.growth)
            own = depth.div_(settings.edge).add_(odds, alpha=settings.own_weight).sigmoid_()
            masks, valid = torch.maximum(masks, own.mul_(near)), valid | near
            if learning:
                voxels = (evidence.sum(1, keepdim=True).clamp(max=1) * near).flatten(1).sum(1)
                population.regulate((voxels * spacing.prod(1) / frame.volume), usable)
            # After an organ that does not count, such as a cut one, the next has its turn.
            evidence, marks, untried = evidence * ~near, marks * ~near, untried * ~covered

        status = torch.stack(statuses, 1)
        all_found = (status == int(Status.WHOLE)).all(1)
        if learning:
            change = ((beyond.float() - self.crowding) * all_found).sum()
            self.crowding.add_(change / all_found.sum().clamp(min=2 * settings.memory))
        # Far away all is background, unless an organ is missing or there may be a further one.
        alone = all_found & (marks.flatten(1).amax(1) < 0.5) & (self.crowding < settings.crowded)
        return PseudoLabels(masks, valid | per_sample(alone, valid), status)

    def _judge(self, shape: Shape, overlap: Overlap, marks: Tensor) -> Tensor:
        settings, labelled = self.settings, marks.flatten(2).amax(2) > 0.5
        present = labelled | (overlap.shared > settings.least_predicted * overlap.visible)
        # Until the network finds the organ, a match lies anywhere and would teach it as background.
        found = (overlap.dice() > self.matcher.least_dice) & (
            shape.pose.scale > self.smallest_scale
        )
        in_view = overlap.visible.sum(1) > settings.least_visible * overlap.whole.sum(1)
        status = torch.where(found & present.all(1), int(Status.WHOLE), int(Status.MISFIT))
        status.masked_fill_(~in_view, int(Status.CUT))
        return status.masked_fill_(~labelled.any(1), int(Status.ABSENT))
