"""From a network's prediction and a few labels to a mask that the network can learn from.

1. Match. Fit pose and modes to the prediction, which drops blobs and fills holes.
2. Correct. Partial labels leave a bias, such as a wall that is always too thick. Each prediction is
   plausible then, but their mean is not the model's. So subtract the matches' running mean.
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
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, per_sample, resample
from shapeloss.shape_model.model import ShapeModel
from shapeloss.shape_model.teaching.anchor import Anchor
from shapeloss.shape_model.teaching.coarse_model import CoarseModel, Shape
from shapeloss.shape_model.teaching.matcher import Matcher

# Multiplies the log-odds: the match should see the outline, and not how sure the network is.
_SHARPNESS = 3.0
# The mask's log-odds change by 1 over this many radii.
_EDGE = 0.05
# This share of the network's own log-odds is added, so that it keeps the image's edges where the
# modes miss them. They are capped first, so that no blob outvotes the shape.
_OWN_SAY, _SUREST = 0.4, 5.0
# Beyond this many truncations the maps level off, and a voxel is no part of the organ.
_FAR = 0.9
# The running moments remember about this many samples: few enough to follow a learning network.
_MEMORY = 100
# Taught by its own matches, a network drifts towards the mean shape. So the spread is restored
# too, but only by this power, since an uncertain prediction should vary less than the truth.
_SPREAD_POWER = 0.5


class Lesson(NamedTuple):
    """The masks `(B, C, *S)` as probabilities, and where they hold: booleans `(B, 1, *S)`."""

    masks: Tensor
    holds: Tensor


class Teacher(Module):
    """Makes a `Lesson` for the structures of one model, of which an image holds `instances`.

    Attributes:
        moments: The running mean and mean square, `(2, 1 + K)`, of the matches' log scale and
            coefficients.
        matches: How many matches those have seen.
    """

    moments: Tensor
    matches: Tensor

    def __init__(self, model: ShapeModel, instances: int) -> None:
        super().__init__()
        self.frame, self.instances, search = model.frame, instances, model.transformer.search
        with torch.inference_mode(False), autocast_off(torch.device("cpu")):
            self.model = CoarseModel(model)
            self.matcher = Matcher(self.model, None if search is None else search.rotations)
            self.anchor = Anchor(self.model)
            typical = torch.tensor([[0.0], [1.0]], dtype=torch.float32)
            self.register_state("moments", typical.repeat(1, 1 + model.num_modes))
            self.register_state("matches", torch.zeros((), dtype=torch.long))

    def forward(
        self, odds: Tensor, truth: Tensor, known: Tensor, spacing: Tensor, learning: bool
    ) -> Lesson:
        """The lesson for one batch. No gradient passes through it.

        Args:
            odds: The predicted log-odds `(B, C, *S)` of the structures.
            truth: Their probabilities by the labels, and 0 where there is none.
            known: Where there is one, `(B, 1, *S)`.
            spacing: `(B, D)`.
            learning: Whether the running moments move.
        """
        odds, truth, spacing = [x.detach().to(self.moments) for x in (odds, truth, spacing)]
        odds = odds.nan_to_num().clamp_(-_SUREST, _SUREST)
        evidence = torch.where(known, truth, (_SHARPNESS * odds).sigmoid_())
        image, several = Grid(tuple(known.shape[2:]), spacing), self.instances > 1
        marks, masks = truth, torch.zeros_like(truth)
        explained = spared = torch.zeros_like(known)
        all_found = torch.ones_like(spacing[:, 0], dtype=torch.bool)
        for _ in range(self.instances):
            shape, usable = self.matcher(evidence, marks, spacing, self.moments[0, 0], several)
            if learning:
                self._remember(shape, usable)
            shape = self._correct(shape)
            labels = self.anchor.align(shape.pose, truth, known, spacing)
            shape = self.anchor(shape, labels)

            maps = torch.cat([self.model.distances(shape), self.anchor.line_nearby(labels)], 1)
            maps = maps.unflatten(2, self.model.shape)
            maps = resample(maps, self.model.step, shape.pose.inverse(), image)
            sdm, by_line = maps[:, :-1], maps[:, -1:] > 0.5
            near = sdm.amin(1, keepdim=True) < _FAR * self.frame.truncation
            near = near & per_sample(usable, near)
            mask = (sdm / (-_EDGE * self.frame.radius)).add_(odds, alpha=_OWN_SAY).sigmoid_()
            masks, marks = torch.maximum(masks, mask.mul_(near)), marks * ~near
            explained, spared = explained | near, spared | (near & by_line)
            all_found = all_found & usable
            if several:
                evidence = evidence * ~near
        # Far away all is background, unless an organ is missing.
        holds = (explained | per_sample(all_found, known)) & ~spared
        # A label that is left over shows that the match failed, or that there are more organs.
        return Lesson(masks, holds & per_sample(marks.flatten(1).amax(1) < 0.5, known))

    def _remember(self, shape: Shape, usable: Tensor) -> None:
        values = torch.cat([shape.pose.scale.log()[:, None], shape.coefficients], 1)
        usable = usable & values.isfinite().all(1)
        powers = torch.stack([values, values.square()], 1)
        change = torch.where(usable[:, None, None], powers - self.moments, 0).sum(0)
        count = usable.sum()
        self.moments.add_(change / (self.matches.clamp(max=_MEMORY) + count + 1))
        self.matches.add_(count)

    def _correct(self, shape: Shape) -> Shape:
        (rotation, translation, scale), (mean, square) = shape.pose, self.moments.unbind()
        gain = (square - mean.square())[1:].clamp(0.1, 10) ** (-_SPREAD_POWER / 2)
        pose = Pose(rotation, translation, scale / mean[0].exp())
        return Shape(pose, (shape.coefficients - mean[1:]) * gain)
