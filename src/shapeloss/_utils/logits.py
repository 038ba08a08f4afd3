"""Logits `(B, C, *S)`: one channel means sigmoid, more mean softmax."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.tensors import to_float32


def require_logits(logits: Tensor) -> None:
    """Check the type and the layout of `logits`."""
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"Expected one tensor of logits, but got a {type(logits).__name__}. Convert an array "
            "with torch.as_tensor. For outputs at several depths, wrap the loss in "
            "DeepSupervision; for a second head, return a TwoHeadedOutput and use ShapeLoss."
        )
    if logits.ndim < 3 or not logits.is_floating_point():
        raise ValueError(
            "logits must be floats of shape (B, C, *S), but are "
            f"{logits.dtype} of shape {tuple(logits.shape)}."
        )


def read_logits(logits: Tensor) -> Tensor:
    """Check `logits`, and return them in float32 at least."""
    require_logits(logits)
    return to_float32(logits)


def count_classes(logits: Tensor) -> int:
    """The number of classes, background included."""
    return max(logits.shape[1], 2)


def read_structure(labels: Any) -> tuple[int, ...]:
    """One label or several, of Python, NumPy or torch, as sorted Python integers."""
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    values = tuple(values) if isinstance(values, Iterable) else (values,)
    if not values or not all(isinstance(n, Integral) and int(n) >= 1 for n in values):
        raise ValueError(
            f"A structure is an integer label from 1 up, or a tuple of them, not {labels!r}."
        )
    return tuple(sorted({int(label) for label in values}))


def log_odds(logits: Tensor, classes: Sequence[int]) -> Tensor:
    """The log-odds `(B, 1, *S)` that a voxel belongs to one of `classes`."""
    if logits.shape[1] == 1:
        return logits
    channels = logits.split(1, dim=1)
    inside = [channel for index, channel in enumerate(channels) if index in classes]
    outside = [channel for index, channel in enumerate(channels) if index not in classes]
    return _pool(inside) - _pool(outside)


def one_against_rest(logits: Tensor) -> Tensor:
    """The log-odds of every channel of a softmax, at a cost that is linear in their number."""
    highest, winner = logits.max(1, keepdim=True)
    others = logits.scatter(1, winner, -torch.inf)
    rest = others.logsumexp(1, keepdim=True)
    # Only the winner's probability can be so near 1 that 1 - p loses its precision.
    total = torch.logaddexp(highest, rest)
    odds = logits - total - (others - total).exp().neg().log1p()
    return odds.scatter(1, winner, highest - rest)


def _pool(channels: list[Tensor]) -> Tensor:
    return channels[0] if len(channels) == 1 else torch.cat(channels, 1).logsumexp(1, keepdim=True)
