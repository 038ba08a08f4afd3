"""What every backend takes, and the layout of the table that it gives."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_LOGIT = 1e30
"""Stands in for an infinite logit, whose product with a target of 0 would be NaN."""

OVERLAP, ENTROPY, BACKGROUND_ENTROPY, ERROR, BACKGROUND_ERROR, MOMENTS = range(6)
"""The table's columns. From `MOMENTS` on come those of the prediction, then the target's."""


class Inputs(NamedTuple):
    """One pass. Nothing here is checked.

    Attributes:
        logits: `(B, C, *S)`, of any floating type and in any memory layout.
        target: Labels `(B, 1, *S)` in `uint8` or `int32`; or, shaped like the logits, floats from 0
            to 1. Ignored voxels hold 0.
        valid: Booleans `(B, 1 or C, *S)`, false where ignored; or `None`.
        weight: `(1 or B, 1 or C, *S)`, in the type of the sums; or `None`, which leaves the two
            columns of errors at 0.
        sigmoid: Whether each channel has a probability of its own. Channel 0 is then label 1.
        smoothing: The share of the target that the cross-entropies spread over all classes.
        squared: Whether `weight` multiplies the squared error, and not the cross-entropy.
        moments: Whether to take the moments up to the second order, and not only the volumes.
            It needs 2 or 3 spatial axes.
        slots: For each channel, its place among those whose probabilities are returned too, or
            -1: `(C,)` in `int64`. `None` returns none.
        kept: How many of those places there are.
    """

    logits: Tensor
    target: Tensor
    valid: Tensor | None = None
    weight: Tensor | None = None
    sigmoid: bool = False
    smoothing: float = 0.0
    squared: bool = False
    moments: bool = False
    slots: Tensor | None = None
    kept: int = 0


def moment_side(inputs: Inputs) -> int:
    """The side of the matrix of moments, `Σ p u uᵀ` with `u = (1, *position)`, or `u = (1,)`."""
    return inputs.logits.ndim - 1 if inputs.moments else 1


def allocate(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Room for the table `(B, C, columns)`, and for the probabilities `(B, kept, *S)`."""
    logits = inputs.logits
    dtype = torch.promote_types(logits.dtype, torch.float32)
    table = (*logits.shape[:2], MOMENTS + 2 * moment_side(inputs) ** 2)
    probabilities = (logits.shape[0], inputs.kept, *logits.shape[2:])
    return logits.new_empty(table, dtype=dtype), logits.new_empty(probabilities, dtype=dtype)
