"""Targets in every layout and type that users hold them in, read into one form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.logits import count_classes
from shapeloss._utils.tensors import is_readable, strip_metadata
from shapeloss.inputs.labels import LABEL_TOLERANCE

Require = Callable[..., None]

# Interpolation and softmax overshoot by a rounding error; in half precision, so does a sum.
_CEILING, _CEILING_OF_SUM = 1 + 1e-5, 1.05


class Target(NamedTuple):
    """A checked target.

    Attributes:
        values: Labels `(B, 1, *S)` in `uint8` or `int32`, or float probabilities shaped like the
            logits. Ignored voxels hold 0.
        valid: Booleans `(B, 1, *S)`, false where ignored; with a sigmoid, one channel for each
            region. `None` if known to be all true.
    """

    values: Tensor
    valid: Tensor | None


def read_target(
    target: Tensor | None, logits: Tensor, ignore_index: int, sigmoid: bool, require: Require
) -> Target:
    """Read labels `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like `logits`."""
    if not isinstance(target, Tensor):
        raise TypeError(f"The target must be one tensor, but is a {type(target).__name__}.")
    if ignore_index is None:
        raise TypeError("ignore_index must be a label, not None. To ignore nothing, leave it out.")
    if target.device != logits.device:
        raise ValueError(
            f"The logits are on {logits.device} but the target is on {target.device}. Move it."
        )
    given, target = tuple(target.shape), strip_metadata(target)
    batch, channels, *size = logits.shape
    if target.shape == (batch, *size):
        target = target.unsqueeze(1)
    if target.shape == logits.shape and (channels > 1 or target.is_floating_point()):
        keeps_type = target.is_floating_point() and target.dtype != torch.float64
        values = target if keeps_type else target.to(torch.promote_types(logits.dtype, torch.float))
        return _read_probabilities(values, ignore_index, sigmoid, require)
    if sigmoid and channels > 1:
        raise ValueError(
            f"With sigmoid=True the target needs one channel per region, {tuple(logits.shape)}, "
            f"but has the shape {given}. Stack each region's mask."
        )
    if target.shape != (batch, 1, *size):
        raise ValueError(
            f"For logits of shape {tuple(logits.shape)} the target must be labels of shape "
            f"{(batch, *size)} or {(batch, 1, *size)}, or probabilities shaped like the logits, "
            f"but has the shape {given}."
        )
    return _read_labels(target.detach(), count_classes(logits), ignore_index, require)


def _read_labels(labels: Tensor, classes: int, ignore_index: int, require: Require) -> Target:
    # Torch 2.6 miscompiles bytes.
    narrow = torch.uint8 if classes < 256 and not torch.compiler.is_compiling() else torch.int32
    if labels.is_floating_point():
        given, labels = labels, labels.float().round()
        fractions = (given - labels).abs_()
        if not _surely_within(fractions, LABEL_TOLERANCE):
            require(fractions <= LABEL_TOLERANCE, Problem.FRACTION, given)
    elif labels.dtype in (torch.uint16, torch.uint32, torch.uint64):
        labels = labels.long()  # torch stores these types, but hardly computes in them
    if not 0 <= ignore_index < classes and _surely_within(labels, classes - 1):
        return Target(labels.to(narrow), None)
    # A narrow type wraps what it is compared with: in uint8, -100 equals 156.
    labels = labels.int() if labels.element_size() < 4 else labels
    valid = labels != ignore_index
    allowed = (labels.nan_to_num() if labels.is_floating_point() else labels).clamp(0, classes - 1)
    require((allowed == labels) >= valid, Problem.LABEL, labels, classes - 1)
    return Target(allowed.to(narrow) * valid, valid)


def _read_probabilities(
    values: Tensor, ignore_index: int, sigmoid: bool, require: Require
) -> Target:
    valid = None
    if ignore_index in (0, 1) or not _surely_within(values, _CEILING):
        if sigmoid:
            valid = values != ignore_index
        elif ignore_index in (0, 1):
            valid = values.argmax(1, keepdim=True) != ignore_index
        else:
            valid = (values != ignore_index).all(1, keepdim=True)
        in_range = (values >= 1 - _CEILING) & (values <= _CEILING)
        require(in_range | ~valid, Problem.PROBABILITY, values)
        values = torch.where(in_range & valid, values, 0.0)
    if not sigmoid:
        totals = values.detach().sum(1)
        require(totals <= _CEILING_OF_SUM, Problem.OVERLAP, totals)
    return Target(values, valid)


def _surely_within(values: Tensor, highest: float) -> bool:
    """One pass that, on the CPU, spares clean targets all further checks and masks."""
    if not is_readable(values) or values.numel() == 0:
        return False
    low, high = values.aminmax()
    return low.item() >= 0 and high.item() <= highest
