"""The augmented target loss of Orlando et al., eq. 1: losses on transformed targets."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, strip_metadata, to_float32
from shapeloss.losses._batch import Batch, Request, TwoHeadedOutput
from shapeloss.losses._term import Loss, SegmentationLoss
from shapeloss.sums import voxel_truth

Transform: TypeAlias = Callable[[Tensor], Tensor]
Term: TypeAlias = tuple[float, Loss, Transform | None]


class AugmentedTargetLoss(SegmentationLoss):
    """A weighted sum of losses, each on its own view of the prediction and the target.

    Orlando et al., "An amplified-target loss approach for photoreceptor layer segmentation in
    pathological OCT scans" (2019), eq. 1:

        Σ_j λ_j L_j(T_j(p), T_j(y))

    With an `activation`, it takes logits `(B, C, *S)` and labels, as every other loss does. The
    terms then get probabilities and a one-hot target, `(B, C, *S)`, both 0 where ignored. Without
    one, they get the two tensors as they are, of any shape; a target `(B, *S)` gains the channel
    axis of a prediction `(B, 1, *S)`. Either way, floats are float32 at least.

    Args:
        terms: Triples `(weight, loss, transform)`. A loss is called as `loss(prediction, target)`;
            a transform is any differentiable function of one tensor, or `None` for the identity.
            Those that are modules become submodules, and move and are saved with this one.
        activation: `"softmax"`, which makes two channels of one; `"sigmoid"`; or `None`.
        ignore_index: With an activation, the label of voxels to leave out.

    Examples:
        >>> from shapeloss.functional import probability_cross_entropy as ce
        >>> W = torch.tensor([1.0, 2.0])
        >>> criterion = AugmentedTargetLoss([(1, ce, None), (8, ce, lambda y: W * y)], "softmax")
        >>> criterion(torch.zeros(1, 2, 1, 2), torch.ones(1, 1, 2))  # eq. 4, with its constant
        tensor(3.4657)
    """

    def __init__(
        self,
        terms: Iterable[Term],
        activation: Literal["softmax", "sigmoid"] | None = None,
        *,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(ignore_index=ignore_index, sigmoid=activation == "sigmoid")
        if activation not in ("softmax", "sigmoid", None):
            raise ValueError(
                f"activation must be 'softmax', 'sigmoid' or None, not {activation!r}."
            )
        if activation is None and ignore_index != -100:
            raise ValueError("ignore_index needs an activation. Without one, no labels are read.")
        self.activation = activation
        self.terms = nn.ModuleList(_HeldTerm(*term) for term in _read_terms(terms))
        if activation and any(_takes_logits(term.loss) for term in self.terms):
            raise ValueError(
                "With an activation the terms get probabilities, but one expects logits. "
                "For cross-entropy, use shapeloss.functional.probability_cross_entropy."
            )

    def request(self, batch: Batch) -> Request:
        """The probabilities of all channels."""
        return Request(channels=tuple(range(batch.raw.shape[1])) if self.activation else ())

    def compute(self, batch: Batch) -> Tensor:
        """The weighted sum, of the probabilities."""
        if self.activation == "softmax" and batch.sigmoid and batch.raw.shape[1] > 1:
            raise ValueError("With sigmoid=True, the activation must be 'sigmoid' too.")
        prediction = batch.sums(self.request(batch)).probabilities
        target = voxel_truth(batch.inputs(Request()))
        if self.activation == "softmax" and batch.sigmoid:
            prediction = torch.cat([batch.mask((-batch.logits).sigmoid()), prediction], 1)
            target = torch.cat([batch.mask(1 - target), target], 1)
        return self._sum(prediction, target)

    def forward(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        *,
        spacing: Spacing | None = None,
        weight_map: Any = None,
    ) -> Tensor:
        """The weighted sum of the terms."""
        if self.activation or weight_map is not None:
            return super().forward(output, labels, spacing=spacing, weight_map=weight_map)
        prediction = _read(output, "prediction")
        self.move_to(prediction)
        return self._sum(prediction, labels)

    def coarse(self, logits: Tensor, labels: Tensor, *options: Any, **named: Any) -> Tensor:
        """Without an activation there are no labels to read."""
        if self.activation is None:
            return self(logits, labels)
        return super().coarse(logits, labels, *options, **named)

    def _sum(self, prediction: Tensor, target: Tensor) -> Tensor:
        terms: list[Any] = [(term.weight, term.loss, term.transform) for term in self.terms]
        return augmented_target_loss(prediction, target, terms)


def augmented_target_loss(prediction: Tensor, target: Tensor, terms: Iterable[Term]) -> Tensor:
    """`AugmentedTargetLoss` as a function, with no activation.

    Examples:
        >>> terms = [(0.5, nn.L1Loss(), lambda image: 4 * image)]
        >>> augmented_target_loss(torch.ones(3), torch.zeros(3), terms)
        tensor(2.)
    """
    prediction, target = _read(prediction, "prediction"), _read(target, "target")
    if prediction.shape[1:2] == (1,) and target.shape == prediction.squeeze(1).shape:
        target = target.unsqueeze(1)  # or a pixelwise loss would compare each sample with all
    with autocast_off(prediction.device):
        values = [
            weight * loss(prediction, target)
            if transform is None
            else weight * loss(transform(prediction), transform(target))
            for weight, loss, transform in _read_terms(terms)
        ]
    if any(value.shape != values[0].shape for value in values):
        raise ValueError(
            "The terms' losses must have one shape to be added, but have "
            f"{[tuple(value.shape) for value in values]}. Give them the same reduction."
        )
    return sum(values[1:], values[0])


def probability_cross_entropy(prediction: Tensor, target: Tensor) -> Tensor:
    """`mean -Σ_c y log p` of `(B, C, *S)`. Neither need add up to 1, so both may be weighted.

    Examples:
        >>> probability_cross_entropy(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.0, 1.0]]))
        tensor(0.6931)
    """
    return -(target * prediction.clamp(min=1e-30).log()).sum(1).mean()


class _HeldTerm(nn.Module):
    def __init__(self, weight: float, loss: Loss, transform: Transform | None) -> None:
        super().__init__()
        self.weight, self.loss, self.transform = float(weight), loss, transform

    def extra_repr(self) -> str:
        return f"weight={self.weight:g}"


def _takes_logits(loss: Any) -> bool:
    modules = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, SegmentationLoss)
    return isinstance(loss, modules) or loss in (
        F.cross_entropy,
        F.binary_cross_entropy_with_logits,
    )


def _read(values: Any, name: str) -> Tensor:
    if not isinstance(values, Tensor):
        raise TypeError(f"The {name} must be one tensor, but is a {type(values).__name__}.")
    return to_float32(values) if values.is_floating_point() else strip_metadata(values)


def _read_terms(terms: Iterable[Term]) -> list[Term]:
    terms = list(terms)
    if not terms:
        raise ValueError("terms must hold at least one (weight, loss, transform or None).")
    for index, term in enumerate(terms):
        if not (
            isinstance(term, (tuple, list))
            and len(term) == 3
            and isinstance(term[0], Real)
            and callable(term[1])
            and (term[2] is None or callable(term[2]))
        ):
            raise TypeError(f"Term {index} must be (weight, loss, transform or None): {term!r}.")
        if not 0 <= term[0] < math.inf:
            raise ValueError(f"Term {index} needs a finite weight of 0 or more, not {term[0]}.")
    return terms
