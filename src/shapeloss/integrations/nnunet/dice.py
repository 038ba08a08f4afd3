"""nnU-Net's Dice + cross-entropy, from the pass over the logits that the shape terms share."""

from typing import Any

from nnunetv2.utilities.ddp_allgather import AllGatherGrad
from torch import Tensor

from shapeloss.losses._batch import Batch
from shapeloss.losses._classes import mean_over_voxels, weigh_classes
from shapeloss.losses._term import Measured
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss


class StockDiceCrossEntropy(DiceCrossEntropyLoss):
    """`DiceCrossEntropyLoss` with nnU-Net's conventions, so that it has nnU-Net's value.

    Args:
        ddp: Whether batch Dice covers the samples of all ranks.
        has_ignore_label: Whether the data set has one.
        options: For `DiceCrossEntropyLoss`.
    """

    def __init__(self, *, ddp: bool, has_ignore_label: bool, **options: Any) -> None:
        super().__init__(**options)
        self.ddp, self.has_ignore_label = ddp, has_ignore_label

    def compute(self, batch: Batch) -> Measured:
        """Cross-entropy minus Dice, where ours adds 1 - Dice."""
        total = super().compute(batch).values
        if not self.has_ignore_label:
            return Measured(total - 1)
        sums = batch.sums(self.request(batch))
        entropy = weigh_classes(sums.entropy, sums.background_entropy, None, batch).sum()
        entropy = mean_over_voxels(entropy, sums, None, batch)
        # With an ignore label, nnU-Net gives a sample without any other label a perfect Dice,
        # and sums the regions' cross-entropies instead of averaging them.
        seen = 1 if self.batch_dice or batch.seen is None else batch.seen.to(total.dtype).mean()
        regions = len(batch.classes) if batch.sigmoid else 1
        return Measured(seen * (total - entropy) + regions * entropy - 1)

    def pool(self, sums: Tensor) -> Tensor:
        """Add over the samples, and then over the ranks."""
        own = super().pool(sums)
        return AllGatherGrad.apply(own).sum(0) if self.ddp else own
