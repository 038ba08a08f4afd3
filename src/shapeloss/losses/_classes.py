"""Weights and label smoothing, which mean the same in every loss that takes them."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.tensors import as_tensor, per_channel
from shapeloss.losses._batch import Batch
from shapeloss.sums import Sums

Weights: TypeAlias = Tensor | np.ndarray | Sequence[float]


def keep_weights(weights: Weights) -> Tensor:
    """For a constructor: a checked copy, which the caller's later edits do not reach."""
    with torch.inference_mode(False):  # maps are often derived during validation
        wide = isinstance(weights, Tensor) and weights.dtype == torch.float64
        values = as_tensor(weights).detach().to(torch.float64 if wide else torch.float32, copy=True)
    deferred_check((values >= 0) & (values < math.inf), Problem.WEIGHT, values)
    return values


def read_smoothing(label_smoothing: float) -> float:
    """Refuse a share that is none."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but is {label_smoothing}.")
    return float(label_smoothing)


def weigh_classes(
    own: Tensor, background: Tensor, class_weights: Tensor | None, batch: Batch
) -> Tensor:
    """Weight values `(B, C, ...)` by their class. With a sigmoid, add the `background`'s."""
    if class_weights is None:
        return own + background if batch.sigmoid else own
    if class_weights.shape != (len(batch.classes) + 1,):
        raise ValueError(
            f"class_weights must hold {len(batch.classes) + 1} numbers, the background's first, "
            f"but has the shape {tuple(class_weights.shape)}."
        )
    weights = class_weights.to(own.dtype)
    if batch.sigmoid:
        return own * per_channel(weights[1:], own) + background * weights[0]
    return own * per_channel(weights, own)


def mean_over_voxels(
    total: Tensor, sums: Sums, class_weights: Tensor | None, batch: Batch
) -> Tensor:
    """Divide as torch does: by the weights of the voxels' true classes. 0 if no voxel counts."""
    counts = batch.voxels.expand_as(sums.overlap) if batch.sigmoid else batch.voxels
    if class_weights is not None:
        truth = sums.truth[..., 0, 0]
        counts = weigh_classes(truth, counts - truth, class_weights, batch)
    count = counts.sum()
    return total / (count + (count == 0))
