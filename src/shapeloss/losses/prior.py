"""A loss that needs no labels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.errors import read_count
from shapeloss._utils.logits import require_logits
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import count_voxels
from shapeloss.geometry.sampling import per_sample
from shapeloss.losses._batch import Batch, TwoHeadedOutput
from shapeloss.losses._migrations import migrate_models
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import SegmentationLoss, advance_ramp
from shapeloss.matching.search import match_shape
from shapeloss.organs.finder import LARGE, NARROWEST
from shapeloss.shape_model.fitted import FittedModel

# Up to this distance from the match, in truncations, a voxel may be either; at twice that it counts
# in full.
_TOLERANCE = 0.25
# Networks trained on few scans are overconfident, so evidence grows only linearly up to this.
_CERTAIN_ODDS = 4.0
# How well a further match must fit to be an organ: a large one that the masks of the fit usually
# had, a large one more than that, and a small one. Kidneys that a tumour has bitten reach 0.7, as
# a ball does, and healthy ones 0.9.
_EXPECTED_DICE, _SURPLUS_DICE, _ALIKE_DICE = 0.5, 0.6, 0.85
# Less than this share of an organ's volume is matched as if enlarged, so that only shape counts.
_ENLARGED = 0.6


class ShapePriorLoss(SegmentationLoss):
    """Penalises predictions that no plausible shape explains, for semi-supervised training.

    The method is ours. It matches the model to each of the `n` organs of a prediction. With that
    match's SDM `m` in truncations, the log-odds `ℓ`, the voxel's volume `v` and the predicted
    volume `V`, both in typical organs, and the least plausible volume `V_min`,

        Σ c · softplus(ℓ · sign m) · v / n + relu(log V_min - log V),    c = clamp(4 |m| - 1, 0, 1)

    Voxels near the match's surface are left out, so a plausible shape costs nothing and is not
    drawn towards the mean. The second term makes predicting nothing no way out: give it only
    images that show the organ.

    It takes logits `(B, C, *S)`, and reads no labels. Coarse outputs cost nothing.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        spacing: The images' spacing; by default that of the fit.
        weight: Scales the loss, so that it can be added to a Dice + CE as it is.
        ramp_steps: The training calls over which it fades in, since the matches of an untrained
            network mean nothing; 0 for none.
        instances: The most organs that an image may hold; by default as many as the masks of the
            fit usually had, and at least 2. Each costs one match, and any beyond count as blobs.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(40, 40)).mask for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(4, 4), pose="moments")
        >>> prior = sl.ShapePriorLoss(shape_model, ramp_steps=0)
        >>> kidney = 20 * torch.tensor(masks[0])[None, None] - 10.0
        >>> bool(prior(kidney) < 0.01 * prior(torch.full_like(kidney, -10)))
        True
    """

    organs: Organs
    steps: Tensor

    def __init__(
        self,
        model: Models,
        *,
        spacing: Spacing | None = None,
        weight: float = 0.3,
        ramp_steps: int = 200,
        instances: int | None = None,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, sigmoid=sigmoid)
        self.hold(model)
        if not (weight >= 0 and ramp_steps >= 0):
            raise ValueError(
                f"weight and ramp_steps must be 0 or more, but are {weight} and {ramp_steps}."
            )
        instances = read_count("instances", instances)
        self.weight, self.ramp_steps, self.instances = weight, ramp_steps, instances
        self.register_state("steps", torch.zeros((), dtype=torch.long))

    def forward(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor | None = None,
        *,
        spacing: Spacing | None = None,
        weight_map: Any = None,
    ) -> Tensor:
        """The loss, a scalar. `labels` may be left out."""
        if labels is None:
            logits = output.logits if isinstance(output, TwoHeadedOutput) else output
            require_logits(logits)
            labels = torch.zeros_like(logits if self.sigmoid else logits[:, 0], dtype=torch.uint8)
        return super().forward(output, labels, spacing=spacing, weight_map=weight_map)

    def compute(self, batch: Batch) -> Tensor:
        """The loss of the whole batch."""
        if batch.coarse:  # too blurred to match
            return self.idle(batch).values[0, 0]
        costs, log_odds = [], batch.log_odds(self.organs.structures(batch))
        for model, own in zip(
            self.organs.models, log_odds.split(self.organs.sizes, 1), strict=True
        ):
            model.follow(own)
            most = self.instances or max(model.instances, 2)
            costs.append(_implausibility(model, own, batch.spacing, most))
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning)
        return ramp * self.weight * torch.stack(costs).mean()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        models = {f"models.{n}.": model for n, model in enumerate(self.organs.models)}
        migrate_models(self, state_dict, prefix, models)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _implausibility(model: FittedModel, log_odds: Tensor, spacing: Tensor, most: int) -> Tensor:
    """The cost `(B,)` of each structure's log-odds `(B, C, *S)`, per organ."""
    match, organs = _match_organs(model, log_odds.detach(), spacing, most)
    voxel = spacing.prod(1) / model.frame.volume
    certainty = (match.abs() / _TOLERANCE - 1).clamp(0, 1)
    entropy = (certainty * F.softplus(log_odds * match.sign())).flatten(1).sum(1) * voxel
    # In logarithms, so that the gradient survives however sure the network is of an empty image.
    log_volume = F.logsigmoid(log_odds).flatten(1).logsumexp(1) + voxel.log()
    least = model.frame.dims * math.log(model.limits.plausible_scales[0])
    return entropy / organs + F.relu(least - log_volume)


def _match_organs(
    model: FittedModel, log_odds: Tensor, spacing: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """The maps of up to `most` organs together, and their number `(B,)`.

    Each match looks at what those before it left. A fixed number of them keeps the device busy.
    """
    probability = (log_odds / (2 * _CERTAIN_ODDS) + 0.5).clamp(0, 1)
    match = match_shape(model, probability, spacing)
    organs = torch.ones_like(spacing[:, 0])
    voxel, dims = spacing.prod(1) / model.frame.volume, model.frame.dims
    for number in range(1, most):
        left = probability * (match.amin(1, keepdim=True) > _TOLERANCE)
        predicted = left > 0.5
        zoom = (_ENLARGED / (count_voxels(predicted) * voxel)) ** (1 / dims)
        another = match_shape(model, left, spacing * zoom.clamp(1, 1 / NARROWEST)[:, None])
        expected = another < 0
        total = count_voxels(predicted & (another < 1)) + count_voxels(expected)
        shared = count_voxels(predicted & expected)
        alike, large = 2 * shared > _ALIKE_DICE * total, shared * voxel > LARGE
        surplus = number >= model.instances
        if surplus:  # any blob at the border could be the tip of an organ, so its size counts too
            alike = alike & (shared * voxel > NARROWEST**dims)
        least_dice = _SURPLUS_DICE if surplus else _EXPECTED_DICE
        found = alike | (large & (2 * shared > least_dice * total))
        match = torch.where(per_sample(found, match), torch.minimum(match, another), match)
        organs = organs + found
    return match, organs
