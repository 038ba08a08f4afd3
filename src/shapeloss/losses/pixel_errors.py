"""The error `(B, 1, *S)` of each pixel, before any weighting by place.

Two classes need only one channel of log-odds, which is what makes the amplified losses cost less
than torch's plain ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.core.logits import log_odds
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
        errors = _softplus(_log_odds_of_a_miss(logits, values))
    else:
        errors = -logits.log_softmax(1).gather(1, values.long())
    return errors if class_weights is None else errors * weight_of_class(target, class_weights)


def squared_error(logits: Tensor, target: Target, class_weights: Tensor | None) -> Tensor:
    """`mean_c (p_c - y_c)²`, times the weight of the pixel's true class."""
    values = target.values
    if not values.is_floating_point() and logits.shape[1] <= 2:
        miss = _log_odds_of_a_miss(logits, values).sigmoid()
        errors = miss * miss
    else:
        if not values.is_floating_point():
            values = torch.zeros_like(logits).scatter_(1, values.long(), 1.0)
        predicted = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        errors = F.mse_loss(predicted, values, reduction="none")
        if logits.shape[1] > 1:
            errors = errors.sum(1, keepdim=True) / logits.shape[1]
    return errors if class_weights is None else errors * weight_of_class(target, class_weights)


def weight_of_class(target: Target, class_weights: Tensor) -> Tensor:
    """`Σ_c w_c y_c`: the weight of each pixel's true class."""
    values = target.values
    if not values.is_floating_point():
        return class_weights[values.long()]
    if values.shape[1] == 1:
        return torch.lerp(class_weights[0], class_weights[1], values)
    return (values * _along_channels(class_weights, values)).sum(1, keepdim=True)


def _log_odds_of_a_miss(logits: Tensor, labels: Tensor) -> Tensor:
    return log_odds(logits, (1,)) * labels.to(logits.dtype).mul_(-2).add_(1)


def _softplus(values: Tensor) -> Tensor:
    return F.softplus(values, threshold=40)  # the usual 20 is exact only in float32


def _along_channels(per_class: Tensor, like: Tensor) -> Tensor:
    return per_class.reshape(-1, *[1] * (like.ndim - 2))
