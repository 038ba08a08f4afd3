"""The error `(B, 1, *S)` of each pixel, and its mean under weights by place and by class.

Two classes need only one channel of log-odds, and that saving pays for the weighting.
"""

from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.tensors import per_channel, softplus
from shapeloss.losses.batch import Batch

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def cross_entropy(batch: Batch, class_weights: Tensor | None) -> Tensor:
    """`-Σ_c w_c y_c log p_c`; with a sigmoid, the mean of that over the channels."""
    logits, values = batch.logits, batch.target.values
    if not values.is_floating_point():
        if len(batch.classes) == 1:
            towards_a_miss = values.to(logits.dtype).mul_(-2).add_(1)
            errors = softplus(batch.log_odds(batch.classes) * towards_a_miss)
        else:
            errors = -logits.log_softmax(1).gather(1, values.long())
        return errors if class_weights is None else errors * _weight_of_class(batch, class_weights)
    if not batch.sigmoid:
        if class_weights is not None:
            values = values * per_channel(class_weights, values)
        return -(values * logits.log_softmax(1)).sum(1, keepdim=True)
    if class_weights is None:
        return _mean_of_channels(
            F.binary_cross_entropy_with_logits(logits, values, reduction="none")
        )
    foreground = values * per_channel(class_weights[1:], values)
    errors = _weight_of_class(batch, class_weights) * softplus(logits) - foreground * logits
    return _mean_of_channels(errors)


def squared_error(batch: Batch, class_weights: Tensor | None) -> Tensor:
    """`mean_c (p_c - y_c)²`, times the weight of the pixel's true class."""
    logits, values = batch.logits, batch.target.values
    hard = not values.is_floating_point()
    if batch.sigmoid or (hard and len(batch.classes) == 1):
        predicted, values = batch.log_odds(batch.classes).sigmoid(), values.to(logits.dtype)
    else:
        predicted = logits.softmax(1)
        values = torch.zeros_like(logits).scatter_(1, values.long(), 1.0) if hard else values
    errors = F.mse_loss(predicted, values, reduction="none")
    if class_weights is not None:
        errors = errors * _weight_of_class(batch, class_weights)
    return _mean_of_channels(errors)


def reduce(
    errors: Tensor,
    weights: Tensor,
    batch: Batch,
    class_weights: Tensor | None,
    normalize: bool,
    reduction: Reduction,
) -> Tensor:
    """Weight `errors` by place, leave out the ignored, and reduce them as torch would."""
    # `counts` is what each pixel adds to the denominator of a plain mean.
    counts = None if batch.valid is None else batch.valid.to(errors.dtype)
    if counts is not None:
        errors = errors * counts
    if class_weights is not None:
        of_class = _mean_of_channels(_weight_of_class(batch, class_weights))
        counts = of_class if counts is None else counts * of_class
    if counts is None:
        counts = weights.new_full((), errors.numel() / max(weights.numel(), 1))
    counts = counts.expand_as(weights) if counts.ndim == 0 else counts.sum_to_size(weights.shape)

    if normalize:
        weights = weights * (counts.sum() / _or_one((counts * weights).sum()))
    if reduction == "none":
        return (errors * weights).squeeze(1)
    total = (errors.sum_to_size(weights.shape) * weights).sum()
    return total if reduction == "sum" else total / _or_one(counts.sum())


def _weight_of_class(batch: Batch, class_weights: Tensor) -> Tensor:
    """`Σ_c w_c y_c`: the weight of each pixel's true class; with a sigmoid, in each channel."""
    values = batch.target.values
    if not values.is_floating_point():
        return class_weights[values.long()]
    if batch.sigmoid:
        return torch.lerp(class_weights[0], per_channel(class_weights[1:], values), values)
    return (values * per_channel(class_weights, values)).sum(1, keepdim=True)


def _mean_of_channels(values: Tensor) -> Tensor:
    return values if values.shape[1] == 1 else values.sum(1, keepdim=True) / values.shape[1]


def _or_one(denominator: Tensor) -> Tensor:
    """Make 0 / 0 be 0, with a finite gradient."""
    return torch.where(denominator > 0, denominator, 1.0)
