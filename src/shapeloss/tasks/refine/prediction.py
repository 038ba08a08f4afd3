"""A prediction in the form that the user has it, which `refine` reads and changes in place."""

from functools import reduce
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.tensors import to_float32
from shapeloss.geometry.components import Box
from shapeloss.inputs.kinds import holds_label_maps, holds_probabilities
from shapeloss.inputs.labels import read_label_maps

Voxels = tuple[np.ndarray, ...]

# Logits beyond this size bar a class. Up to it, float32 keeps their differences to three decimals.
_LARGEST_LOGIT = 1e4
# A probability of 0 counts as this, which float32 can still tell from 0 after `1 - p`.
_LEAST_PROBABILITY = 1e-7


class Prediction(Protocol):
    """One case.

    Attributes:
        labels: The class of each voxel, kept up to date.
        finite: Whether it is free of NaN.
    """

    labels: np.ndarray
    finite: bool

    def logits(self, where: Box | Voxels, classes: list[int]) -> Tensor:
        """The logits of `classes` at these voxels, then the highest other one, on the CPU."""

    def write(self, voxels: Voxels, classes: list[int], offsets: Tensor) -> None:
        """Add `offsets` `(len(classes), V)` to the logits of `V` voxels."""


class Labels:
    """A label map `(*S)`: logits that are equally sure of every voxel."""

    finite = True

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels

    def logits(self, where: Box | Voxels, classes: list[int]) -> Tensor:
        chosen = np.stack([self.labels[where] == label for label in classes])
        return torch.from_numpy(np.concatenate([chosen, ~chosen.any(0, keepdims=True)])).float()

    def write(self, voxels: Voxels, classes: list[int], offsets: Tensor) -> None:
        winners = (self.logits(voxels, classes)[:-1] + offsets).argmax(0)
        self.labels[voxels] = np.take(classes, winners)


class Scores:
    """Logits or probabilities `(C, *S)`, on any device. One channel means sigmoid."""

    def __init__(self, values: Tensor, labels: np.ndarray, *, probabilities: bool) -> None:
        self.values, self.labels, self.probabilities = values, labels, probabilities
        self.finite = not values.amax().isnan()

    def logits(self, where: Box | Voxels, classes: list[int]) -> Tensor:
        logits = self._read(where)
        others = [logits[label] for label in range(len(logits)) if label not in classes]
        rest = reduce(torch.maximum, others, torch.full_like(logits[0], -_LARGEST_LOGIT))
        rows = torch.stack([*(logits[label] for label in classes), rest])
        return rows.cpu().float().clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    def write(self, voxels: Voxels, classes: list[int], offsets: Tensor) -> None:
        logits = self._read(voxels)
        # The offsets were made for the bounded logits, and would not move an infinite one.
        moved = logits[classes].clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT) + offsets.to(logits)
        logits[classes] = moved - (moved.amax(0) - _LARGEST_LOGIT).clamp(min=0)
        self.labels[voxels] = logits.argmax(0).cpu().numpy()
        if self.probabilities:
            logits = logits.softmax(0)
        elif len(self.values) == 1:
            logits = logits - logits[:1]
        self.values[_every_channel(voxels)] = logits[-len(self.values) :]

    def _read(self, where: Box | Voxels) -> Tensor:
        values = self.values[_every_channel(where)]
        if len(values) == 1:
            values = torch.cat([1 - values if self.probabilities else 0 * values.sign(), values])
        if self.probabilities:
            return values.clamp(min=_LEAST_PROBABILITY).log()
        # Bounding huge logits would tie the winner with its rivals. A shift keeps their order.
        highest = values.amax(0).nan_to_num()
        huge = highest.abs() > _LARGEST_LOGIT
        return values - highest * huge if huge.any() else values


def read_predictions(prediction: Tensor, dims: int) -> tuple[Tensor, list[Prediction], int | None]:
    """Return a copy to correct, its cases, and the number of classes if it is no label map."""
    channels = prediction.shape[-dims - 1] if prediction.ndim > dims else 1
    if prediction.is_floating_point() and prediction.ndim not in (dims, dims + 1, dims + 2):
        raise ValueError(
            f"This is a {dims}D model, so a prediction must have the shape (B, C, *S) or (C, *S) "
            f"with {dims} spatial axes, but has {tuple(prediction.shape)}."
        )
    if holds_label_maps(prediction, dims):
        labels = read_label_maps(prediction, dims, "prediction").copy(order="K")
        return torch.from_numpy(labels), [Labels(case) for case in labels], None
    given = to_float32(prediction).reshape(-1, channels, *prediction.shape[-dims:])
    kinds = [holds_probabilities(case) for case in given]
    maps = [_argmax(case, 0.5 * kind) for case, kind in zip(given, kinds, strict=True)]
    copy = given.clone()
    cases = zip(copy, maps, kinds, strict=True)
    return copy, [Scores(v, m, probabilities=kind) for v, m, kind in cases], max(channels, 2)


def _every_channel(where: Box | Voxels) -> tuple[Any, ...]:
    return (slice(None), *where)


def _argmax(values: Tensor, threshold: float) -> np.ndarray:
    """Channel by channel, which on a CPU is several times as fast as `argmax`, and far smaller."""
    if len(values) == 1:
        return (values[0] > threshold).byte().cpu().numpy()
    best = values[0].clone()
    labels = torch.zeros_like(best, dtype=torch.uint8 if len(values) <= 256 else torch.int32)
    for label in range(1, len(values)):
        labels.masked_fill_(values[label] > best, label)
        torch.maximum(best, values[label], out=best)
    return labels.cpu().numpy()
