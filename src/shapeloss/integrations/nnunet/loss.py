"""A `ShapeLoss` on nnU-Net's outputs and targets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off
from shapeloss.integrations.nnunet.labels import Labelling
from shapeloss.losses._batch import Batch, TwoHeadedOutput
from shapeloss.losses.shape import ShapeLoss


class SupervisedShapeLoss(Module):
    """The whole `ShapeLoss` at the finest depth, and its base at the others.

    Without gradients it is the base at every depth, so `val_loss` compares with a stock training's.

    Args:
        shape: A loss with a base, and with the `labelling`'s options.
        weights: One for each depth. As in nnU-Net, a depth of weight 0 is skipped.
        labelling: The data set's.
    """

    def __init__(self, shape: ShapeLoss, weights: Sequence[float], labelling: Labelling) -> None:
        super().__init__()
        self.shape, self.weights, self.labelling = shape, list(map(float, weights)), labelling

    def forward(self, output: Any, target: Tensor | list[Tensor]) -> Tensor:
        """The weighted sum over the depths."""
        logits, sdm = output if isinstance(output, TwoHeadedOutput) else (output, None)
        depths = zip(self.weights, _listed(logits), _listed(target), strict=True)
        parts = [
            weight * (self._base(level, truth) if depth else self._finest(level, sdm, truth))
            for depth, (weight, level, truth) in enumerate(depths)
            if weight
        ]
        return torch.stack(parts).sum()

    def _base(self, logits: Tensor, target: Tensor) -> Tensor:
        assert self.shape.base is not None
        return self.shape.base(logits, self.labelling.read(target))

    def _finest(self, logits: Tensor, sdm: Tensor | None, target: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self._base(logits, target)
        output = logits if sdm is None else TwoHeadedOutput(logits, sdm)
        batch = self.shape.read(output, self.labelling.read(target))
        self._find_organs(batch, self.labelling.padding(target))
        total = self.shape.evaluate(batch).total
        return batch.checked(total)

    def _find_organs(self, batch: Batch, padding: Tensor | None) -> None:
        """Judge the organs with the padding hidden, since one that meets it may go on beyond.

        The batch keeps the result for the features. To the pass over the logits, which comes
        later, the padding is background again, as it is to nnU-Net.
        """
        encoder, valid = self.shape.encoder, batch.valid
        if encoder is None or padding is None:
            return
        batch.valid = ~padding if valid is None else valid & ~padding
        with autocast_off(batch.raw.device):
            encoder.targets(batch, encoder.organs.by_model(batch))
        batch.valid = valid


def _listed(depths: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [depths] if isinstance(depths, Tensor) else depths
