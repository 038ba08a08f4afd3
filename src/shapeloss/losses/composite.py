"""A weighted sum of named terms, which can be calibrated and faded in."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing, hold_spacing
from shapeloss.losses._batch import Batch, Request, merge_requests
from shapeloss.losses._checkpoints import FORMAT, ModelSignature, Signature
from shapeloss.losses._coverage import Coverage
from shapeloss.losses._migrations import migrate_terms
from shapeloss.losses._organs import common_spacing
from shapeloss.losses._term import Loss, Measured, SegmentationLoss, advance_ramp
from shapeloss.losses.shape_feature import ShapeFeatureLoss
from shapeloss.losses.uncertainty import UncertaintyWeighting

Calibration: TypeAlias = Literal["running", "learnable"] | None


class CompositeLoss(SegmentationLoss):
    """A sum of any terms, calibrated as in Boussaid et al., eq. 5 and 6, if asked.

        base + ramp · Σ weight · term

    It takes what its terms take: logits `(B, C, *S)` or a `TwoHeadedOutput`, and labels or
    probabilities. The library's terms share one reading of the target and one pass over the logits.
    Any other loss gets the logits and the labels as they were passed. The ramp and the calibration
    move only in training mode with gradients enabled, and are part of the `state_dict`.

    Args:
        terms: Losses by name. Each returns a scalar.
        weights: By name; 1 for a term that is not named.
        base: A loss that is neither calibrated nor faded in. Coarse outputs get only this.
        calibration: Replaces each value `L` by `L / σ² + log σ²`; see `UncertaintyWeighting`. The
            loss may then be negative, so choose checkpoints by `terms["total"]`.
        anchor: If a `ShapeFeatureLoss` reads a second head, the weight of its `hinge`, which is
            added like the base. The features alone do not tie a map's zero level to the image.
        ramp_steps: The training calls over which the terms fade in.
        spacing: For all terms. By default that of the terms, which must then agree.
        ignore_index: Likewise, but the base may have its own.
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
    _latest_anchor: Tensor
    _latest: Tensor  # the last call's base, and then its values

    def __init__(
        self,
        terms: Mapping[str, Loss],
        *,
        weights: Mapping[str, float] | None = None,
        base: Loss | None = None,
        calibration: Calibration = None,
        anchor: float = 1.0,
        ramp_steps: int = 0,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        _check_arguments(terms, weights or {}, calibration, anchor, ramp_steps)
        parts = [_as_term(term) for term in terms.values()]
        bases = [] if base is None else [_as_term(base)]
        members = bases + parts
        super().__init__(
            spacing=_agree("spacing", hold_spacing(spacing), None, members),
            ignore_index=_agree("ignore_index", ignore_index, -100, parts),
            sigmoid=_agree("sigmoid", sigmoid, False, members),
        )
        if calibration and any(isinstance(p, CompositeLoss) and p.weighting for p in parts):
            raise ValueError(
                "A term is calibrated already. Make it the base, or calibrate only once."
            )
        self.spatial_dims = _agree("spatial_dims", None, None, members)
        self.reach = max(member.reach for member in members)
        self.takes_weight_map = any(member.takes_weight_map for member in members)
        self.weights = {group: float((weights or {}).get(group, 1)) for group in terms}
        self.groups, self.calibration, self.ramp_steps = tuple(terms), calibration, ramp_steps
        self._parts, self._bases = parts, bases
        self.anchor, self._anchored = anchor, False
        self._features = [part for part in parts if isinstance(part, ShapeFeatureLoss)]
        self._widths = [len(_columns(part)) for part in parts]
        self.names = _name_values(self.groups, parts)

        norms = [getattr(part, "norm", None) for part in parts]
        self.signature = calibration and Signature(format=FORMAT, terms=self.names, norms=norms)
        self.base, self.parts = base, nn.ModuleList(parts)
        self.weighting = calibration and UncertaintyWeighting(len(self.names), mode=calibration)
        self.register_state("steps", torch.zeros((), dtype=torch.long))
        self.register_state("_latest", torch.zeros(1 + len(self.names)).float(), saved=False)
        self.register_state("_latest_anchor", torch.zeros(()).float(), saved=False)

    def request(self, batch: Batch) -> Request:
        """What all terms need, as far as one pass can give it."""
        request = Request()
        for member in self._bases + ([] if batch.coarse else self._parts):
            if member.ignore_index in (-100, batch.ignore_index):
                request = merge_requests(request, member.request(batch))
        return request

    def compute(self, batch: Batch) -> Tensor:
        """The sum."""
        if batch.coarse and self.base is None:
            raise ValueError(
                "Coarse outputs get a CompositeLoss's base alone, but this one has none. "
                "Pass one, such as base=DiceCrossEntropyLoss()."
            )
        base = self._bases[0].evaluate(batch).total if self._bases else self._latest.new_zeros(())
        if batch.coarse:
            return base
        results = [part.evaluate(batch) for part in self._parts]
        means = torch.cat([result.means for result in results])
        if self.weighting:
            batch.require(~(means < -self.weighting.floor), Problem.NEGATIVE_TERM, means)
        values = batch.checked(torch.cat([base[None], means]))
        self._latest.copy_(values.detach())
        if self.weighting:
            counts = torch.cat([result.counts for result in results])
            means = self.weighting.calibrate_means(values[1:], counts)
        ramp = advance_ramp(self.steps, self.ramp_steps, self.learning)
        total = base + ramp * self._weighted_sum(self._by_group(means))
        self._anchored = batch.sdm is not None and len(self._features) > 0 and self.anchor > 0
        if not self._anchored or batch.raw.numel() == 0:
            return total
        hinge = self._features[0].hinge(batch)  # all of them read the same maps
        self._latest_anchor.copy_(hinge.detach())
        return total + self.anchor * hinge

    def default_spacing(self) -> Spacing | None:
        """The constructor's spacing, or else that of the shape models' fit."""
        if self.spacing is not None or self.organs is not None:
            return super().default_spacing()
        spacings = [member.default_spacing() for member in self._parts + self._bases]
        spacings = [spacing for spacing in spacings if spacing is not None]
        return common_spacing(spacings) if spacings else None

    @property
    def terms(self) -> dict[str, Tensor]:
        """The last call's plain values by name, detached; 0 for one that no sample used.

        `"total"` is `"base"` plus each term times its weight. It has no ramp and no calibration in
        it, so it can be compared from epoch to epoch.
        """
        values = self._plain_values()
        return self._totals(values) | dict(zip(self.names, values[1:].unbind(), strict=True))

    @property
    def terms_by_group(self) -> dict[str, Tensor]:
        """Like `terms`, but one value for each term, however many structures and modes it has."""
        values = self._plain_values()
        return self._totals(values) | self._by_group(values[1:])

    @property
    def term_weights(self) -> dict[str, Tensor]:
        """Each value's calibrated weight `1 / σ²` by name, detached."""
        weights = self.weighting.weights if self.weighting else torch.ones_like(self._latest[1:])
        return dict(zip(self.names, weights.unbind(), strict=True))

    def coverage(self, *, reset: bool = False) -> dict[str, float]:
        """`ShapeFeatureLoss.coverage` of the terms; empty if none looks for whole organs."""
        counters = [module for module in self.modules() if isinstance(module, Coverage)]
        return {name: share for one in counters for name, share in one.shares(reset).items()}

    def _measure(self, batch: Batch) -> Measured:
        """The terms see to empty batches and autocast themselves."""
        return Measured(self.compute(batch))

    def _by_group(self, values: Tensor) -> dict[str, Tensor]:
        rows = zip(self.groups, self._parts, values.split(self._widths), strict=True)
        return {group: part.combine(own) for group, part, own in rows}

    def _weighted_sum(self, groups: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weights[name] * value for name, value in groups.items()]).sum()

    def _plain_values(self) -> Tensor:
        """`_latest`, less the ramp and the calibration of any composite among the members."""
        members = zip(
            [self.base, *self._parts], self._latest.split([1, *self._widths]), strict=True
        )
        return torch.cat(
            [m.terms["total"][None] if isinstance(m, CompositeLoss) else own for m, own in members]
        )

    def _totals(self, values: Tensor) -> dict[str, Tensor]:
        total = values[0] + self._weighted_sum(self._by_group(values[1:]))
        totals = {"total": total} if self.base is None else {"total": total, "base": values[0]}
        return totals | ({"anchor": self._latest_anchor.clone()} if self._anchored else {})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        migrate_terms(self, state_dict, prefix)
        if self.signature:  # before any state changes
            self.signature.verify(state_dict, prefix + "signature.")
        for name, module in self.named_modules():
            if isinstance(module, ModelSignature):
                module.verify(state_dict, f"{prefix}{name}.")
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _Plain(SegmentationLoss):
    """Any other loss as a term. It runs under the caller's autocast, as it would alone."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, output: Any, labels: Tensor, **options: Any) -> Tensor:
        return self.loss(output, labels)


def _as_term(loss: Loss) -> SegmentationLoss:
    return loss if isinstance(loss, SegmentationLoss) else _Plain(loss)


def _columns(part: SegmentationLoss) -> tuple[str, ...]:
    """The names of the values that a term hands over. A composite hands over only its sum."""
    return ("{}",) if isinstance(part, CompositeLoss) else part.names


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


def check_weights(weights: Mapping[str, float], names: tuple[str, ...]) -> None:
    """Refuse a weight of something else than `names`, or one that is negative or not finite."""
    for name, weight in weights.items():
        if name not in names or not 0 <= weight < math.inf:
            raise ValueError(
                f"weights maps any of {names} to a finite weight of 0 or more, "
                f"but holds {name!r}: {weight}."
            )


def _check_arguments(
    terms: Mapping[str, Loss],
    weights: Mapping[str, float],
    calibration: Any,
    anchor: float,
    ramp_steps: int,
) -> None:
    if not (isinstance(terms, Mapping) and terms and all(map(callable, terms.values()))):
        raise TypeError(f"terms must map at least one name to a loss, but is {terms!r:.60}.")
    if not all(isinstance(name, str) and name not in ("total", "base") for name in terms):
        raise ValueError(f"Name the terms by strings other than 'total' and 'base': {list(terms)}.")
    check_weights(weights, tuple(terms))
    if calibration not in ("learnable", "running", None):
        raise ValueError(
            f"calibration must be None, 'learnable' or 'running', but is {calibration!r}."
        )
    if not 0 <= anchor < math.inf:
        raise ValueError(f"anchor must be a finite weight of 0 or more, but is {anchor}.")
    if ramp_steps < 0:
        raise ValueError(f"ramp_steps must be 0 or more, but is {ramp_steps}.")
