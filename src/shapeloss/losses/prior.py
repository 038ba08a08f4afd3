"""A loss that needs no labels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss._utils.errors import read_count
from shapeloss._utils.logits import require_logits
from shapeloss._utils.spacing import Spacing
from shapeloss.distance.transform import distance_map
from shapeloss.geometry.sampling import Grid, per_sample
from shapeloss.losses._batch import Batch, TwoHeadedOutput
from shapeloss.losses._migrations import migrate_models
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import SegmentationLoss, advance_ramp
from shapeloss.matching.matcher import Matcher
from shapeloss.matching.settings import Matching
from shapeloss.organs.finder import LARGE_SHARE, SMALL_SHARE
from shapeloss.shape_model.fitted import FittedModel

# Up to this distance from the match, in truncations, a voxel may be either; at twice that it counts
# in full.
_TOLERANCE = 0.25
# A further match is an organ if it is large and reaches this Dice, as a kidney that a tumour has
# bitten does. A small one must come within this of the first organ's Dice, which a ball does not.
_LEAST_DICE, _WORSE_DICE = 0.5, 0.05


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
    settings = Matching()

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
        self.matchers = nn.ModuleList(
            Matcher(one, self.settings, several=True) for one in self.organs.models
        )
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
        self.organs.require_room(batch)
        log_odds = batch.log_odds(self.organs.structures(batch)).split(self.organs.sizes, 1)
        costs = [
            _cost(model, matcher, own, batch.spacing, self.instances or max(model.instances, 2))
            for model, matcher, own in zip(self.organs.models, self.matchers, log_odds, strict=True)
        ]
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning)
        return ramp * self.weight * torch.stack(costs).mean()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        models = {f"models.{n}.": model for n, model in enumerate(self.organs.models)}
        migrate_models(self, state_dict, prefix, models)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _cost(model: FittedModel, matcher: Any, log_odds: Tensor, spacing: Tensor, most: int) -> Tensor:
    """The cost `(B,)` of each structure's log-odds `(B, C, *S)`, per organ."""
    match, organs = _match_organs(matcher, log_odds.detach(), spacing, most)
    voxel = spacing.prod(1) / model.frame.volume
    certainty = (match.abs() / _TOLERANCE - 1).clamp(0, 1)
    entropy = (certainty * F.softplus(log_odds * match.sign())).flatten(1).sum(1) * voxel
    # In logarithms, so that the gradient survives however sure the network is of an empty image.
    log_volume = F.logsigmoid(log_odds).flatten(1).logsumexp(1) + voxel.log()
    least = model.frame.dims * math.log(model.limits.plausible_scales[0])
    return entropy / organs + F.relu(least - log_volume)


def _match_organs(
    matcher: Matcher, log_odds: Tensor, spacing: Tensor, most: int
) -> tuple[Tensor, Tensor]:
    """The maps of up to `most` organs together, and their number `(B,)`.

    Each match starts at the deepest point that those before it left. A fixed number of them keeps
    the device busy.
    """
    space, spacing = matcher.space, spacing.to(matcher.space.mean)
    inside = log_odds > 0
    probability = inside.to(spacing.dtype)
    depth = -distance_map(inside.any(1, keepdim=True), spacing, space.frame.radius)
    match, organs = torch.ones_like(probability), torch.zeros_like(spacing[:, 0])
    for number in range(most):
        left = match.amin(1, keepdim=True) > _TOLERANCE
        seed = torch.where(left, depth, -torch.inf)
        shape, overlap = matcher(probability * left, spacing, seed=seed)
        cell = (space.step * shape.pose.scale) ** space.frame.dims / space.frame.volume
        volume, dice = overlap.shared.sum(1) * cell, overlap.dice()
        if number == 0:
            alike = dice - _WORSE_DICE
        large = (volume > LARGE_SHARE) & (dice > _LEAST_DICE)
        found = large | ((volume > SMALL_SHARE) & (dice > alike)) | (number == 0)
        another = torch.minimum(
            match, space.render(shape, Grid(tuple(log_odds.shape[2:]), spacing))
        )
        match, organs = torch.where(per_sample(found, match), another, match), organs + found
    return match, organs
