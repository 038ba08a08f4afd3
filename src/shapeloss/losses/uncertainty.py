"""Homoscedastic uncertainty weighting (Boussaid et al., eq. 6)."""

import math
import warnings
from collections.abc import Sequence
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shapeloss._utils.checks import Problem, gate
from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off, average, to_float32

# Training calls without an optimiser step, far beyond any gradient accumulation.
_PATIENCE = 100


class UncertaintyWeighting(Module):
    """Balances any loss terms: `Σ Lᵢ / σᵢ² + log σᵢ²`.

    The variances change only in training mode with gradients enabled, and stay equal across DDP
    ranks without a wrapper. The total may be negative, so log and select on the plain terms.

    Args:
        num_terms: How many terms there are.
        mode: `"learnable"` is the paper's: add `self.parameters()` to the optimiser. `"running"`
            has no parameters: it sets `σᵢ²` to a running mean of `Lᵢ`, which is eq. 6's optimum.
        floor: Added to every `σᵢ²`, since eq. 6 has no minimum for a term that is 0. It bounds
            the weights, by default at 10,000.
        momentum: The share of each call in the running means; by default they span 50 calls.

    Attributes:
        log_variances: `log(σᵢ² - floor)`, as of the last training call.
        nudge: The learnable mode's parameter. Each training call moves what the optimiser has added
            to it into `log_variances`, which leaves weight decay nothing to shrink.
        synchronize: Whether to average over the ranks of `torch.distributed`. Turn it off if they
            train different networks.

    Examples:
        >>> weighting = UncertaintyWeighting(2, mode="running")
        >>> total = weighting(torch.tensor([0.5, 4.0]))
        >>> weighting.weights.round(decimals=2)
        tensor([2.0000, 0.2500])
    """

    log_variances: Tensor
    history: Tensor

    def __init__(
        self,
        num_terms: int,
        *,
        mode: Literal["learnable", "running"] = "learnable",
        floor: float = 1e-4,
        momentum: float = 0.02,
    ) -> None:
        super().__init__()
        if mode not in ("learnable", "running"):
            raise ValueError(f"mode must be 'learnable' or 'running', but is {mode!r}.")
        if not (num_terms >= 1 and 0 < floor < 1 and 0 < momentum <= 1):
            raise ValueError(
                "num_terms must be at least 1, floor in (0, 1) and momentum in (0, 1], "
                f"but they are {num_terms}, {floor} and {momentum}."
            )
        self.floor, self.momentum, self.synchronize = floor, momentum, True
        self.register_state("log_variances", torch.full((num_terms,), math.log1p(-floor)))
        # How full each running mean is, so that the first values are not dragged towards 1.
        self.register_state("history", torch.zeros(num_terms))
        self.nudge = nn.Parameter(torch.zeros(num_terms)) if mode == "learnable" else None
        self._calls = 0

    @property
    def weights(self) -> Tensor:
        """The weights `1 / σᵢ²`, detached."""
        return (-self._log_variances()).exp().detach()

    def forward(self, terms: Tensor | Sequence[Tensor], used: Tensor | None = None) -> Tensor:
        """The calibrated sum of `terms`.

        Args:
            terms: `(N,)`, `N` scalars, or `(B, N)` to be averaged over the batch. Not negative.
            used: Booleans of that shape. A term that no sample uses drops out, logarithm and all.
        """
        return self.calibrate(terms, used).sum()

    def calibrate(self, terms: Tensor | Sequence[Tensor], used: Tensor | None = None) -> Tensor:
        """Like `forward`, but returns the `N` calibrated terms."""
        terms = to_float32(terms if isinstance(terms, Tensor) else torch.stack(list(terms)))
        count = len(self.log_variances)
        used = torch.ones_like(terms, dtype=torch.bool) if used is None else used
        if terms.ndim not in (1, 2) or terms.shape[-1] != count or used.shape != terms.shape:
            raise ValueError(
                f"terms and used must both have the shape ({count},) or (B, {count}), "
                f"but have {tuple(terms.shape)} and {tuple(used.shape)}."
            )
        self.follow(terms)
        with autocast_off(terms.device):
            means, counts = average(terms.reshape(-1, count), used.reshape(-1, count))
            passed = gate(~(means < -self.floor), Problem.NEGATIVE_TERM, means, self._fault)
            return self.calibrate_means(means * passed, counts)

    def calibrate_means(self, means: Tensor, counts: Tensor) -> Tensor:
        """The same, from the terms' means `(N,)` over `counts` samples. It checks nothing."""
        shared_means, present = means.detach(), counts > 0
        anywhere = present
        if self.training and torch.is_grad_enabled():
            if self.synchronize and dist.is_available() and dist.is_initialized():
                shared_means, anywhere = _average_over_ranks(shared_means, counts)
            self._adapt(shared_means, anywhere)

        log_variances = self._log_variances().to(means)
        variances = log_variances.exp()
        # The network's gradient comes from this rank's terms; the variances' from all ranks'.
        local = torch.addcdiv(log_variances.detach() * present, means, variances.detach())
        if self.nudge is None:
            return local
        shared = (shared_means / variances + log_variances) * anywhere
        return local + (shared - shared.detach())

    def _log_variances(self) -> Tensor:
        free = self.log_variances
        if self.nudge is not None:
            free = free + self.nudge.to(free)
        return torch.logaddexp(free.clone(), torch.full_like(free, math.log(self.floor)))

    @torch.no_grad()
    def _adapt(self, means: Tensor, present: Tensor) -> None:
        if self.nudge is not None:
            self._absorb(self.nudge)
            return
        # One overflow or one bad batch must not poison the weights for good.
        usable, history = present & (means < math.inf), self.history
        history.addcmul_(1 - history, usable, value=self.momentum)
        mean = self.log_variances.exp().lerp_(means.to(history.dtype), self.momentum / history)
        self.log_variances.copy_(
            torch.where(usable, mean.clamp_(min=1e-30).log_(), self.log_variances)
        )

    def _absorb(self, nudge: nn.Parameter) -> None:
        self.log_variances.add_(nudge.to(self.log_variances))
        nudge.zero_()
        if torch.compiler.is_compiling():
            return
        self._calls += 1
        # This waits for the device, but only once in a run.
        waiting = self._calls == _PATIENCE and nudge.grad is not None and nudge.grad.any()
        if waiting and (self.log_variances == math.log1p(-self.floor)).all():
            warnings.warn(
                "The uncertainty weights are learnable, but no optimiser updates them. Add the "
                "criterion's parameters() to the optimiser, or use the 'running' mode.",
                stacklevel=2,
            )


def _average_over_ranks(means: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The means over every rank's samples, and whether any had one."""
    totals = torch.stack([means * counts, counts.to(means.dtype)])
    dist.all_reduce(totals)
    return totals[0] / totals[1].clamp(min=1), totals[1] > 0
