"""Homoscedastic uncertainty weighting."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.module import Module, snapshot
from shapeloss._utils.tensors import autocast_off, average, to_float32
from shapeloss.losses._checkpoints import Signature
from shapeloss.losses._migrations import migrate_variances

Terms: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor]

# Training calls without an optimiser step, far beyond any gradient accumulation.
_PATIENCE = 100


class UncertaintyWeighting(Module):
    """Balances any loss terms, by a variance for each.

    Kendall, Gal and Cipolla, "Multi-task learning using uncertainty to weigh losses" (2018), as in
    Boussaid et al., eq. 6:

        Σ Lᵢ / σᵢ² + log σᵢ²

    It takes `N` terms that are not negative: a dict or a list, whose entries are averaged if they
    are no scalars; or a tensor `(N,)` or `(B, N)`. The total may be negative, so log and select on
    the plain terms. The variances stay equal across DDP ranks without a wrapper.

    Args:
        num_terms: The terms' names, or their number.
        mode: `"learnable"` is the paper's: add `self.parameters()` to the optimiser. `"running"`
            has no parameters. In training mode with gradients enabled, it sets `σᵢ²` to a running
            mean of `Lᵢ`, which is eq. 6's optimum.
        floor: Added to every `σᵢ²`, since eq. 6 has no minimum for a term that is 0. It bounds
            the weights, by default at 10,000.
        momentum: The share of each call in the running means; by default they span 50 calls.

    Attributes:
        names: The terms' names, or `None`.
        log_variances: `log(σᵢ² - floor)`. If learnable, it is the one parameter.
        synchronize: Whether to average over the ranks of `torch.distributed`. Turn it off if they
            train different networks.

    Examples:
        >>> weighting = UncertaintyWeighting(["seg", "sdm"], mode="running")
        >>> total = weighting({"seg": torch.tensor(0.5), "sdm": torch.tensor(4.0)})
        >>> weighting.weights.round(decimals=2)
        tensor([2.0000, 0.2500])
    """

    log_variances: Tensor
    history: Tensor

    def __init__(
        self,
        num_terms: Sequence[str] | int,
        *,
        mode: Literal["learnable", "running"] = "learnable",
        floor: float = 1e-4,
        momentum: float = 0.02,
    ) -> None:
        super().__init__()
        self.names = _read_names(num_terms)
        count = len(num_terms) if isinstance(num_terms, Sequence) else num_terms
        if mode not in ("learnable", "running"):
            raise ValueError(f"mode must be 'learnable' or 'running', but is {mode!r}.")
        if not (count >= 1 and 0 < floor < 1 and 0 < momentum <= 1):
            raise ValueError(
                "num_terms must be at least 1, floor in (0, 1) and momentum in (0, 1], "
                f"but they are {count}, {floor} and {momentum}."
            )
        self.mode, self.floor, self.momentum, self.synchronize = mode, floor, momentum, True
        self.signature = self.names and Signature(terms=self.names)
        start = torch.full((count,), math.log1p(-floor))
        if mode == "learnable":
            self.log_variances = nn.Parameter(start)
        else:
            self.register_state("log_variances", start)
            # How full each running mean is, so that the first values are not dragged towards 1.
            self.register_state("history", torch.zeros(count))
        self._calls = 0

    @property
    def weights(self) -> Tensor:
        """The weights `1 / σᵢ²`, detached, in the order of the terms."""
        return 1 / self._variances().detach()

    def forward(self, terms: Terms, used: Tensor | None = None) -> Tensor:
        """The calibrated sum of `terms`.

        Args:
            terms: As above.
            used: Booleans `(N,)`, or `(B, N)` beside such terms. A term that no sample uses
                drops out, logarithm and all.
        """
        return self.calibrate(terms, used).sum()

    def calibrate(self, terms: Terms, used: Tensor | None = None) -> Tensor:
        """Like `forward`, but returns the `N` calibrated terms."""
        terms, count = self._stack(terms), len(self.log_variances)
        used = torch.ones_like(terms, dtype=torch.bool) if used is None else used
        if terms.ndim not in (1, 2) or terms.shape[-1] != count or used.shape != terms.shape:
            raise ValueError(
                f"terms and used must both have the shape ({count},) or (B, {count}), "
                f"but have {tuple(terms.shape)} and {tuple(used.shape)}."
            )
        self.move_to(terms)
        with autocast_off(terms.device):
            means, counts = average(terms.reshape(-1, count), used.reshape(-1, count))
            passed = deferred_check(
                ~(means < -self.floor), Problem.NEGATIVE_TERM, means, self._fault
            )
            return self.calibrate_means(means * passed, counts)

    def calibrate_means(self, means: Tensor, counts: Tensor) -> Tensor:
        """The same, from the terms' means `(N,)` over `counts` samples. It checks nothing."""
        shared_means, present = means.detach(), counts > 0
        anywhere = present
        if self.training and torch.is_grad_enabled():
            if self.synchronize and dist.is_available() and dist.is_initialized():
                shared_means, anywhere = _average_over_ranks(shared_means, counts)
            if self.mode == "running":
                self._adapt(shared_means, anywhere)
            elif not torch.compiler.is_compiling():
                self._warn_if_never_stepped()

        variances = self._variances().to(means.dtype)
        # The network's gradient comes from this rank's terms; the variances' from all ranks'.
        fixed = snapshot(variances.detach())
        local = torch.addcdiv(fixed.log() * present, means, fixed)
        if self.mode == "running":
            return local
        shared = (shared_means / variances + variances.log()) * anywhere
        return local + (shared - shared.detach())

    def extra_repr(self) -> str:
        """The terms, and the options that were set."""
        terms = str(list(self.names) if self.names else len(self.log_variances))
        return ", ".join(filter(None, [terms, super().extra_repr()]))

    def _stack(self, terms: Terms) -> Tensor:
        if isinstance(terms, Tensor):
            return to_float32(terms)
        if isinstance(terms, Mapping):
            if set(terms) != set(self.names or ()):
                raise ValueError(
                    f"The terms are named {list(terms)}, but this weighting has the names "
                    f"{self.names}. Build it as UncertaintyWeighting({list(terms)})."
                )
            terms = [terms[name] for name in self.names or ()]
        if not all([isinstance(term, Tensor) for term in terms]):
            raise TypeError(f"Each term must be a tensor, but they are {terms!r:.80}.")
        return torch.stack([to_float32(term).mean() for term in terms])

    def _variances(self) -> Tensor:
        return self.log_variances.exp() + self.floor

    @torch.no_grad()
    def _adapt(self, means: Tensor, present: Tensor) -> None:
        # One overflow or one bad batch must not poison the weights for good.
        usable, history = present & (means < math.inf), self.history
        history.addcmul_(1 - history, usable, value=self.momentum)
        mean = self.log_variances.exp().lerp_(means.to(history.dtype), self.momentum / history)
        self.log_variances.copy_(
            torch.where(usable, mean.clamp_(min=1e-30).log_(), self.log_variances)
        )

    def _warn_if_never_stepped(self) -> None:
        self._calls += 1
        gradient = self.log_variances.grad
        # This waits for the device, but only once in a run.
        waiting = self._calls == _PATIENCE and gradient is not None and gradient.any()
        if waiting and (self.log_variances == math.log1p(-self.floor)).all():
            warnings.warn(
                "The uncertainty weights are learnable, but no optimiser updates them. Add the "
                "criterion's parameters() to the optimiser, or use the 'running' mode.",
                stacklevel=2,
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if self.signature:
            self.signature.verify(state_dict, prefix + "signature.")
        migrate_variances(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _read_names(terms: Sequence[str] | int) -> tuple[str, ...] | None:
    if not isinstance(terms, Sequence):
        return None
    if isinstance(terms, str) or len({n for n in terms if isinstance(n, str)}) != len(terms):
        raise ValueError(f"The terms' names must be a list of distinct strings, not {terms!r}.")
    return tuple(terms)


def _average_over_ranks(means: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The means over every rank's samples, and whether any had one."""
    totals = torch.stack([means * counts, counts.to(means.dtype)])
    dist.all_reduce(totals)
    return totals[0] / totals[1].clamp(min=1), totals[1] > 0
