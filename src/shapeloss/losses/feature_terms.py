"""What the terms on pose and modes share: their names, their norm, and their means.

Translations are in radii, rotations in radians, the scale is a logarithm, and each coefficient is
in its mode's standard deviations.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from shapeloss.geometry.pose import parameter_names
from shapeloss.losses.base import Measured
from shapeloss.losses.model_stack import ModelLoss, ModelStack
from shapeloss.losses.structures import Models
from shapeloss.shape_model.model import ShapeModel

Norm: TypeAlias = Literal["l1", "l2"]
Feature: TypeAlias = Literal["pose", "modes"]


def read_norm(norm: Norm) -> Norm:
    """Refuse an unknown norm."""
    if norm not in ("l1", "l2"):
        raise ValueError(f"norm must be 'l1' or 'l2', but is {norm!r}.")
    return norm


def magnitude(difference: Tensor, norm: Norm) -> Tensor:
    """The absolute value or the square."""
    return difference.abs() if norm == "l1" else difference.square()


def feature_names(model: ShapeModel, feature: Feature) -> tuple[str, ...]:
    """The names of the pose's parameters, of which aligned data has none, or of the modes."""
    if feature == "modes":
        return tuple(f"mode_{index}" for index in range(model.num_modes))
    return () if model.transformer.method == "none" else parameter_names(model.frame.dims)


class FeatureLoss(ModelLoss):
    """A loss with one value for each feature of each model."""

    _shares: Tensor
    _columns: Tensor

    def __init__(
        self, model: Models | ModelStack, features: Sequence[Feature], norm: Norm, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.norm, organs = read_norm(norm), self.stack.organs
        rows = [
            [organ.prefix + name for f in features for name in feature_names(organ.model, f)]
            for organ in organs
        ]
        self.names = tuple(name for row in rows for name in row)
        if not self.names:
            raise ValueError("A model fitted with pose='none' has no pose terms. Add other groups.")
        width = max(map(len, rows))
        shares = [1 / len(row) / len(rows) for row in rows for _ in row]
        columns = [width * m + n for m, row in enumerate(rows) for n in range(len(row))]
        self.register_state("_shares", torch.tensor(shares, dtype=torch.float32), saved=False)
        self.register_state("_columns", torch.tensor(columns), saved=False)

    def combine(self, values: Tensor) -> Tensor:
        """The mean over the models of each model's mean."""
        return (values * self._shares).sum()

    def summarize(self, differences: Tensor, used: Tensor) -> Measured:
        """Average `(B, M, I, features)` over the instances that count, `(B, M, I)`."""
        count = used.sum(2, keepdim=True)
        values = (magnitude(differences, self.norm) * (used / count.clamp(min=1))[..., None]).sum(2)
        columns = (part.flatten(1) for part in (values, (count > 0).expand_as(values)))
        return Measured(*(part.index_select(1, self._columns) for part in columns))
