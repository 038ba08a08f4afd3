"""What every segmentation loss and every term of a composite has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from shapeloss._utils.logits import read_logits
from shapeloss._utils.module import Module
from shapeloss._utils.spacing import Spacing, hold_spacing
from shapeloss._utils.tensors import autocast_off, average
from shapeloss.losses.batch import Batch, TwoHeadedOutput


class Measured(NamedTuple):
    """What a term finds in a batch.

    Attributes:
        values: One scalar, or `(B, N)` for each sample and each of the term's `names`.
        used: Booleans that broadcast to `values`: which of them count. `None` means all.
    """

    values: Tensor
    used: Tensor | None = None

    def spread(self, rows: int) -> tuple[Tensor, Tensor]:
        """Both, as `(rows, N)`."""
        values = self.values.expand(rows, -1 if self.values.ndim else 1)
        if self.used is None:
            return values, torch.ones_like(values, dtype=torch.bool)
        return values, self.used.expand_as(values)


class SegmentationLoss(Module):
    """The base of every loss on logits and labels. A subclass writes `compute`.

    It then works alone, and as a term of `CompositeLoss`, where it shares one `Batch` with others.

    Args:
        spacing: `(D,)` or `(B, D)`. By default that of the shape model's fit, or else 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Attributes:
        names: One for each value that `compute` gives. In one, `{}` stands for the term's name.
        reach: The distance up to which it reads the target's SDM.
        spatial_dims: 2 or 3, if it takes only one of them.

    Examples:
        >>> class VolumeError(SegmentationLoss):
        ...     def compute(self, batch):
        ...         return Measured(batch.mean(batch.errors(batch.classes)).abs(), batch.seen)
        >>> VolumeError()(torch.zeros(1, 2, 4, 4), torch.ones(1, 4, 4))
        tensor(0.5000)
    """

    names: tuple[str, ...] = ("{}",)
    reach = 0.0
    spatial_dims: int | None = None
    _own_forward = True

    def __init_subclass__(cls) -> None:
        if changed := {"forward", "compute", "evaluate"} & vars(cls).keys():
            cls._own_forward = changed != {"forward"}

    def __init__(
        self, *, spacing: Spacing | None = None, ignore_index: int = -100, sigmoid: bool = False
    ) -> None:
        super().__init__()
        self.spacing, self.ignore_index, self.sigmoid = hold_spacing(spacing), ignore_index, sigmoid

    def forward(
        self, logits: Tensor | TwoHeadedOutput, labels: Tensor, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The loss, a scalar.

        Args:
            logits: `(B, C, *S)`, or a `TwoHeadedOutput`.
            labels: `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like the logits.
            spacing: In place of the constructor's.
        """
        batch = self.read(logits, labels, spacing)
        return batch.checked(self.total(batch))

    def coarse(
        self, logits: Tensor, labels: Tensor, zoom: Sequence[float], spacing: Spacing | None = None
    ) -> Tensor:
        """For `DeepSupervision`: the loss of an output whose voxels are `zoom` times as large."""
        if not shares_batch(self):
            return self(logits, labels)
        batch = self.read(logits, labels, spacing, zoom)
        return batch.checked(self.coarse_total(batch))

    def total(self, batch: Batch) -> Tensor:
        """The loss of a batch that has been read."""
        measured = self.evaluate(batch)
        if measured.values.ndim == 0:
            return measured.values
        return self.combine(average(*measured.spread(len(measured.values)))[0])

    def coarse_total(self, batch: Batch) -> Tensor:
        """The same of a coarse output. A loss with state must not advance it here."""
        return self.total(batch)

    def compute(self, batch: Batch) -> Measured:
        """The term's values on a batch that is not empty. Autocast is off."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(batch).")

    def combine(self, values: Tensor) -> Tensor:
        """One scalar from the `(N,)` values, linearly: by default their mean."""
        return values.mean()

    def read(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        spacing: Spacing | None = None,
        zoom: Sequence[float] | None = None,
    ) -> Batch:
        """Check a call's input, and follow it to its device."""
        logits = output.logits if isinstance(output, TwoHeadedOutput) else output
        self.follow(logits if isinstance(logits, Tensor) else read_logits(logits))
        if self.spatial_dims not in (None, logits.ndim - 2):
            raise ValueError(
                f"The shape model is {self.spatial_dims}D, so logits must be (B, C, *S) with "
                f"{self.spatial_dims} spatial axes, but have the shape {tuple(logits.shape)}. "
                "For outputs stacked by depth, wrap the loss in DeepSupervision."
            )
        return Batch(
            output,
            labels,
            spacing=self.default_spacing() if spacing is None else spacing,
            ignore_index=self.ignore_index,
            sigmoid=self.sigmoid,
            reach=self.reach,
            zoom=zoom,
            record=self._fault,
        )

    def default_spacing(self) -> Spacing | None:
        """The spacing of a call that gives none."""
        return self.spacing

    def evaluate(self, batch: Batch) -> Measured:
        """`compute`, of any batch."""
        if batch.logits.numel() == 0:  # stay in the graph, or DDP would wait for a gradient
            zero = batch.logits.sum() + (0 if batch.sdm is None else batch.sdm.sum())
            return Measured(zero.expand(1, len(self.names)), self.idle(batch).used)
        with autocast_off(batch.logits.device):
            measured = self.compute(batch)
        shape, rows, count = measured.values.shape, len(batch.logits), len(self.names)
        if len(shape) and shape not in ((rows, count), (1, count)):
            raise ValueError(
                f"{type(self).__name__}.compute must give a scalar, or a value for each sample and "
                f"each of its names, {(rows, count)}, but gave the shape {tuple(shape)}."
            )
        return measured

    def idle(self, batch: Batch) -> Measured:
        """Zeros that do not count."""
        zeros = batch.logits.new_zeros(1, len(self.names))
        return Measured(zeros, zeros.bool())

    def without_head(self, batch: Batch) -> Measured:
        """For a term that needs a predicted SDM: plain logits are normal only in validation."""
        if self.learning:
            raise ValueError(
                f"{type(self).__name__} needs a predicted SDM, but the network gave plain logits. "
                "Wrap it in WithDistanceHead, or return a TwoHeadedOutput."
            )
        return self.idle(batch)

    @property
    def learning(self) -> bool:
        """Whether this call trains. Only then does any state move."""
        return self.training and torch.is_grad_enabled()


def shares_batch(loss: Any) -> TypeGuard[SegmentationLoss]:
    """Whether `evaluate` gives what a call would: not so if a subclass changed only `forward`."""
    return isinstance(loss, SegmentationLoss) and loss._own_forward


def advance_ramp(steps: Tensor, length: int, learning: bool) -> Tensor | float:
    """Count a training call in `steps`, and return how far a ramp of `length` calls has risen."""
    if learning:
        steps.add_(1)
    return (steps / length).clamp(max=1) if length else 1.0
