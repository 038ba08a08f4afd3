"""What the terms on pose and modes share: their names, their norm, and their means.

Translations are in radii, rotations in radians, the scale is a logarithm, and each coefficient is
in its mode's standard deviations.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.tensors import average, join
from shapeloss.geometry.pose import parameter_names
from shapeloss.losses.base import Measured
from shapeloss.losses.batch import Batch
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
        self._width = max(map(len, rows))
        shares = [1 / len(row) / len(rows) for row in rows for _ in row]
        columns = [self._width * m + n for m, row in enumerate(rows) for n in range(len(row))]
        self.register_state("_shares", torch.tensor(shares, dtype=torch.float32), saved=False)
        self.register_state("_columns", torch.tensor(columns), saved=False)

    def combine(self, values: Tensor) -> Tensor:
        """The mean over the models of each model's mean."""
        return (values * self._shares).sum()

    def compute(self, batch: Batch) -> Measured:
        """Each feature, averaged over the instances that count."""
        means, counts = [], []
        for stack in self.stack.turns(batch):
            differences, used = self.compare(stack, batch)
            mean, count = average(magnitude(differences, self.norm), used[..., None], dim=2)
            missing = self._width - mean.shape[2]
            means.append(F.pad(mean, [0, missing]) if missing else mean)
            counts.append(count)
        values, count = join(means), join(counts)
        values, counted = values.flatten(1), (count > 0).expand_as(values).flatten(1)
        if values.shape[1] == len(self._columns):
            return Measured(values, counted)
        return Measured(values[:, self._columns], counted[:, self._columns])

    def compare(self, stack: ModelStack, batch: Batch) -> tuple[Tensor, Tensor]:
        """The features' differences `(B, M, I, N)`, and which instances `(B, M, I)` count."""
        raise NotImplementedError
