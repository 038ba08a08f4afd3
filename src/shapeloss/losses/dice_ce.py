"""Dice + cross-entropy, the usual segmentation loss and the default base of `ShapeLoss`."""

from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.tensors import autocast_off, slabs, softplus
from shapeloss.losses.base import Measured, SegmentationLoss
from shapeloss.losses.batch import Batch

SMOOTH = 1e-5  # as in MONAI and nnU-Net


def dice_cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, sigmoid: bool = False
) -> Tensor:
    """Soft Dice loss without the background, plus the mean cross-entropy.

    The Dice loss `1 - (2 Σ p y + ε) / (Σ p + Σ y + ε)`, with `ε = 1e-5`, is taken for each sample
    and foreground class, then averaged. Ignored voxels, and samples that have no other, count in
    neither term. One channel and two give the same value.

    Args:
        logits: `(B, C, *S)`.
        target: Labels `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like `logits`.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own. Both terms are then their mean.

    Returns:
        A scalar, which is 0 if no voxel counts.

    Examples:
        >>> dice_cross_entropy(torch.zeros(1, 1, 4, 4), torch.ones(1, 4, 4))  # 1/3 + ln 2
        tensor(1.0265)
    """
    batch = Batch(logits, target, ignore_index=ignore_index, sigmoid=sigmoid)
    with autocast_off(logits.device):
        return batch.checked(_dice_cross_entropy(batch) if logits.numel() else batch.logits.sum())


class DiceCrossEntropyLoss(SegmentationLoss):
    """`dice_cross_entropy` as a module.

    Args:
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> DiceCrossEntropyLoss()(torch.zeros(1, 2, 4, 4), torch.ones(1, 4, 4))
        tensor(1.0265)
    """

    def __init__(self, *, ignore_index: int = -100, sigmoid: bool = False) -> None:
        super().__init__(ignore_index=ignore_index, sigmoid=sigmoid)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        """The loss of logits `(B, C, *S)` against labels or probabilities."""
        return super().forward(logits, target)

    def compute(self, batch: Batch) -> Measured:
        """The loss of the whole batch."""
        return Measured(_dice_cross_entropy(batch))


def _dice_cross_entropy(batch: Batch) -> Tensor:
    logits, values = batch.logits.flatten(2), batch.target.values.flatten(2)
    valid = None if batch.valid is None else batch.valid.flatten(2)
    if batch.sigmoid or len(batch.classes) == 1:
        odds = batch.log_odds(batch.classes).flatten(2)
        # Like torch, count a voxel's cross-entropy by its total probability: zero padding has none.
        mass = values.sum(1, keepdim=True) if values.shape[1] > odds.shape[1] else None
        truth = batch.truth(batch.classes).flatten(2)
        entropy, overlap, sizes = _BinarySums.apply(odds, truth, mass, valid)
        entropy = entropy / odds.shape[1]
    else:
        sums = [_softmax_sums(*slab) for slab in slabs(logits, values, valid)]
        entropy, overlap, sizes = (sum(parts[1:], parts[0]) for parts in zip(*sums, strict=True))
    dice = 1 - (2 * overlap + SMOOTH) / (sizes + SMOOTH)
    if valid is None:
        return dice.mean() + entropy / (logits.shape[0] * logits.shape[2])
    voxels = valid.sum(2)
    samples = (voxels > 0).sum()
    return dice.mean(1).sum() / samples.clamp_min(1) + entropy / voxels.sum().clamp_min(1)


def _softmax_sums(
    logits: Tensor, values: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed cross-entropy, then `Σ p y` and `Σ p + Σ y`, both `(B, C - 1)`."""
    if not values.is_floating_point():
        values = torch.zeros_like(logits).scatter_(1, values.long(), 1.0)
        values = values if valid is None else values.mul_(valid)
    log_probabilities = logits.log_softmax(1)
    predicted, truth = log_probabilities[:, 1:].exp(), values[:, 1:]
    if valid is not None:
        predicted = predicted * valid
    entropy = -(log_probabilities * values).sum()
    return entropy, (predicted * truth).sum(2), predicted.sum(2) + truth.sum(2)


class _BinarySums(torch.autograd.Function):
    """The same from log-odds. It keeps no volume of its own, and works in place where it can."""

    @staticmethod
    def forward(
        odds: Tensor, truth: Tensor, mass: Tensor | None, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        work, mass = softplus(odds), valid if mass is None else mass
        if mass is not None:
            work.mul_(mass)
        entropy = work.addcmul_(odds, truth, value=-1).sum()
        predicted = work.copy_(odds).sigmoid_()
        if valid is not None:
            predicted.mul_(valid)
        sizes = predicted.sum(2) + truth.sum(2)
        return entropy, predicted.mul_(truth).sum(2), sizes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(
        ctx: Any, by_entropy: Tensor, by_overlap: Tensor, by_sizes: Tensor
    ) -> tuple[Tensor | None, ...]:
        odds, truth, mass, valid = ctx.saved_tensors
        mass = valid if mass is None else mass
        by_overlap, by_sizes = by_overlap[..., None], by_sizes[..., None]
        predicted = odds.sigmoid()
        by_truth = by_mass = None
        if ctx.needs_input_grad[1]:
            by_truth = by_overlap * predicted + by_sizes - by_entropy * odds
        if ctx.needs_input_grad[2]:
            by_mass = by_entropy * softplus(odds)

        # p ((1 - p) (by_overlap y + by_sizes) + by_entropy mass) - by_entropy y
        slope = torch.addcmul(by_sizes, truth, by_overlap)
        if valid is not None:
            slope.mul_(valid)
        slope = torch.addcmul(slope, slope, predicted, value=-1)
        slope.add_(by_entropy if mass is None else by_entropy * mass)
        slope.mul_(predicted).addcmul_(truth, by_entropy, value=-1)
        return slope, by_truth, by_mass, None
