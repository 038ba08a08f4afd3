"""The `model` argument that the shape losses share, and which classes each model describes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shapeloss._utils.logits import read_structure
from shapeloss.losses.batch import Batch, Structures
from shapeloss.shape_model.model import ShapeModel

Models: TypeAlias = ShapeModel | Mapping[Any, ShapeModel]
"""One model, or `{label or tuple of labels: model}`."""


@dataclass(frozen=True)
class Organ:
    """A model, and the labels of its structures if the caller named them."""

    model: ShapeModel
    named: Structures | None

    @property
    def size(self) -> int:
        """The number of its structures."""
        return self.model.basis.shape[0]

    @property
    def prefix(self) -> str:
        """What the names of its terms start with, such as `"1+2/"`."""
        return "" if self.named is None else _prefix(unite(self.named))

    @property
    def structure_prefixes(self) -> list[str]:
        """The same for each of its structures."""
        if self.size == 1:
            return [self.prefix]
        return [_prefix(labels) for labels in self.named or self.model.structures or ()]

    def structures(self, batch: Batch) -> Structures:
        """The classes of this batch's logits that make up each structure."""
        count, structures = len(batch.classes), self.named
        if structures is None:
            if self.size == count and (batch.sigmoid or count == 1):
                return batch.classes
            structures = self.model.structures or (unite(batch.classes),)
        if unite(structures)[-1] > count:
            raise ValueError(
                f"These logits allow labels from 1 to {count}, but a shape model describes "
                f"{unite(structures)}. Pass {{label: model}}, numbered by the network's classes."
            )
        return structures


def read_organs(models: Models) -> list[Organ]:
    """One `Organ` per model, in the order given."""
    if not isinstance(models, Mapping):
        return [Organ(_require_model(models), None)]
    organs = [Organ(m, _name_structures(_require_model(m), key)) for key, m in models.items()]
    if len({organ.model.frame.dims for organ in organs}) != 1:
        raise ValueError("model must hold at least one ShapeModel, and not mix 2D with 3D.")
    if len({organ.prefix for organ in organs}) != len(organs):
        raise ValueError(f"model names one set of labels twice, among {list(models)}.")
    return organs


def unite(structures: Structures) -> tuple[int, ...]:
    """All their labels, sorted."""
    return tuple(sorted({label for labels in structures for label in labels}))


def _name_structures(model: ShapeModel, key: Any) -> Structures:
    count = model.basis.shape[0]
    if count == 1:
        return (read_structure(key),)
    if np.isscalar(key) or len(key) != count:
        raise ValueError(
            f"A model of {count} structures needs a key with one entry for each, not {key!r}."
        )
    return tuple(read_structure(labels) for labels in key)


def _require_model(model: ShapeModel) -> ShapeModel:
    if not isinstance(model, ShapeModel):
        raise TypeError(
            f"Expected a ShapeModel, from fit_shape_model or ShapeModel.load, but got a "
            f"{type(model).__name__}."
        )
    return model


def _prefix(labels: tuple[int, ...]) -> str:
    return "+".join(map(str, labels)) + "/"
