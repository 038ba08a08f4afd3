"""The amplified-target loss (eq. 4) as one weighted mean, and its functional forms."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, ValueChecks
from shapeloss._utils.logits import count_classes, read_logits
from shapeloss._utils.tensors import autocast_off, strip_metadata
from shapeloss.geometry.weight_maps import band_weight_map, require_peak
from shapeloss.losses import pixel_errors
from shapeloss.losses.targets import Target, read_target

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Weights: TypeAlias = Tensor | np.ndarray | Sequence[float]


class Setting(NamedTuple):
    """The paper's ω, λ1 and λ2."""

    peak: float
    base_weight: float
    amplified_weight: float


class Flavour(NamedTuple):
    """A pixelwise loss, the power of W by which eq. 4 multiplies it, and its settings."""

    errors: Callable[[Tensor, Target, Tensor | None], Tensor]
    power: int
    default: Setting
    paper: Setting


# Under both defaults the centre outweighs the edge about 7 times; under the paper's MSE, 512 times.
CE = Flavour(pixel_errors.cross_entropy, 1, Setting(8.0, 1.0, 8.0), paper=Setting(8.0, 1.0, 8.0))
MSE = Flavour(pixel_errors.squared_error, 2, Setting(3.6, 1.0, 1.0), paper=Setting(32.0, 1.0, 1.0))


def amplified_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight_map: Weights | None = None,
    peak: float = CE.default.peak,
    base_weight: float = CE.default.base_weight,
    amplified_weight: float = CE.default.amplified_weight,
    class_weights: Weights | None = None,
    normalize: bool = True,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross-entropy with the pixel weight `λ1 + λ2 W`; see `AmplifiedCrossEntropyLoss`.

    Examples:
        >>> amplified_cross_entropy(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))  # ln 2
        tensor(0.6931)
    """
    setting = Setting(peak, base_weight, amplified_weight)
    options = Options(CE, setting, normalize, ignore_index, reduction)
    return amplify(logits, target, weight_map, class_weights, options, ValueChecks())


def amplified_mse(
    logits: Tensor,
    target: Tensor,
    *,
    weight_map: Weights | None = None,
    peak: float = MSE.default.peak,
    base_weight: float = MSE.default.base_weight,
    amplified_weight: float = MSE.default.amplified_weight,
    class_weights: Weights | None = None,
    normalize: bool = True,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error of the probabilities with the weight `λ1 + λ2 W²`; see `AmplifiedMSELoss`.

    Examples:
        >>> amplified_mse(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))
        tensor(0.2500)
    """
    setting = Setting(peak, base_weight, amplified_weight)
    options = Options(MSE, setting, normalize, ignore_index, reduction)
    return amplify(logits, target, weight_map, class_weights, options, ValueChecks())


class Options(NamedTuple):
    """All of an amplified loss that is not a tensor."""

    flavour: Flavour
    setting: Setting
    normalize: bool
    ignore_index: int
    reduction: Reduction

    def validate(self) -> None:
        """Raise a `ValueError` that names a bad option."""
        peak, base, amplified = self.setting
        require_peak(peak)
        if not (base >= 0 and amplified >= 0 and 0 < base + amplified < math.inf):
            raise ValueError(
                "base_weight and amplified_weight must be finite, not negative and not both 0, "
                f"but are {base} and {amplified}."
            )
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {self.reduction!r}.')


def amplify(
    logits: Tensor,
    target: Tensor,
    weight_map: Weights | None,
    class_weights: Weights | None,
    options: Options,
    checks: ValueChecks,
) -> Tensor:
    """Eq. 4, from the inputs as users pass them."""
    options.validate()
    logits = read_logits(logits)
    truth = read_target(target, logits, options.ignore_index, checks)
    flavour, (peak, base_weight, amplified_weight) = options.flavour, options.setting
    with autocast_off(logits.device):
        if weight_map is None:
            width = logits.shape[-1]
            place = band_weight_map(width, peak=peak, dtype=logits.dtype, device=logits.device)
        else:
            place = _align(_read_weights(weight_map, logits, checks), logits)
        weights = base_weight + amplified_weight * place**flavour.power

        by_class = None
        if class_weights is not None:
            by_class = _read_weights(class_weights, logits, checks)
            if by_class.shape != (count_classes(logits),):
                raise ValueError(
                    f"class_weights must hold {count_classes(logits)} numbers, the background's "
                    f"first, but has the shape {tuple(by_class.shape)}."
                )
        errors = flavour.errors(logits, truth, by_class)
        return checks.seal(_reduce(errors, weights, truth, by_class, options))


def _reduce(
    errors: Tensor, weights: Tensor, target: Target, class_weights: Tensor | None, options: Options
) -> Tensor:
    # `counts` is what each pixel adds to the denominator of a plain mean.
    counts = None if target.valid is None else target.valid.to(errors.dtype)
    if counts is not None:
        errors = errors * counts
    if class_weights is not None:
        of_class = pixel_errors.weight_of_class(target, class_weights)
        counts = of_class if counts is None else counts * of_class
    if counts is None:
        counts = weights.new_full((), errors.numel() / max(weights.numel(), 1))
    counts = counts.expand_as(weights) if counts.ndim == 0 else counts.sum_to_size(weights.shape)

    if options.normalize:
        weights = weights * (counts.sum() / _or_one((counts * weights).sum()))
    if options.reduction == "none":
        return (errors * weights).squeeze(1)
    total = (errors.sum_to_size(weights.shape) * weights).sum()
    return total if options.reduction == "sum" else total / _or_one(counts.sum())


def _or_one(denominator: Tensor) -> Tensor:
    """Make 0 / 0 be 0, with a finite gradient."""
    return torch.where(denominator > 0, denominator, 1.0)


def as_weights(weights: Weights) -> Tensor:
    """Weights as a plain tensor."""
    return (
        strip_metadata(weights) if isinstance(weights, Tensor) else torch.tensor(np.array(weights))
    )


def require_weights(weights: Tensor, checks: ValueChecks) -> None:
    """Demand finite weights that are not negative."""
    checks.require((weights >= 0) & (weights < math.inf), Problem.WEIGHT, weights)


def _read_weights(weights: Weights, logits: Tensor, checks: ValueChecks) -> Tensor:
    values = as_weights(weights)
    values = values.to(logits.device, logits.dtype, non_blocking=logits.device.type == "cuda")
    require_weights(values, checks)
    return values


def _align(weight_map: Tensor, logits: Tensor) -> Tensor:
    """Make a map broadcast against `(B, 1, *S)`, and only as its documentation says."""
    batch, _, *size = logits.shape
    aligned = weight_map.unsqueeze(1) if weight_map.ndim == len(size) + 1 else weight_map
    full = (batch, 1, *size)
    if not 1 <= aligned.ndim <= len(full) or any(
        length != 1 and length != wanted
        for length, wanted in zip(aligned.shape, full[-aligned.ndim :], strict=True)
    ):
        raise ValueError(
            f"For logits of shape {tuple(logits.shape)} a weight map must have the shape "
            f"{(size[-1],)} or {tuple(size)}, or {(batch, *size)} or {full} for one per sample, "
            f"but has {tuple(weight_map.shape)}. An axis of length 1 stands for the whole axis."
        )
    return aligned
