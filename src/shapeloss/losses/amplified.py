"""The amplified-target losses of Orlando et al., eq. 4."""

import math
from typing import Any, ClassVar, Literal, Self, TypeAlias

import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import as_tensor, autocast_off
from shapeloss.geometry.weight_maps import band_weight_map, require_band
from shapeloss.losses._batch import Batch, Request, TwoHeadedOutput
from shapeloss.losses._classes import (
    Weights,
    keep_weights,
    mean_over_voxels,
    read_smoothing,
    weigh_classes,
)
from shapeloss.losses._term import Measured, SegmentationLoss
from shapeloss.sums import Sums, voxel_truth, voxel_values
from shapeloss.sums.plain import VoxelValues

Reduction: TypeAlias = Literal["mean", "sum", "none"]

# The width of the paper's scans, at which the band stands for the whole that a crop came from.
_WIDTH = 512


class _AmplifiedLoss(SegmentationLoss):
    """Eq. 4 as one weighted mean over the pixels."""

    takes_weight_map = True
    weight_map: Tensor | None = None
    class_weights: Tensor | None = None
    _squared: ClassVar[bool]
    _paper_peak: ClassVar[float]

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = 8.0,
        band: tuple[float, float] = (0.25, 0.75),
        sigma: float = 1 / 16,
        base_weight: float = 1.0,
        amplified_weight: float = 8.0,
        class_weights: Weights | None = None,
        label_smoothing: float = 0.0,
        normalize: bool = True,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        sigmoid: bool = False,
    ) -> None:
        super().__init__(ignore_index=ignore_index, sigmoid=sigmoid)
        require_band(peak, band, sigma)
        if not (
            min(base_weight, amplified_weight) >= 0 < base_weight + amplified_weight < math.inf
        ):
            raise ValueError(
                "base_weight and amplified_weight must be finite, not negative and not both 0, "
                f"but are {base_weight} and {amplified_weight}."
            )
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
        self.peak, self.band, self.sigma = float(peak), tuple(band), float(sigma)
        self.base_weight, self.amplified_weight = float(base_weight), float(amplified_weight)
        self.label_smoothing = read_smoothing(label_smoothing)
        self.normalize, self.reduction = normalize, reduction
        for name, weights in (("weight_map", weight_map), ("class_weights", class_weights)):
            if weights is not None:
                self.register_state(name, keep_weights(weights))

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published setting, not normalised. Keywords go to the constructor, and win."""
        published: dict[str, Any] = {"peak": cls._paper_peak, "normalize": False}
        return cls(**published | options)

    def request(self, batch: Batch) -> Request:
        """The errors under each pixel's weight."""
        key: tuple[Any, ...] = (
            self.peak,
            self.band,
            self.sigma,
            self.base_weight,
            self.amplified_weight,
        )
        key += (self.normalize, self._squared, self.weight_map, self.class_weights)
        weight = batch.share(key, lambda: self._pixel_weights(batch))
        return Request(None if self._squared else self.label_smoothing, weight, self._squared)

    def compute(self, batch: Batch) -> Measured:
        """The loss of the whole batch."""
        sums = batch.sums(self.request(batch))
        total = self._errors(sums, batch).sum()
        if self.reduction == "mean":
            channels = batch.raw.shape[1] if batch.sigmoid else 1
            total = mean_over_voxels(total * channels, sums, self.class_weights, batch)
        return Measured(total, batch.seen)

    def forward(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        *,
        spacing: Spacing | None = None,
        weight_map: Weights | None = None,
    ) -> Tensor:
        """The loss: a scalar, or `(B, *S)` if `reduction` is `"none"`."""
        if self.reduction != "none":
            return super().forward(output, labels, spacing=spacing, weight_map=weight_map)
        batch = self._batch(output, labels, spacing, weight_map)
        with autocast_off(batch.raw.device):
            values = voxel_values(batch.inputs(self.request(batch)))
            return batch.checked(self._errors(values, batch))

    def _errors(self, values: Sums | VoxelValues, batch: Batch) -> Tensor:
        """Join the channels' errors, of each pixel or of their sums."""
        if self._squared:
            return values.error.mean(1)
        errors = weigh_classes(values.error, values.background_error, self.class_weights, batch)
        return errors.mean(1) if batch.sigmoid else errors.sum(1)

    def _pixel_weights(self, batch: Batch) -> Tensor:
        """`(1 or B, 1 or C, *S)`."""
        logits, given = batch.raw, batch.weight_map
        with autocast_off(logits.device):
            own = weights = self._amplify(self._own_map(batch))
            if given is not None:
                given = as_tensor(given).to(logits.device, batch.dtype, logits.is_cuda)
                batch.require((given >= 0) & (given < math.inf), Problem.WEIGHT, given)
                weights = self._amplify(given)
            if self.normalize:
                mean = own.mean()
                weights = weights / (mean + (mean == 0))
            weights = _fit_map(weights, batch)
            if self._squared and self.class_weights is not None:
                weights = weights * self._weight_of_true_class(batch)
            return weights

    def _own_map(self, batch: Batch) -> Tensor:
        if self.weight_map is not None:
            return self.weight_map.to(batch.raw.device, batch.dtype)
        return band_weight_map(
            batch.finest[-1] if batch.weight_map is None else _WIDTH,
            peak=self.peak,
            band=(self.band[0], self.band[1]),
            sigma=self.sigma,
            dtype=batch.dtype,
            device=batch.raw.device,
        )

    def _amplify(self, weight_map: Tensor) -> Tensor:
        """W enters the cross-entropy once, and the squared error twice."""
        return self.base_weight + self.amplified_weight * weight_map ** (1 + self._squared)

    def _weight_of_true_class(self, batch: Batch) -> Tensor:
        truth = voxel_truth(batch.inputs(Request()))
        weights = weigh_classes(truth, 1 - truth, self.class_weights, batch)
        return weights if batch.sigmoid else weights.sum(1, keepdim=True)


class AmplifiedCrossEntropyLoss(_AmplifiedLoss):
    """Cross-entropy that counts for more where a map W is high.

    Orlando et al., "An amplified-target loss approach for photoreceptor layer segmentation in
    pathological OCT scans" (2019), eq. 4. Up to a constant,

        λ1 CE(y, p) + λ2 CE(W y, W p) = mean (λ1 + λ2 W) CE(y, p)

    It takes logits `(B, C, *S)`, and labels `(B, *S)` or `(B, 1, *S)` or probabilities. With no
    map, W is a band along the last axis, at any width. The defaults are the paper's, but for
    `normalize`.

    Args:
        weight_map: W, over the last spatial axes, as `(width,)` or `S`; or one for each sample,
            as `(B, *S)` or `(B, 1, *S)`. An axis of length 1 stands for the whole axis. A call's
            `weight_map=`, such as a crop of it, takes its place.
        peak: ω, the band's height.
        band: Where the band begins and ends, as fractions of the width.
        sigma: The band's blur, as a fraction of the width.
        base_weight: λ1.
        amplified_weight: λ2.
        class_weights: One for each class, the background's first; so with a sigmoid, one more
            than there are channels. As in torch, the mean divides by the summed weights of the
            pixels' true classes.
        label_smoothing: The share of the target that is spread over all classes.
        normalize: Divide by the mean pixel weight of the constructor's map or band, so that the
            loss keeps the size of the plain one, and learning rates carry over.
        ignore_index: The label of pixels to leave out.
        reduction: `"mean"`, `"sum"`, or `"none"` for `(B, *S)`.
        sigmoid: Whether each channel is a region of its own. A pixel's error is then their mean.

    Examples:
        >>> import torch
        >>> logits, labels = torch.zeros(1, 2, 4, 512), torch.ones(1, 4, 512)
        >>> AmplifiedCrossEntropyLoss()(logits, labels)  # ln 2, as the plain loss
        tensor(0.6931)
        >>> AmplifiedCrossEntropyLoss.paper()(logits, labels).round(decimals=2)  # 37 ln 2
        tensor(25.6500)
    """

    _squared, _paper_peak = False, 8.0


class AmplifiedMSELoss(_AmplifiedLoss):
    """Squared error that counts for more where a map W is high.

    Orlando et al., as for `AmplifiedCrossEntropyLoss`, eq. 4. Over the pixels and the channels,

        λ1 MSE(y, p) + λ2 MSE(W y, W p) = mean (λ1 + λ2 W²) (p - y)²

    It has that loss's shapes and options, but for `label_smoothing`. The square makes a given peak
    far stronger, so the default is ours: the centre outweighs the edge 7 times, as in the paper's
    cross-entropy. `paper()` keeps the published 32, which gives 512 times. A class weight
    multiplies the whole error of the pixels that truly belong to the class.

    Examples:
        >>> import torch
        >>> criterion = AmplifiedMSELoss([1.0, 3.0], normalize=False, reduction="none")
        >>> criterion(torch.zeros(1, 1, 1, 2), torch.ones(1, 1, 2))  # (1 + W²) / 4
        tensor([[[0.5000, 2.5000]]])
    """

    _squared, _paper_peak = True, 32.0

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = 3.6,
        amplified_weight: float = 1.0,
        **options: Any,
    ) -> None:
        if "label_smoothing" in options:
            raise TypeError("label_smoothing is for cross-entropy. Pass a soft target instead.")
        super().__init__(weight_map, peak=peak, amplified_weight=amplified_weight, **options)


def amplified_cross_entropy(
    logits: Tensor, target: Tensor, *, weight_map: Weights | None = None, **options: Any
) -> Tensor:
    """`AmplifiedCrossEntropyLoss` as a function, with the same options.

    Examples:
        >>> import torch
        >>> amplified_cross_entropy(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))  # ln 2
        tensor(0.6931)
    """
    return _call_once(AmplifiedCrossEntropyLoss(**options), logits, target, weight_map)


def amplified_mse(
    logits: Tensor, target: Tensor, *, weight_map: Weights | None = None, **options: Any
) -> Tensor:
    """`AmplifiedMSELoss` as a function, with the same options.

    Examples:
        >>> import torch
        >>> amplified_mse(torch.zeros(1, 2, 4, 16), torch.ones(1, 4, 16))
        tensor(0.2500)
    """
    return _call_once(AmplifiedMSELoss(**options), logits, target, weight_map)


def _call_once(
    loss: _AmplifiedLoss, logits: Tensor, target: Tensor, weight_map: Weights | None
) -> Tensor:
    """A function's map is its own, which it normalises by. Unlike a copy, it keeps its gradient."""
    loss.weight_map = None if weight_map is None else as_tensor(weight_map)
    return loss(logits, target, weight_map=loss.weight_map)


def _fit_map(weights: Tensor, batch: Batch) -> Tensor:
    """Give a map the shape `(1 or B, 1, *S)`, broadcasting only as its documentation says."""
    size, samples = batch.finest, len(batch.raw)
    aligned = weights.unsqueeze(1) if weights.ndim == len(size) + 1 else weights
    full = (samples, 1, *size)
    if not 1 <= aligned.ndim <= len(full) or any(
        length != 1 and length != wanted
        for length, wanted in zip(aligned.shape, full[-aligned.ndim :], strict=True)
    ):
        raise ValueError(
            f"For {samples} images of size {size} a weight map must have the shape {size[-1:]} or "
            f"{size}, or {(samples, *size)} or {full} for one per sample, but has "
            f"{tuple(weights.shape)}. An axis of length 1 stands for the whole axis."
        )
    aligned = aligned.expand(len(aligned) if aligned.ndim == len(full) else 1, 1, *size)
    if batch.coarse:
        return F.interpolate(aligned, batch.raw.shape[2:], mode="nearest-exact")
    return aligned
