"""The amplified-target losses: Orlando et al., "An amplified-target loss approach for photoreceptor
layer segmentation in pathological OCT scans", eq. 4."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, gate
from shapeloss._utils.tensors import as_tensor, autocast_off
from shapeloss.geometry.weight_maps import band_weight_map, require_peak
from shapeloss.losses import pixel_errors
from shapeloss.losses.base import Measured, SegmentationLoss
from shapeloss.losses.batch import Batch
from shapeloss.losses.pixel_errors import Reduction

Weights: TypeAlias = Tensor | np.ndarray | Sequence[float]

# The paper's CE makes the centre outweigh the edge about 7 times, and so does this peak for the
# squared error. The paper's own peak there, 32, makes it 512 times.
_MSE_PEAK = 3.6


def amplified_cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight_map: Weights | None = None,
    peak: float = 8.0,
    base_weight: float = 1.0,
    amplified_weight: float = 8.0,
    class_weights: Weights | None = None,
    normalize: bool = True,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    sigmoid: bool = False,
) -> Tensor:
    """Cross-entropy with the pixel weight `λ1 + λ2 W`; see `AmplifiedCrossEntropyLoss`.

    Examples:
        >>> amplified_cross_entropy(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))  # ln 2
        tensor(0.6931)
    """
    batch = Batch(logits, target, ignore_index=ignore_index, sigmoid=sigmoid)
    options = (peak, base_weight, amplified_weight, normalize, reduction)
    return batch.checked(_amplify(batch, 1, weight_map, class_weights, *options))


def amplified_mse(
    logits: Tensor,
    target: Tensor,
    *,
    weight_map: Weights | None = None,
    peak: float = _MSE_PEAK,
    base_weight: float = 1.0,
    amplified_weight: float = 1.0,
    class_weights: Weights | None = None,
    normalize: bool = True,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    sigmoid: bool = False,
) -> Tensor:
    """Squared error of the probabilities with the weight `λ1 + λ2 W²`; see `AmplifiedMSELoss`.

    Examples:
        >>> amplified_mse(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))
        tensor(0.2500)
    """
    batch = Batch(logits, target, ignore_index=ignore_index, sigmoid=sigmoid)
    options = (peak, base_weight, amplified_weight, normalize, reduction)
    return batch.checked(_amplify(batch, 2, weight_map, class_weights, *options))


class _AmplifiedLoss(SegmentationLoss):
    _power: ClassVar[Literal[1, 2]]
    _paper_peak: ClassVar[float]
    weight_map: Tensor | None = None
    class_weights: Tensor | None = None

    def __init__(
        self,
        weight_map: Weights | None,
        class_weights: Weights | None,
        peak: float,
        base_weight: float,
        amplified_weight: float,
        normalize: bool,
        reduction: Reduction,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check_options(peak, base_weight, amplified_weight, reduction)
        self.peak, self.base_weight = float(peak), float(base_weight)
        self.amplified_weight = float(amplified_weight)
        self.normalize, self.reduction = normalize, reduction
        for name, weights in (("weight_map", weight_map), ("class_weights", class_weights)):
            if weights is not None:
                self.register_state(name, _keep(weights))

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published setting, not normalised. Keywords go to the constructor, and win."""
        published: dict[str, Any] = {"peak": cls._paper_peak, "normalize": False}
        return cls(**published | options)

    def forward(  # type: ignore[override]
        self, logits: Tensor, target: Tensor, *, weight_map: Weights | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `(B, C, *S)`.
            target: Labels `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like `logits`.
            weight_map: W for this call only, in place of the module's.

        Returns:
            A scalar, which is 0 if no pixel counts; or `(B, *S)` if `reduction` is `"none"`.
        """
        batch = self.read(logits, target)
        return batch.checked(self._amplify(batch, weight_map))

    def compute(self, batch: Batch) -> Measured:
        """The loss as a term of a composite."""
        if self.reduction == "none":
            raise ValueError("A base or a term must return a scalar. Use reduction='mean'.")
        return Measured(self._amplify(batch, None))

    def extra_repr(self) -> str:
        place = f"peak={self.peak:g}"
        if self.weight_map is not None:
            place = f"weight_map={tuple(self.weight_map.shape)}"
        return (
            f"{place}, base_weight={self.base_weight:g}, "
            f"amplified_weight={self.amplified_weight:g}, normalize={self.normalize}"
        )

    def _amplify(self, batch: Batch, weight_map: Weights | None) -> Tensor:
        weight_map = self.weight_map if weight_map is None else weight_map
        options = (
            self.peak,
            self.base_weight,
            self.amplified_weight,
            self.normalize,
            self.reduction,
        )
        return _amplify(batch, self._power, weight_map, self.class_weights, *options)


class AmplifiedCrossEntropyLoss(_AmplifiedLoss):
    """The cross-entropy of Orlando et al., which counts for more where a map W is high (eq. 4).

    `λ1 CE(y, p) + λ2 CE(W y, W p)` is, up to a constant, the cross-entropy with the pixel weight
    `λ1 + λ2 W`. With no map, W is a band over the middle half of the last axis, at any width. The
    defaults are the paper's, but for `normalize`.

    Args:
        weight_map: W, over the last spatial axes, as `(width,)` or `S`; or one for each sample,
            as `(B, *S)` or `(B, 1, *S)`. An axis of length 1 stands for the whole axis.
        peak: ω, the height of the band that serves when there is no map.
        base_weight: λ1.
        amplified_weight: λ2.
        class_weights: One weight for each class, the background's first; so with a sigmoid, one
            more than there are channels. As in torch, the mean divides by the summed weights of
            the pixels' true classes.
        normalize: Divide by the batch's mean pixel weight, so that the loss keeps the size of the
            plain one, and learning rates carry over.
        ignore_index: The label of pixels to leave out.
        reduction: `"mean"`, `"sum"` or `"none"`.
        sigmoid: Whether each channel is a region of its own. A pixel's error is then their mean.

    Examples:
        >>> logits, labels = torch.zeros(1, 2, 4, 512), torch.ones(1, 4, 512)
        >>> AmplifiedCrossEntropyLoss()(logits, labels)  # ln 2, as the plain loss
        tensor(0.6931)
        >>> AmplifiedCrossEntropyLoss.paper()(logits, labels).round(decimals=2)  # 37 ln 2
        tensor(25.6500)
    """

    _power, _paper_peak = 1, 8.0

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = 8.0,
        base_weight: float = 1.0,
        amplified_weight: float = 8.0,
        class_weights: Weights | None = None,
        normalize: bool = True,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        sigmoid: bool = False,
    ) -> None:
        options = (peak, base_weight, amplified_weight, normalize, reduction)
        super().__init__(
            weight_map, class_weights, *options, ignore_index=ignore_index, sigmoid=sigmoid
        )


class AmplifiedMSELoss(_AmplifiedLoss):
    """The squared error of Orlando et al., which counts for more where a map W is high (eq. 4).

    `λ1 MSE(y, p) + λ2 MSE(W y, W p)` is the squared error, averaged over the channels, with the
    pixel weight `λ1 + λ2 W²`. The square makes a given peak far stronger than it is in
    `AmplifiedCrossEntropyLoss`, whose arguments this loss shares. Its default peak is therefore
    ours, far below the paper's 32, which `paper()` keeps. A class weight multiplies the whole error
    of the pixels that truly belong to the class.

    Examples:
        >>> criterion = AmplifiedMSELoss([1.0, 3.0], normalize=False, reduction="none")
        >>> criterion(torch.zeros(1, 1, 1, 2), torch.ones(1, 1, 2))  # (1 + W²) / 4
        tensor([[[0.5000, 2.5000]]])
    """

    _power, _paper_peak = 2, 32.0

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = _MSE_PEAK,
        base_weight: float = 1.0,
        amplified_weight: float = 1.0,
        class_weights: Weights | None = None,
        normalize: bool = True,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        sigmoid: bool = False,
    ) -> None:
        options = (peak, base_weight, amplified_weight, normalize, reduction)
        super().__init__(
            weight_map, class_weights, *options, ignore_index=ignore_index, sigmoid=sigmoid
        )


def _amplify(
    batch: Batch,
    power: Literal[1, 2],
    weight_map: Weights | None,
    class_weights: Weights | None,
    peak: float,
    base_weight: float,
    amplified_weight: float,
    normalize: bool,
    reduction: Reduction,
) -> Tensor:
    """Eq. 4 as one weighted mean: W enters the cross-entropy once, and the squared error twice."""
    _check_options(peak, base_weight, amplified_weight, reduction)
    logits, count = batch.logits, len(batch.classes) + 1
    with autocast_off(logits.device):
        if weight_map is None:
            width = logits.shape[-1]
            place = band_weight_map(width, peak=peak, dtype=logits.dtype, device=logits.device)
        else:
            place = _align(_read_weights(weight_map, batch), logits)
        by_class = None if class_weights is None else _read_weights(class_weights, batch)
        if by_class is not None and by_class.shape != (count,):
            raise ValueError(
                f"class_weights must hold {count} numbers, the background's first, but has the "
                f"shape {tuple(by_class.shape)}."
            )
        measure = pixel_errors.cross_entropy if power == 1 else pixel_errors.squared_error
        weights = base_weight + amplified_weight * place**power
        return pixel_errors.reduce(
            measure(batch, by_class), weights, batch, by_class, normalize, reduction
        )


def _check_options(peak: float, base: float, amplified: float, reduction: Reduction) -> None:
    require_peak(peak)
    if not (base >= 0 and amplified >= 0 and 0 < base + amplified < math.inf):
        raise ValueError(
            "base_weight and amplified_weight must be finite, not negative and not both 0, "
            f"but are {base} and {amplified}."
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')


def _keep(weights: Weights) -> Tensor:
    """A checked copy, which the caller's later edits do not reach."""
    with torch.inference_mode(False):  # maps are often derived during validation
        wide = isinstance(weights, Tensor) and weights.dtype == torch.float64
        values = as_tensor(weights).detach().to(torch.float64 if wide else torch.float32, copy=True)
    gate((values >= 0) & (values < math.inf), Problem.WEIGHT, values)
    return values


def _read_weights(weights: Weights, batch: Batch) -> Tensor:
    values = as_tensor(weights).to(batch.logits, non_blocking=batch.logits.is_cuda)
    batch.require((values >= 0) & (values < math.inf), Problem.WEIGHT, values)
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
