"""One loss over a network's outputs at several depths."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import as_integers, is_readable, strip_metadata
from shapeloss.losses._batch import TwoHeadedOutput


class DeepSupervision(Module):
    """A weighted sum of `loss` over outputs at several depths, finest first.

    It takes a list of outputs, as from nnU-Net and MONAI's `SegResNetDS`; outputs stacked as
    `(B, depths, C, *S)`, as from MONAI's `DynUNet`; and one output, as all give in evaluation. The
    target is a list too, or one tensor, which is shrunk to each output by nearest neighbours. A
    coarse voxel is ignored only if all of its voxels are, so sparse labels reach every depth.

    The library's losses measure a coarse output at its own, larger spacing. A `CompositeLoss`,
    such as `ShapeLoss`, acts whole on the finest output, and with its base alone on the others.

    Args:
        loss: Any loss. Keywords of a call reach it at the finest depth. `spacing` and
            `weight_map` reach the library's losses at every depth.
        weights: One per depth, used as given. By default they halve with depth and sum to 1.
        spatial_dims: 2 or 3, for the shapes in which a 2D stack looks like one 3D output. A
            `ShapeLoss` knows it.

    Examples:
        >>> from shapeloss import DiceCrossEntropyLoss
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
        if self.weights is not None and not (
            any(self.weights) and all(0 <= weight < math.inf for weight in self.weights)
        ):
            raise ValueError(
                f"weights must be finite, 0 or more, and not all 0, but are {self.weights}."
            )
        if spatial_dims not in (None, 2, 3):
            raise ValueError(f"spatial_dims must be 2 or 3, but is {spatial_dims}.")
        self.loss, self.spatial_dims = loss, getattr(loss, "spatial_dims", None) or spatial_dims

    def forward(self, output: Any, target: Tensor | Sequence[Tensor], **options: Any) -> Tensor:
        """The weighted sum."""
        logits = output.logits if isinstance(output, TwoHeadedOutput) else output
        levels = self._split(logits, target if isinstance(target, Tensor) else target[0])
        sizes = [math.prod(level.shape[2:]) for level in levels]
        if sizes[0] < max(sizes):
            raise ValueError(
                f"The finest output must come first, but they have {sizes} voxels. Reverse them."
            )
        if isinstance(target, Tensor):
            targets = [target, *(self._shrink(target, level) for level in levels[1:])]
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
        # A depth of weight 0 stays in the graph, or DDP would wait for its layer's gradient.
        total = weights[0] * self.loss(finest, targets[0], **options)
        for weight, level, truth in zip(weights[1:], levels[1:], targets[1:], strict=True):
            total = total + weight * self._coarse(level, truth, levels[0], options)
        return total

    def _coarse(self, logits: Tensor, target: Tensor, finest: Tensor, options: Any) -> Tensor:
        if not hasattr(self.loss, "coarse"):
            return self.loss(logits, target)
        size, spacing = tuple(finest.shape[2:]), options.get("spacing")
        return self.loss.coarse(logits, target, size, spacing, options.get("weight_map"))

    def _shrink(self, target: Tensor, logits: Tensor) -> Tensor:
        """Each coarse voxel takes its labelled voxel nearest the centre, one axis at a time."""
        target, ignored = strip_metadata(target), getattr(self.loss, "ignore_index", -100)
        # In uint8, -100 equals 156.
        dense = ignored is None or (ignored < 0 and not target.dtype.is_signed)
        dense = dense or (is_readable(target) and not (target == ignored).any())
        together = target.ndim == logits.ndim and not getattr(self.loss, "sigmoid", False)
        for axis in range(target.ndim + 2 - logits.ndim, target.ndim):
            fine, coarse = target.shape[axis], logits.shape[axis - target.ndim]
            if fine == coarse:
                continue
            order = _central_first(fine, coarse, target.device)[:, : 1 if dense else None]
            target = target.index_select(axis, order.flatten()).unflatten(axis, order.shape)
            if not dense:
                labelled = target != ignored
                labelled = labelled.all(1, keepdim=True) if together else labelled
                first = as_integers(labelled).max(axis + 1, keepdim=True).indices
                target = target.take_along_dim(first, axis + 1)
            target = target.squeeze(axis + 1)
        return target

    def _split(self, logits: Any, target: Tensor) -> list[Any]:
        if isinstance(logits, (list, tuple)) and logits:
            return list(logits)
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"Expected logits, or a list of them from fine to coarse, but got {logits!r:.60}."
            )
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


def _central_first(fine: int, coarse: int, device: torch.device) -> Tensor:
    """For each coarse voxel of an axis, its fine voxels `(coarse, n)`, from the centre outwards."""
    index = torch.arange(coarse, device=device)[:, None]
    steps = torch.arange(-(-fine // coarse) + 1, device=device)
    offsets = (steps + 1) // 2 * (1 - 2 * (steps % 2))  # 0, -1, 1, -2, ...
    centres = (2 * index + 1) * fine // (2 * coarse)
    return (centres + offsets).clamp(index * fine // coarse, ((index + 1) * fine - 1) // coarse)
