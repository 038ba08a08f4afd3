"""A weighted sum of named terms, which can be calibrated and faded in."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor, nn

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing, hold_spacing
from shapeloss._utils.tensors import autocast_off, average, to_float32
from shapeloss.losses.base import Measured, SegmentationLoss, advance_ramp, shares_batch
from shapeloss.losses.batch import Batch, TwoHeadedOutput
from shapeloss.losses.checkpoints import Signature
from shapeloss.losses.uncertainty import UncertaintyWeighting

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Calibration: TypeAlias = Literal["running", "learnable"] | None


class CompositeLoss(SegmentationLoss):
    """`base + ramp · Σ weight · term`, over any terms.

    The library's terms share one reading of the target, and one distance map of each structure. Any
    other loss gets the logits and the labels as they were passed. The ramp and the calibration move
    only in training mode with gradients enabled, and are part of the `state_dict`.

    Args:
        terms: Losses by name. Each returns a scalar.
        weights: By name; 1 for a term that is not named.
        base: A loss that is neither calibrated nor faded in.
        calibration: Replaces each value `L` by `L / σ² + log σ²`; see `UncertaintyWeighting`. The
            loss may then be negative, so choose checkpoints by `terms["total"]`.
        ramp_steps: The training calls over which the terms fade in.
        spacing: For all terms. By default that of the terms, which must then agree.
        ignore_index: Likewise.
        sigmoid: Likewise.

    Examples:
        >>> import shapeloss as sl
        >>> terms = {"dice": sl.DiceCrossEntropyLoss(), "small": lambda logits, _: logits.mean()}
        >>> criterion = CompositeLoss(terms, weights={"small": 0.1})
        >>> criterion(torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4))
        tensor(1.1265)
        >>> criterion.terms
        {'total': tensor(1.1265), 'dice': tensor(1.0265), 'small': tensor(1.)}
    """

    weighting: UncertaintyWeighting | None
    steps: Tensor
    _importance: Tensor
    _latest: Tensor

    def __init__(
        self,
        terms: Mapping[str, Loss],
        *,
        weights: Mapping[str, float] | None = None,
        base: Loss | None = None,
        calibration: Calibration = None,
        ramp_steps: int = 0,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        weights = dict(weights or {})
        _check_arguments(terms, weights, calibration, ramp_steps)
        own = [loss for loss in (base, *terms.values()) if isinstance(loss, SegmentationLoss)]
        super().__init__(
            spacing=_agree("spacing", hold_spacing(spacing), None, own),
            ignore_index=_agree(
                "ignore_index", ignore_index, -100, [t for t in own if t is not base]
            ),
            sigmoid=_agree("sigmoid", sigmoid, False, own),
        )
        self.spatial_dims = _agree("spatial_dims", None, None, own)
        self.reach = max((loss.reach for loss in own), default=0.0)
        self.groups, self.ramp_steps = tuple(terms), ramp_steps
        self._parts = [self._as_term(term) for term in terms.values()]
        self._bases = [] if base is None else [self._as_term(base)]
        self.names = _name_values(self.groups, self._parts)

        norms = [getattr(part, "norm", None) for part in self._parts]
        self.signature = calibration and Signature(terms=self.names, norms=norms)
        self.base, self.parts = base, nn.ModuleList(self._parts)
        count = len(self.names)
        starts = accumulate((len(_columns(part)) for part in self._parts), initial=2)
        columns = [*zip([1], self._bases, strict=False), *zip(starts, self._parts, strict=False)]
        self._nested = [(n, loss) for n, loss in columns if isinstance(loss, CompositeLoss)]
        if calibration and any(n > 1 and inner.weighting for n, inner in self._nested):
            raise ValueError(
                "A term is calibrated already. Make it the base, or calibrate only once."
            )
        self.weighting = calibration and UncertaintyWeighting(count, mode=calibration)
        importance = [
            weights.get(group, 1.0) * _shares(part)
            for group, part in zip(self.groups, self._parts, strict=True)
        ]
        self.register_state("steps", torch.zeros((), dtype=torch.long))
        self.register_state("_importance", torch.cat(importance), saved=False)
        self.register_state("_latest", torch.zeros(2 + count, dtype=torch.float32), saved=False)

    def forward(
        self, output: Tensor | TwoHeadedOutput, labels: Tensor, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The loss, a scalar.

        Args:
            output: Logits `(B, C, *S)`, or a `TwoHeadedOutput`.
            labels: `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like the logits.
            spacing: `(D,)` or `(B, D)`, in place of the constructor's.
        """
        return self.evaluate(self.read(output, labels, spacing)).values

    def evaluate(self, batch: Batch) -> Measured:
        """The loss of a batch that has been read."""
        rows = max(len(batch.logits), 1)
        measured = [part.evaluate(batch).spread(rows) for part in self._parts]
        base = batch.logits.new_zeros(()) if self.base is None else self._bases[0].total(batch)
        with autocast_off(batch.logits.device):
            values, used = (torch.cat(columns, 1) for columns in zip(*measured, strict=True))
            means, counts = average(values, used)
            if self.weighting:
                batch.require(~(means < -self.weighting.floor), Problem.NEGATIVE_TERM, means)
            means, base = batch.checked(means), batch.checked(base)
            calibrated = self.weighting.calibrate_means(means, counts) if self.weighting else means
            with torch.no_grad():
                self._log(base, means)
            ramp = advance_ramp(self.steps, self.ramp_steps, self.learning)
            return Measured(base + ramp * (calibrated * self._importance).sum())

    def coarse_total(self, batch: Batch) -> Tensor:
        """Coarse outputs get the base alone."""
        if self.base is None:
            raise ValueError(
                "Coarse outputs get a CompositeLoss's base alone, but this one has none. "
                "Pass one, such as base=DiceCrossEntropyLoss()."
            )
        return self._bases[0].coarse_total(batch)

    def default_spacing(self) -> Spacing | None:
        """The constructor's spacing, or else that of the shape models' fit."""
        spacing = self.spacing
        for part in self._parts + self._bases:
            spacing = spacing or part.default_spacing()
        return spacing

    @property
    def terms(self) -> dict[str, Tensor]:
        """The last call's plain values by name, detached; 0 for one that no sample used.

        `"total"` is `"base"` plus each term times its weight. It has no ramp and no calibration in
        it, so it can be compared from epoch to epoch.
        """
        values = self._latest[2:].clone().unbind()
        return self._totals() | dict(zip(self.names, values, strict=True))

    @property
    def terms_by_group(self) -> dict[str, Tensor]:
        """Like `terms`, but one value for each term, however many structures and modes it has."""
        values = self._latest[2:].split([len(_columns(part)) for part in self._parts])
        return self._totals() | {
            group: part.combine(own)
            for group, part, own in zip(self.groups, self._parts, values, strict=True)
        }

    @property
    def term_weights(self) -> dict[str, Tensor]:
        """Each value's calibrated weight `1 / σ²` by name, detached."""
        weights = self.weighting.weights if self.weighting else torch.ones_like(self._importance)
        return dict(zip(self.names, weights.unbind(), strict=True))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        for name, module in self.named_modules():
            if isinstance(module, Signature):
                module.verify(state_dict, f"{prefix}{name}.")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _as_term(self, loss: Loss) -> SegmentationLoss:
        """A base may ignore another label than the terms do. It then reads the target itself."""
        shared = shares_batch(loss) and loss.ignore_index in (-100, self.ignore_index)
        return cast(SegmentationLoss, loss) if shared else _Plain(loss)

    def _log(self, base: Tensor, means: Tensor) -> None:
        self._latest[1:].copy_(torch.cat([base[None], means]))
        for column, inner in self._nested:  # their own ramp and calibration stay out too
            self._latest[column].copy_(inner._latest[0])
        self._latest[0].copy_(self._latest[1] + (self._latest[2:] * self._importance).sum())

    def _totals(self) -> dict[str, Tensor]:
        total, base = self._latest[:2].clone()
        return {"total": total} if self.base is None else {"total": total, "base": base}


class _Plain(SegmentationLoss):
    """Any other loss as a term. It runs under the caller's autocast, as it would alone."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def evaluate(self, batch: Batch) -> Measured:
        value = self.loss(*batch.passed)
        if value.numel() != 1:
            raise ValueError(
                f"A base or a term must return a scalar, but one gave the shape "
                f"{tuple(value.shape)}. Build it with reduction='mean'."
            )
        return Measured(to_float32(value).reshape(()))


def _columns(part: SegmentationLoss) -> tuple[str, ...]:
    """The names of the values that a term hands over. A composite hands over only its sum."""
    return ("{}",) if isinstance(part, CompositeLoss) else part.names


def _shares(part: SegmentationLoss) -> Tensor:
    """What each of a term's values counts for in the term."""
    with torch.inference_mode(False):
        values = torch.zeros(len(_columns(part)), dtype=torch.float32, device=part._fault.device)
        return torch.autograd.functional.jacobian(part.combine, values).cpu()


def _name_values(groups: tuple[str, ...], parts: list[SegmentationLoss]) -> tuple[str, ...]:
    pairs = [
        (group, name.replace("{}", group))
        for group, part in zip(groups, parts, strict=True)
        for name in _columns(part)
    ]
    counts = Counter(name for _, name in pairs)
    return tuple(name if counts[name] == 1 else f"{group}/{name}" for group, name in pairs)


def _agree(option: str, given: Any, default: Any, losses: list[SegmentationLoss]) -> Any:
    """The one value of `option` that differs from its default, wherever it was set."""
    values = {given, *(getattr(loss, option) for loss in losses)} - {default}
    if len(values) > 1:
        raise ValueError(
            f"The terms read their input together, so they need one {option}, but have "
            f"{sorted(values, key=str)}. Set it once, on the composite."
        )
    return values.pop() if values else default


def _check_arguments(
    terms: Mapping[str, Loss], weights: dict[str, float], calibration: Any, ramp_steps: int
) -> None:
    if not (isinstance(terms, Mapping) and terms and all(map(callable, terms.values()))):
        raise TypeError(f"terms must map at least one name to a loss, but is {terms!r:.60}.")
    if not all(isinstance(name, str) and name not in ("total", "base") for name in terms):
        raise ValueError(f"Name the terms by strings other than 'total' and 'base': {list(terms)}.")
    for name, weight in weights.items():
        if name not in terms or not 0 <= weight < math.inf:
            raise ValueError(
                f"weights maps any of {tuple(terms)} to a finite weight of 0 or more, "
                f"but holds {name!r}: {weight}."
            )
    if calibration not in ("learnable", "running", None):
        raise ValueError(
            f"calibration must be None, 'learnable' or 'running', but is {calibration!r}."
        )
    if ramp_steps < 0:
        raise ValueError(f"ramp_steps must be 0 or more, but is {ramp_steps}.")
