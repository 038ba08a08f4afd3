"""Each class's log-odds against all others, at a cost that is linear in the classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.tensors import slabs

# At most one class has a log-probability above this. For the others, 1 - p loses no precision.
_DOMINANT = -0.5


def one_against_rest(logits: Tensor) -> Tensor:
    """`log(p / (1 - p))` of a softmax over `(B, C, *S)`, without the background: `(B, C - 1, *S)`.

    Examples:
        >>> one_against_rest(torch.tensor([[0.0, 200.0, 0.0]])).round()
        tensor([[ 199., -200.]])
    """
    return _OneAgainstRest.apply(logits)


class _OneAgainstRest(torch.autograd.Function):
    """Autograd would keep four volumes for the backward pass, and this keeps none of its own."""

    @staticmethod
    def forward(logits: Tensor) -> Tensor:
        return _in_slabs(_odds, logits)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, by_odds: Tensor) -> Tensor:
        return _in_slabs(_slope, *ctx.saved_tensors, by_odds)


def _odds(logits: Tensor) -> Tensor:
    log_p, dominant, others, log_rest = _split(logits)
    log_complement = torch.where(dominant, log_rest, others.mul_(-log_rest.exp()).log1p_())
    return log_p[:, 1:] - log_complement[:, 1:]


def _slope(logits: Tensor, by_odds: Tensor) -> Tensor:
    """The slope of class k's log-odds by logit j is `(δ - p_j) / (1 - p_k)`."""
    _, dominant, others, log_rest = _split(logits)
    by_odds, rest = torch.cat([torch.zeros_like(log_rest), by_odds], 1), log_rest.exp()
    by_dominant = (by_odds * dominant).sum(1, keepdim=True)
    own = by_odds / (1 - others * rest)
    by_others = own.sum(1, keepdim=True) - by_dominant
    own = own.addcmul(others, by_others * rest + by_dominant, value=-1)
    return own.sub_(dominant * (by_others * (1 - rest)))


def _split(logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`log p`, the dominant class, the softmax of the others, and the logarithm of their share."""
    log_p = logits.log_softmax(1)
    dominant = log_p > _DOMINANT
    others = torch.where(dominant, -torch.inf, log_p)
    highest = others.detach().amax(1, keepdim=True)
    total = others.sub_(highest).exp_().sum(1, keepdim=True)
    return log_p, dominant, others / total, highest + total.log()


def _in_slabs(compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    parts = [compute(*slab) for slab in slabs(*tensors)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)
