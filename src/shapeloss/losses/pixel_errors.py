"""The error `(B, 1, *S)` of each pixel, before any weighting by place.

Two classes need only one channel of log-odds, and that saving pays for the weighting.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.logits import log_odds
from shapeloss.geometry.sampling import per_sample
from shapeloss.losses.targets import Target


def cross_entropy(logits: Tensor, target: Target, class_weights: Tensor | None) -> Tensor:
    """`-Σ_c w_c y_c log p_c`."""
    values = target.values
    if values.is_floating_point():
        if logits.shape[1] > 1:
            if class_weights is not None:
                values = values * _along_channels(class_weights, values)
            return -(values * logits.log_softmax(1)).sum(1, keepdim=True)
        if class_weights is None:
            return F.binary_cross_entropy_with_logits(logits, values, reduction="none")
        background, foreground = (1 - values) * class_weights[0], values * class_weights[1]
        return (background + foreground) * _softplus(logits) - foreground * logits
    if logits.shape[1] <= 2:
        towards_a_miss = values.to(logits.dtype).mul_(-2).add_(1)
        errors = _softplus(log_odds(logits, (1,)) * towards_a_miss)
    else:
        errors = -logits.log_softmax(1).gather(1, values.long())
    return errors if class_weights is None else errors * weight_of_class(target, class_weights)


def squared_error(logits: Tensor, target: Target, class_weights: Tensor | None) -> Tensor:
    """`mean_c (p_c - y_c)²`, times the weight of the pixel's true class."""
    values = target.values
    hard = not values.is_floating_point()
    if logits.shape[1] == 1 or (logits.shape[1] == 2 and hard):
        predicted = log_odds(logits, (1,)).sigmoid()
        errors = F.mse_loss(predicted, values.to(logits.dtype), reduction="none")
    else:
        if hard:
            values = torch.zeros_like(logits).scatter_(1, values.long(), 1.0)
        errors = F.mse_loss(logits.softmax(1), values, reduction="none")
        errors = errors.sum(1, keepdim=True) / logits.shape[1]
    return errors if class_weights is None else errors * weight_of_class(target, class_weights)


def summed_cross_entropy(odds: Tensor, truth: Tensor, weight: Tensor, error: Tensor) -> Tensor:
    """`Σ weight · cross-entropy` of each sample, `(B,)`, given its slope `error = p - truth`."""
    return _SummedCrossEntropy.apply(odds, truth, weight, error)


class _SummedCrossEntropy(torch.autograd.Function):
    """Autograd would make seven temporary volumes of this, and here there are two."""

    @staticmethod
    def forward(odds: Tensor, truth: Tensor, weight: Tensor, error: Tensor) -> Tensor:
        return _softplus(odds).addcmul_(odds, truth, value=-1).mul_(weight).flatten(1).sum(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, by_sum: Tensor) -> tuple[Tensor | None, ...]:
        weight, error = ctx.saved_tensors
        return (weight * error).mul_(per_sample(by_sum, error)), None, None, None


def weight_of_class(target: Target, class_weights: Tensor) -> Tensor:
    """`Σ_c w_c y_c`: the weight of each pixel's true class."""
    values = target.values
    if not values.is_floating_point():
        return class_weights[values.long()]
    if values.shape[1] == 1:
        return torch.lerp(class_weights[0], class_weights[1], values)
    return (values * _along_channels(class_weights, values)).sum(1, keepdim=True)


def _softplus(values: Tensor) -> Tensor:
    return F.softplus(values, threshold=40)  # the usual 20 is exact only in float32


def _along_channels(per_class: Tensor, like: Tensor) -> Tensor:
    return per_class.reshape(-1, *[1] * (like.ndim - 2))
