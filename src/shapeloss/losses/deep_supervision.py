"""One loss over a network's outputs at several depths."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shapeloss.core.module import CheckedModule
from shapeloss.core.tensors import plain
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss
from shapeloss.losses.distance_head import TwoHeadedOutput
from shapeloss.losses.shape import ShapeLoss


class DeepSupervision(CheckedModule):
    """A weighted sum of `loss` over outputs at several depths, finest first.

    It takes a list of outputs, as from nnU-Net and MONAI's `SegResNetDS`; outputs stacked as
    `(B, depths, C, *S)`, as from MONAI's `DynUNet`; and one output, as all give in evaluation. The
    target is a list too, or one tensor, which is shrunk to each output by nearest neighbours.

    A `ShapeLoss` acts whole on the finest output, and with its base alone on the others.

    Args:
        loss: Any loss. Keywords of a call, such as `spacing`, reach it at the finest depth.
        weights: One per depth, used as given. By default they halve with depth and sum to 1.
        spatial_dims: 2 or 3, for the shapes in which a 2D stack looks like one 3D output. A
            `ShapeLoss` knows it.

    Example:
        >>> criterion = DeepSupervision(DiceCrossEntropyLoss())
        >>> criterion([torch.zeros(1, 2, 8, 8), torch.zeros(1, 2, 4, 4)], torch.ones(1, 8, 8))
        tensor(1.0265)
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        weights: Sequence[float] | None = None,
        *,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__()
        self.weights = None if weights is None else [float(weight) for weight in weights]
        if self.weights is not None and not (min(self.weights, default=0) >= 0 < sum(self.weights)):
            raise ValueError(f"weights must be 0 or more, and not all 0, but are {self.weights}.")
        self.loss, self.spatial_dims = loss, spatial_dims
        self.coarse_loss = loss
        if isinstance(loss, ShapeLoss):
            self.spatial_dims = loss.spatial_dims
            default = DiceCrossEntropyLoss(ignore_index=loss.ignore_index)
            self.coarse_loss = default if loss.base is None else loss.base

    def forward(self, output: Any, target: Tensor | Sequence[Tensor], **options: Any) -> Tensor:
        """The weighted sum."""
        logits = output.logits if isinstance(output, TwoHeadedOutput) else output
        levels = self._split(logits, target if isinstance(target, Tensor) else target[0])
        if isinstance(target, Tensor):
            targets = [target, *(_shrink(target, level) for level in levels[1:])]
        else:
            targets = list(target)
        finest = levels[0]
        if isinstance(output, TwoHeadedOutput):
            finest = TwoHeadedOutput(finest, output.sdm)
        if len(levels) == 1:
            return self.loss(finest, targets[0], **options)

        halving = [2.0**-depth for depth in range(len(levels))]
        weights = self.weights or [weight / sum(halving) for weight in halving]
        if not len(weights) == len(targets) == len(levels):
            raise ValueError(
                f"There are {len(levels)} outputs, but {len(targets)} targets and {len(weights)} "
                "weights. Give one of each per depth."
            )
        total = weights[0] * self.loss(finest, targets[0], **options)
        for weight, level, truth in zip(weights[1:], levels[1:], targets[1:], strict=True):
            total = total + weight * self.coarse_loss(level, truth)
        return total

    def _split(self, logits: Any, target: Tensor) -> list[Any]:
        if not isinstance(logits, Tensor):
            return list(logits)
        if self.spatial_dims is not None:
            stacked = logits.ndim == self.spatial_dims + 3
        elif logits.ndim == 5 and target.shape[1:] == logits.shape[2:]:
            raise ValueError(
                f"An output of shape {tuple(logits.shape)} with a target of {tuple(target.shape)} "
                "may be one 3D output or a stack of 2D ones. Pass spatial_dims to DeepSupervision."
            )
        else:
            stacked = logits.ndim == 6 or logits.ndim == 5 > target.ndim
        return list(logits.unbind(1)) if stacked else [logits]


def _shrink(target: Tensor, logits: Tensor) -> Tensor:
    """Nearest neighbours, by indexing, which keeps every label and every type as it is."""
    target = plain(target)
    for axis in range(2 - logits.ndim, 0):
        fine, coarse = target.shape[axis], logits.shape[axis]
        if fine != coarse:
            centres = (2 * torch.arange(coarse, device=target.device) + 1) * fine // (2 * coarse)
            target = target.index_select(axis, centres)
    return target
