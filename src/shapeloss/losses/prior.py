"""A loss that needs no labels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss._utils.logits import log_odds, read_logits, structure_classes
from shapeloss._utils.module import CheckedModule
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.losses.structures import Models, hold_spacing, read_structures
from shapeloss.nn.distance_head import TwoHeadedOutput
from shapeloss.shape_model.model import ShapeModel

# Up to this distance from the match, in truncations, a voxel may be either; at twice that it counts
# in full.
_TOLERANCE = 0.25


class ShapePriorLoss(CheckedModule):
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
    ) -> None:
        super().__init__()
        if not (weight >= 0 and ramp_steps >= 0):
            raise ValueError(
                f"weight and ramp_steps must be 0 or more, but are {weight} and {ramp_steps}."
            )
        structures = read_structures(model)
        self.models = nn.ModuleList(structure.model for structure in structures)
        self.labels = [structure.labels for structure in structures]
        self.spacing = hold_spacing(spacing, structures[0].model.frame.dims)
        self.weight, self.ramp_steps = weight, ramp_steps
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(
        self, logits: Tensor | TwoHeadedOutput, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The loss of logits `(B, C, *S)`. `spacing` stands in for the constructor's."""
        logits = read_logits(logits.logits if isinstance(logits, TwoHeadedOutput) else logits)
        checks = self._begin(logits)
        if logits.numel() == 0:
            return logits.sum()
        costs, spacing = [], self.spacing if spacing is None else spacing
        with autocast_off(logits.device):
            for model, labels in zip(self.models, self.labels, strict=True):
                assert isinstance(model, ShapeModel)
                model.read_map(logits, "logits", any_channels=True)
                odds = log_odds(logits, structure_classes(labels, logits))
                costs.append(
                    _implausibility(model, odds, model.read_spacing(spacing, odds, checks))
                )
        loss = self.weight * torch.stack(costs).mean()
        if self.training and torch.is_grad_enabled():
            self.steps.add_(1)
        ramp = (self.steps / self.ramp_steps).clamp(max=1) if self.ramp_steps else 1.0
        return checks.seal(ramp * loss)


def _implausibility(model: ShapeModel, odds: Tensor, spacing: Tensor) -> Tensor:
    match, voxel = model.match(odds, spacing), spacing.prod(1) / model.frame.volume
    certainty = (match.abs() / _TOLERANCE - 1).clamp(0, 1)
    entropy = (certainty * F.softplus(odds * match.sign())).flatten(1).sum(1) * voxel
    # In logarithms, so that the gradient survives however sure the network is of an empty image.
    log_volume = F.logsigmoid(odds).flatten(1).logsumexp(1) + voxel.log()
    least = model.frame.dims * math.log(model.limits.plausible_scales[0])
    return entropy + F.relu(least - log_volume)
