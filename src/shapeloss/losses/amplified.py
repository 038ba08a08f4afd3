"""The amplified-target losses of Orlando, Breger et al., as modules."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from shapeloss._utils.checks import ValueChecks
from shapeloss._utils.logits import read_logits
from shapeloss._utils.module import CheckedModule
from shapeloss.losses.amplification import (
    CE,
    MSE,
    Flavour,
    Options,
    Reduction,
    Setting,
    Weights,
    amplify,
    as_weights,
    require_weights,
)


class _AmplifiedLoss(CheckedModule):
    _flavour: ClassVar[Flavour]
    weight_map: Tensor | None
    class_weights: Tensor | None

    def __init__(
        self,
        weight_map: Weights | None,
        class_weights: Weights | None,
        setting: Setting,
        normalize: bool,
        ignore_index: int,
        reduction: Reduction,
    ) -> None:
        super().__init__()
        self.peak, self.base_weight, self.amplified_weight = (float(value) for value in setting)
        self.normalize, self.ignore_index, self.reduction = normalize, ignore_index, reduction
        self._options().validate()
        self.register_buffer("weight_map", _keep(weight_map))
        self.register_buffer("class_weights", _keep(class_weights))

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published setting, not normalised. Keywords go to the constructor, and win."""
        return cls(**{**cls._flavour.paper._asdict(), "normalize": False, **options})

    def forward(
        self, logits: Tensor, target: Tensor, *, weight_map: Weights | None = None
    ) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `(B, C, *S)`. One channel means sigmoid, more mean softmax.
            target: Labels `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like `logits`.
            weight_map: W for this call only, in place of the module's.

        Returns:
            A scalar, which is 0 if no pixel counts; or `(B, *S)` if `reduction` is `"none"`.
        """
        logits = read_logits(logits)
        checks = self._begin(logits)
        weight_map = self.weight_map if weight_map is None else weight_map
        return amplify(logits, target, weight_map, self.class_weights, self._options(), checks)

    def extra_repr(self) -> str:
        place = f"peak={self.peak:g}"
        if self.weight_map is not None:
            place = f"weight_map={tuple(self.weight_map.shape)}"
        return (
            f"{place}, base_weight={self.base_weight:g}, "
            f"amplified_weight={self.amplified_weight:g}, normalize={self.normalize}"
        )

    def _options(self) -> Options:
        setting = Setting(self.peak, self.base_weight, self.amplified_weight)
        return Options(self._flavour, setting, self.normalize, self.ignore_index, self.reduction)


def _keep(weights: Weights | None) -> Tensor | None:
    """A checked copy, which the caller's later edits do not reach."""
    if weights is None:
        return None
    with torch.inference_mode(False):  # maps are often derived during validation
        values = as_weights(weights).detach()
        wide = isinstance(weights, Tensor) and weights.dtype == torch.float64
        values = values.to(torch.float64 if wide else torch.float32, copy=True)
    require_weights(values, ValueChecks())
    return values


class AmplifiedCrossEntropyLoss(_AmplifiedLoss):
    """Cross-entropy that counts for more where a map W is high (eq. 4).

    `λ1 CE(y, p) + λ2 CE(W y, W p)` is, up to a constant, the cross-entropy with the pixel weight
    `λ1 + λ2 W`. With no map, W is a band over the middle half of the last axis, at any width.

    Args:
        weight_map: W, over the last spatial axes, as `(width,)` or `S`; or one for each sample,
            as `(B, *S)` or `(B, 1, *S)`. An axis of length 1 stands for the whole axis.
        peak: ω, the height of the band that serves when there is no map.
        base_weight: λ1.
        amplified_weight: λ2.
        class_weights: One weight for each class, the background's first; so two for one channel.
            As in torch, the mean divides by the summed weights of the pixels' true classes.
        normalize: Divide by the batch's mean pixel weight, so that the loss keeps the size of the
            plain one, and learning rates carry over.
        ignore_index: The label of pixels to leave out.
        reduction: `"mean"`, `"sum"` or `"none"`.

    Examples:
        >>> logits, labels = torch.zeros(1, 2, 4, 512), torch.ones(1, 4, 512)
        >>> AmplifiedCrossEntropyLoss()(logits, labels)  # ln 2, as the plain loss
        tensor(0.6931)
        >>> AmplifiedCrossEntropyLoss.paper()(logits, labels).round(decimals=2)  # 37 ln 2
        tensor(25.6500)
    """

    _flavour = CE

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = CE.default.peak,
        base_weight: float = CE.default.base_weight,
        amplified_weight: float = CE.default.amplified_weight,
        class_weights: Weights | None = None,
        normalize: bool = True,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> None:
        setting = Setting(peak, base_weight, amplified_weight)
        super().__init__(weight_map, class_weights, setting, normalize, ignore_index, reduction)


class AmplifiedMSELoss(_AmplifiedLoss):
    """Squared error of the probabilities that counts for more where a map W is high (eq. 4).

    `λ1 MSE(y, p) + λ2 MSE(W y, W p)` is the squared error, averaged over the channels, with the
    pixel weight `λ1 + λ2 W²`. The square makes a given peak far stronger than it is in
    `AmplifiedCrossEntropyLoss`, whose arguments this loss shares. Its default peak is therefore
    far below the paper's 32, which `paper()` keeps. A class weight multiplies the whole error of
    the pixels that truly belong to the class.

    Examples:
        >>> criterion = AmplifiedMSELoss([1.0, 3.0], normalize=False, reduction="none")
        >>> criterion(torch.zeros(1, 1, 1, 2), torch.ones(1, 1, 2))  # (1 + W²) / 4
        tensor([[[0.5000, 2.5000]]])
    """

    _flavour = MSE

    def __init__(
        self,
        weight_map: Weights | None = None,
        *,
        peak: float = MSE.default.peak,
        base_weight: float = MSE.default.base_weight,
        amplified_weight: float = MSE.default.amplified_weight,
        class_weights: Weights | None = None,
        normalize: bool = True,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> None:
        setting = Setting(peak, base_weight, amplified_weight)
        super().__init__(weight_map, class_weights, setting, normalize, ignore_index, reduction)
