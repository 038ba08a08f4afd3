"""nnU-Net's own loss, plus the shape terms of each structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shapeloss._utils.module import Module
from shapeloss.losses.shape import ShapeLoss
from shapeloss.shape_model.model import ShapeModel

Labels = tuple[int, ...]

_IGNORED = -100


class StockPlusShape(Module):
    """Adds the shape terms, at the finest depth, to nnU-Net's loss.

    Without gradients it is the stock loss alone, so `val_loss` compares with any other training's.
    The finest target may end in one more channel, which marks the padding around the scan.

    Args:
        stock: nnU-Net's loss, with or without its wrapper for deep supervision.
        models: One for each structure.
        regions: The labels behind each sigmoid channel, or `None` for a softmax.
        ignore_label: The dataset's. With regions, the channel after theirs marks it.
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
        self.weight = float(getattr(stock, "weight_factors", [1])[0])
        by_class = {regions.index(key) + 1 if regions else key: m for key, m in models.items()}
        self.shape = ShapeLoss(by_class, base=False, sigmoid=bool(regions), **options)

    def forward(self, output: Tensor | list[Tensor], target: Tensor | list[Tensor]) -> Tensor:
        """The loss of nnU-Net's outputs and targets."""
        finest = target if isinstance(target, Tensor) else target[0]
        channels = len(self.regions) + (self.ignore_label is not None) if self.regions else 1
        truth = finest[:, :channels]
        total = self.stock(output, truth if isinstance(target, Tensor) else [truth, *target[1:]])
        if not torch.is_grad_enabled():
            return total
        # An organ may go on under ignored voxels and beyond the scan, so there it counts as cut.
        own = len(self.regions) if self.regions else 1
        hidden = finest[:, own:].bool().any(1, keepdim=True)
        if not self.regions and self.ignore_label is not None:
            hidden = hidden | (truth == self.ignore_label)
        labels = finest[:, :own].to(torch.int16).masked_fill(hidden, _IGNORED)
        logits = output if isinstance(output, Tensor) else output[0]
        return total + self.weight * self.shape(logits, labels)

    def coverage(self) -> dict[Labels, dict[str, float]]:
        """Each structure's `ShapeLoss.coverage` since the last call."""
        shares = self.shape.coverage(reset=True).items()
        return {
            labels: {k.removeprefix(prefix): v for k, v in shares if k.startswith(prefix)}
            for labels, prefix in zip(self.structures, self.shape.organs.prefixes, strict=True)
        }
