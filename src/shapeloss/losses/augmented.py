"""The augmented target loss (Orlando et al., eq. 1): losses on transformed targets."""

import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeAlias

from torch import Tensor, nn

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off, strip_metadata, to_float32

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Transform: TypeAlias = Callable[[Tensor], Tensor]
Term: TypeAlias = tuple[float, Loss, Transform | None]


def augmented_target_loss(prediction: Tensor, target: Tensor, terms: Iterable[Term]) -> Tensor:
    """`Σ_j λ_j L_j(T_j(prediction), T_j(target))`; see `AugmentedTargetLoss`.

    Examples:
        >>> import torch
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


class AugmentedTargetLoss(Module):
    """A weighted sum of losses, each on its own view of the prediction and the target (eq. 1).

    `Σ_j λ_j L_j(T_j(prediction), T_j(target))`. No activation is applied: pass what the terms
    expect, which for most transforms is probabilities and a one-hot target. Floats are raised to
    float32 and autocast is off. A target `(B, *S)` gains the channel axis of a prediction
    `(B, 1, *S)`. Ignored labels and checks on values are up to each term's loss.

    Args:
        terms: Triples `(weight, loss, transform)`. A loss is called as `loss(prediction, target)`;
            a transform is any differentiable function of one tensor, or `None` for the identity.
            Those that are modules become submodules, and move and are saved with this one.

    Examples:
        >>> import torch
        >>> mse = nn.MSELoss()
        >>> criterion = AugmentedTargetLoss([(1.0, mse, None), (2.0, mse, torch.diff)])
        >>> criterion(torch.tensor([0.0, 1.0]), torch.tensor([0.0, 0.0]))
        tensor(2.5000)
    """

    def __init__(self, terms: Iterable[Term]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(_HeldTerm(*term) for term in _read_terms(terms))

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The weighted sum of the terms."""
        prediction = _read(prediction, "prediction")
        self.follow(prediction)
        terms: list[Any] = [(term.weight, term.loss, term.transform) for term in self.terms]
        return augmented_target_loss(prediction, target, terms)


class _HeldTerm(nn.Module):
    def __init__(self, weight: float, loss: Loss, transform: Transform | None) -> None:
        super().__init__()
        self.weight, self.loss, self.transform = float(weight), loss, transform

    def extra_repr(self) -> str:
        return f"weight={self.weight:g}"


def _read(values: Tensor, name: str) -> Tensor:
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
