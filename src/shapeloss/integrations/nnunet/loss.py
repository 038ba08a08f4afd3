"""nnU-Net's own loss, plus the shape terms of each structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shapeloss._utils.module import CheckedModule
from shapeloss._utils.tensors import to_float32
from shapeloss.losses.shape import ShapeLoss
from shapeloss.shape_model.model import ShapeModel

Labels = tuple[int, ...]

_IGNORED = -100


class StockPlusShape(CheckedModule):
    """Adds the mean of the structures' shape terms, at the finest depth, to nnU-Net's loss.

    Without gradients it is the stock loss alone, so `val_loss` compares with any other training's.

    Args:
        stock: nnU-Net's loss, with or without its wrapper for deep supervision.
        models: One for each structure.
        regions: The labels behind each sigmoid channel, or `None` for a softmax.
        ignore_label: The dataset's. With regions, the target's last channel marks it.
        options: For `ShapeLoss`.
    """

    def __init__(
        self,
        stock: nn.Module,
        models: Mapping[Labels, ShapeModel],
        *,
        regions: Sequence[Labels] | None,
        ignore_label: int | None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.stock, self.structures = stock, list(models)
        self.regions, self.ignore_label = regions, ignore_label
        # The terms keep their balance with the base loss of the output that they act on.
        self.weight = float(getattr(stock, "weight_factors", [1])[0]) / len(models)
        ignored = _IGNORED if regions or ignore_label is None else ignore_label
        self.criteria = nn.ModuleList(
            ShapeLoss(
                model if regions else {labels: model}, base=_zero, ignore_index=ignored, **options
            )
            for labels, model in models.items()
        )

    def forward(self, output: Tensor | list[Tensor], target: Tensor | list[Tensor]) -> Tensor:
        """The loss of nnU-Net's outputs and targets."""
        total = self.stock(output, target)
        if not torch.is_grad_enabled():
            return total
        logits = to_float32(output if isinstance(output, Tensor) else output[0])
        truth = target if isinstance(target, Tensor) else target[0]
        for labels, criterion in zip(self.structures, self.criteria, strict=True):
            total = total + self.weight * criterion(*self._select(labels, logits, truth))
        return total

    def _select(self, labels: Labels, logits: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Regions overlap, so each is a task of its own, with one channel."""
        if not self.regions:
            return logits, truth
        channel = self.regions.index(labels)
        inside = truth[:, channel].to(torch.int8)
        if self.ignore_label is not None:
            inside = inside.masked_fill(truth[:, -1].bool(), _IGNORED)
        return logits[:, channel : channel + 1], inside


def _zero(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.new_zeros(())
