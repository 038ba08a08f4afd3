"""Targets in every layout and type that users hold them in, read into one form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, ValueChecks
from shapeloss._utils.logits import count_classes
from shapeloss._utils.tensors import is_readable, strip_metadata


class Target(NamedTuple):
    """A checked target.

    Attributes:
        values: Integer labels `(B, 1, *S)`, or float probabilities shaped like the logits.
            Ignored voxels hold 0.
        valid: Booleans `(B, 1, *S)`, false where ignored; `None` if known to be all true.
    """

    values: Tensor
    valid: Tensor | None

    def membership(self, classes: Sequence[int]) -> Tensor:
        """How far each voxel `(B, 1, *S)` belongs to `classes`: booleans, or floats if soft."""
        if not self.values.is_floating_point():
            member = self.values == classes[0]
            for label in classes[1:]:
                member = member | (self.values == label)
            return member
        if self.values.shape[1] == 1:
            return self.values
        return torch.stack([self.values[:, label] for label in classes], 1).sum(1, keepdim=True)


def read_target(target: Tensor, logits: Tensor, ignore_index: int, checks: ValueChecks) -> Target:
    """Read labels `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like `logits`."""
    if not isinstance(target, Tensor):
        raise TypeError(f"The target must be one tensor, but is a {type(target).__name__}.")
    if ignore_index is None:
        raise TypeError("ignore_index must be a label, not None. To ignore nothing, leave it out.")
    if target.device != logits.device:
        raise ValueError(
            f"The logits are on {logits.device} but the target is on {target.device}. Move it."
        )
    target = strip_metadata(target)
    batch, channels, *size = logits.shape
    if target.shape == logits.shape and (channels > 1 or target.is_floating_point()):
        return _read_probabilities(target.to(logits.dtype), ignore_index, checks)
    if target.shape == (batch, *size):
        target = target.unsqueeze(1)
    if target.shape != (batch, 1, *size):
        raise ValueError(
            f"For logits of shape {tuple(logits.shape)} the target must be labels of shape "
            f"{(batch, *size)} or {(batch, 1, *size)}, or probabilities shaped like the logits, "
            f"but has the shape {tuple(target.shape)}."
        )
    return _read_labels(target, count_classes(logits), ignore_index, checks)


def _read_labels(labels: Tensor, classes: int, ignore_index: int, checks: ValueChecks) -> Target:
    if labels.is_floating_point():
        labels = labels.detach().float().round()
    elif labels.dtype == torch.bool:
        labels = labels.to(torch.uint8)
    elif labels.dtype in (torch.uint16, torch.uint32, torch.uint64):
        labels = labels.long()  # torch stores these types, but hardly computes in them
    # A narrow type wraps what it is compared with: in uint8, -100 equals 156.
    narrow = labels.element_size() < 4
    if not 0 <= ignore_index < classes and _surely_within(labels, classes - 1):
        widen = labels.is_floating_point() or (narrow and classes > 127)
        return Target(labels.int() if widen else labels, None)
    labels = labels.int() if narrow else labels
    valid = labels != ignore_index
    if is_readable(labels) and _surely_within(kept := labels * valid, classes - 1):
        return Target(kept.int() if kept.is_floating_point() else kept, valid)
    in_range = (labels >= 0) & (labels < classes)
    checks.require(in_range | ~valid, Problem.LABEL, labels, classes - 1)
    return Target(torch.where(in_range & valid, labels, 0).int(), valid)


def _read_probabilities(values: Tensor, ignore_index: int, checks: ValueChecks) -> Target:
    # Interpolation and softmax overshoot by a rounding error.
    ceiling = 1 + 1e-5
    if ignore_index not in (0, 1) and _surely_within(values, ceiling):
        return Target(values, None)
    if ignore_index in (0, 1) and values.shape[1] > 1:
        valid = values.argmax(1, keepdim=True) != ignore_index
    else:
        valid = (values != ignore_index).all(1, keepdim=True)
    in_range = (values >= 1 - ceiling) & (values <= ceiling)
    checks.require(in_range | ~valid, Problem.PROBABILITY, values)
    return Target(torch.where(in_range & valid, values, 0.0), valid)


def _surely_within(values: Tensor, highest: float) -> bool:
    """One pass that, on the CPU, spares clean targets all further checks and masks."""
    if not is_readable(values) or values.numel() == 0:
        return False
    low, high = values.aminmax()
    return low.item() >= 0 and high.item() <= highest
