"""A loss that needs no labels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.logits import read_logits
from shapeloss._utils.spacing import Spacing
from shapeloss.losses.base import Measured, advance_ramp
from shapeloss.losses.batch import Batch, TwoHeadedOutput
from shapeloss.losses.checkpoints import migrate_models
from shapeloss.losses.model_stack import ModelLoss
from shapeloss.losses.structures import Models
from shapeloss.shape_model.model import ShapeModel

# Up to this distance from the match, in truncations, a voxel may be either; at twice that it counts
# in full.
_TOLERANCE = 0.25


class ShapePriorLoss(ModelLoss):
    """Penalises predictions that no plausible shape explains, for semi-supervised training.

    It matches the model to each prediction, as `ShapeModel.refine` does, and takes the
    cross-entropy against that match, per organ volume. Voxels near the match's surface are left
    out, so a plausible shape costs nothing and is not drawn towards the mean. A volume below any
    plausible one costs the logarithm of the shortfall, so predicting nothing is no way out: give it
    only images that show the organ, and only once: a second one is penalised as a stray blob.

    Args:
        model: One `ShapeModel` for the whole foreground, or `{label or labels: ShapeModel}`.
        spacing: The images' spacing; by default that of the fit.
        weight: Scales the loss, so that it can be added to a Dice + CE as it is.
        ramp_steps: The training calls over which it fades in, since the matches of an untrained
            network mean nothing; 0 for none.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(40, 40)).mask for seed in range(12)]
        >>> model = sl.fit_shape_model(masks, spacing=(4, 4), pose="moments")
        >>> prior = sl.ShapePriorLoss(model, ramp_steps=0)
        >>> kidney = 20 * torch.tensor(masks[0])[None, None] - 10.0
        >>> bool(prior(kidney) < 0.01 * prior(torch.full_like(kidney, -10)))
        True
    """

    steps: Tensor

    def __init__(
        self,
        model: Models,
        *,
        spacing: Spacing | None = None,
        weight: float = 0.3,
        ramp_steps: int = 200,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(model, spacing=spacing, sigmoid=sigmoid)
        if not (weight >= 0 and ramp_steps >= 0):
            raise ValueError(
                f"weight and ramp_steps must be 0 or more, but are {weight} and {ramp_steps}."
            )
        self.weight, self.ramp_steps = weight, ramp_steps
        self.register_state("steps", torch.zeros((), dtype=torch.long))

    def forward(  # type: ignore[override]
        self, logits: Tensor | TwoHeadedOutput, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The loss of logits `(B, C, *S)`. `spacing` stands in for the constructor's."""
        logits = read_logits(logits.logits if isinstance(logits, TwoHeadedOutput) else logits)
        blank = logits.new_zeros(()).expand_as(logits)
        return super().forward(logits, blank, spacing=spacing)

    def compute(self, batch: Batch) -> Measured:
        """The loss of a batch, whose labels it does not read."""
        costs, odds = [], batch.log_odds(self.stack.wholes(batch))
        for model, own in zip(self.stack.models, odds.split(1, dim=1), strict=True):
            model.follow(own)
            costs.append(_implausibility(model, own, batch.spacing))
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning)
        return Measured(ramp * self.weight * torch.stack(costs).mean())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        models = {f"models.{n}.": model for n, model in enumerate(self.stack.models)}
        migrate_models(self, state_dict, prefix, models)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _implausibility(model: ShapeModel, odds: Tensor, spacing: Tensor) -> Tensor:
    match, voxel = model.match(odds, spacing), spacing.prod(1) / model.frame.volume
    certainty = (match.abs() / _TOLERANCE - 1).clamp(0, 1)
    entropy = (certainty * F.softplus(odds * match.sign())).flatten(1).sum(1) * voxel
    # In logarithms, so that the gradient survives however sure the network is of an empty image.
    log_volume = F.logsigmoid(odds).flatten(1).logsumexp(1) + voxel.log()
    least = model.frame.dims * math.log(model.limits.plausible_scales[0])
    return entropy + F.relu(least - log_volume)
