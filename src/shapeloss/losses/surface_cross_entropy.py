"""Cross-entropy that counts most near the true surface. It is ours, and not in either paper."""

from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import join, per_channel, softplus
from shapeloss.losses.base import Measured
from shapeloss.losses.batch import Batch, Structures
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.structures import Models
from shapeloss.losses.voxel_terms import VoxelLoss

# What a voxel beyond the reach counts for, beside one on the surface: a false blob still costs.
_FAR_WEIGHT = 0.1
# Few labels lead to masks that are too small. Doubling the inside cost Dice with many labels.
_INSIDE_WEIGHT = 1.3


def surface_cross_entropy(
    log_odds: Tensor,
    truth: Tensor,
    target_sdm: Tensor,
    reach: Tensor | float,
    valid: Tensor | None = None,
    probabilities: Tensor | None = None,
) -> Tensor:
    """`Σ (1 + 0.3 y) (1 - 0.9 min(|d| / reach, 1)) CE(p, y)` over the voxels, `(B, K)`.

    Args:
        log_odds: Of `p`, `(B, K, *S)`.
        truth: `y`, as booleans or from 0 to 1. It gets no gradient.
        target_sdm: `d`.
        reach: One length, or a tensor that broadcasts to `d`.
        valid: Booleans that broadcast likewise: the voxels to count.
        probabilities: `p`, if it is at hand.

    Examples:
        >>> zeros = torch.zeros(1, 1, 2)
        >>> surface_cross_entropy(zeros, zeros, torch.tensor([[[0.0, 9.0]]]), 5.0)  # 1.1 ln 2
        tensor([[0.7625]])
    """
    probabilities = log_odds.sigmoid() if probabilities is None else probabilities
    with torch.no_grad():
        floats = truth.detach().to(log_odds.dtype)
        weight = target_sdm.abs().mul_((_FAR_WEIGHT - 1) / reach).add_(1).clamp_(min=_FAR_WEIGHT)
        weight.addcmul_(weight, floats, value=_INSIDE_WEIGHT - 1)
        if valid is not None:
            weight.mul_(valid)
    return _SummedCrossEntropy.apply(log_odds, floats, weight, probabilities, truth.detach())


class SurfaceCrossEntropyLoss(VoxelLoss):
    """Each structure's cross-entropy against all else, mostly near its true surface.

    This term is ours, and gives most of `ShapeLoss`'s gradient on a network with one head. See
    `functional.surface_cross_entropy` for the sum. With models, it is taken per volume of a typical
    organ, so it is the same at any spacing; without, it is the mean over voxels and classes.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`, for the structures and their
            sizes. By default each foreground class is a structure.
        reach: The distance at which the weight levels off. By default `model.reach`, or 10.
        spacing: `(D,)` or `(B, D)`. By default that of the fit, or 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> SurfaceCrossEntropyLoss()(torch.zeros(1, 2, 1, 2), torch.tensor([[[0, 1]]]))
        tensor(0.7612)
    """

    def __init__(
        self,
        model: Models | ModelStack | None = None,
        *,
        reach: float | None = None,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(model, reach, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)

    def compute(self, batch: Batch) -> Measured:
        """Each sample's value for each structure."""
        stack, valid = self.stack, batch.valid
        if stack is None:
            voxels = (
                batch.logits[0, 0].numel() if valid is None else valid.flatten(2).sum(2).clamp(1)
            )
            sums = self._sums(batch, batch.classes, self.reaches)
            return Measured(sums.mean(1, keepdim=True) / voxels, batch.seen)
        reaches = self.reaches.expand_as(stack.model_of)
        sums = join(
            [self._sums(batch, s.structures(batch), reaches[s.rows]) for s in stack.turns(batch)]
        )
        organs = stack.per_structure(stack.volume) / batch.spacing.prod(1, keepdim=True)
        return Measured(sums / organs, batch.seen)

    def _sums(self, batch: Batch, structures: Structures, reaches: Tensor) -> Tensor:
        odds, truth = batch.log_odds(structures), batch.membership(structures)
        sdm = batch.distances(structures, self.reach)
        reach, probabilities = (
            per_channel(reaches, sdm),
            batch.probabilities(structures, masked=False),
        )
        return surface_cross_entropy(odds, truth, sdm, reach, batch.valid, probabilities)


class _SummedCrossEntropy(torch.autograd.Function):
    """Autograd would make seven temporary volumes of this, and keep three. This keeps one."""

    @staticmethod
    def forward(
        odds: Tensor, truth: Tensor, weight: Tensor, probabilities: Tensor, given: Tensor
    ) -> Tensor:
        return softplus(odds).addcmul_(odds, truth, value=-1).mul_(weight).flatten(2).sum(2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, by_sums: Tensor) -> tuple[Tensor | None, ...]:
        weight, probabilities, truth = ctx.saved_tensors
        slope = torch.add(probabilities, truth, alpha=-1).mul_(weight)
        return (
            slope.mul_(by_sums.view(*by_sums.shape, *[1] * (slope.ndim - 2))),
            None,
            None,
            None,
            None,
        )
