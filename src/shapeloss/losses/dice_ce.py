"""Dice + cross-entropy, the usual segmentation loss and the default base of `ShapeLoss`."""

from typing import Any

import torch
from torch import Tensor

from shapeloss.losses._batch import Batch, Request
from shapeloss.losses._classes import (
    Weights,
    keep_weights,
    mean_over_voxels,
    read_smoothing,
    weigh_classes,
)
from shapeloss.losses._term import Measured, SegmentationLoss

SMOOTH = 1e-5  # as in MONAI and nnU-Net


class DiceCrossEntropyLoss(SegmentationLoss):
    """Soft Dice plus cross-entropy, as in nnU-Net (Isensee et al., Nature Methods 18, 2021).

    With `ε = 1e-5`, and the first mean over the samples and the foreground classes,

        mean (1 - (2 Σ min(p, y) + ε) / (Σ p + Σ y + ε)) + mean CE(p, y)

    For labels, `min(p, y)` is the usual `p y`. For soft targets it keeps the minimum at `p = y`.
    Ignored voxels, and samples that have no other, count in neither term.

    It takes logits `(B, C, *S)`, and labels `(B, *S)` or `(B, 1, *S)` or probabilities.

    Args:
        class_weights: One for each class, the background's first; so with a sigmoid, one more
            than there are channels. As in MONAI, they multiply both terms.
        batch_dice: Whether the sums run over the whole batch, and not over each sample.
        include_background: Whether Dice covers a softmax's channel 0 too.
        label_smoothing: The share of the cross-entropy's target that is spread over all classes.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> DiceCrossEntropyLoss()(torch.zeros(1, 2, 4, 4), torch.ones(1, 4, 4))  # 1/3 + ln 2
        tensor(1.0265)
    """

    class_weights: Tensor | None = None

    def __init__(
        self,
        *,
        class_weights: Weights | None = None,
        batch_dice: bool = False,
        include_background: bool = False,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(ignore_index=ignore_index, sigmoid=sigmoid)
        self.batch_dice, self.include_background = batch_dice, include_background
        self.label_smoothing = read_smoothing(label_smoothing)
        if class_weights is not None:
            self.register_state("class_weights", keep_weights(class_weights))

    def request(self, batch: Batch) -> Request:
        """The plain sums."""
        return Request(self.label_smoothing)

    def compute(self, batch: Batch) -> Measured:
        """The loss of the whole batch."""
        sums, weights = batch.sums(self.request(batch)), self.class_weights
        entropy = weigh_classes(sums.entropy, sums.background_entropy, weights, batch).sum()

        volumes = (sums.predicted + sums.truth)[..., 0, 0]
        table = torch.stack([sums.overlap, volumes, batch.voxels.expand_as(volumes)])
        table = table if batch.sigmoid or self.include_background else table[:, :, 1:]
        overlap, volumes, voxels = self.pool(table) if self.batch_dice else table
        dice = (volumes - 2 * overlap) / (volumes + SMOOTH)
        if weights is not None:
            dice = dice * weights[-dice.shape[1] :].to(dice.dtype)
        dice = dice.sum() / (voxels > 0).sum().clamp(min=1)
        return Measured(dice + mean_over_voxels(entropy, sums, weights, batch), batch.seen)

    def pool(self, sums: Tensor) -> Tensor:
        """For `batch_dice`: add the sums `(3, B, C)` over the samples."""
        return sums.sum(1, keepdim=True)


def dice_cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """`DiceCrossEntropyLoss` as a function, with the same options.

    Examples:
        >>> dice_cross_entropy(torch.zeros(1, 1, 4, 4), torch.ones(1, 4, 4))
        tensor(1.0265)
    """
    return DiceCrossEntropyLoss(**options)(logits, target)
