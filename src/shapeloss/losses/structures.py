"""The `model` and `spacing` arguments that the shape losses share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from shapeloss._utils.logits import read_structure
from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss.shape_model.model import ShapeModel

Models: TypeAlias = ShapeModel | Mapping[Any, ShapeModel]
"""One model for the whole foreground, or `{label or tuple of labels: model}`."""


class Structure(NamedTuple):
    """A model, and the labels whose union it describes; `None` for the whole foreground."""

    labels: tuple[int, ...] | None
    model: ShapeModel

    @property
    def prefix(self) -> str:
        """What the names of its terms start with, such as `"1+2/"`."""
        return "" if self.labels is None else "+".join(map(str, self.labels)) + "/"


def read_structures(models: Models) -> list[Structure]:
    """One `Structure` per model, in the order given."""
    if not isinstance(models, Mapping):
        return [Structure(None, require_model(models))]
    structures = [Structure(read_structure(key), require_model(m)) for key, m in models.items()]
    if len({structure.model.frame.dims for structure in structures}) != 1:
        raise ValueError("model must hold at least one ShapeModel, and not mix 2D with 3D.")
    if len({structure.labels for structure in structures}) != len(structures):
        raise ValueError(f"model names one set of labels twice, among {list(models)}.")
    return structures


def require_model(model: ShapeModel) -> ShapeModel:
    """Return `model` if it is one."""
    if not isinstance(model, ShapeModel):
        raise TypeError(
            f"Expected a ShapeModel, from fit_shape_model or ShapeModel.load, but got a "
            f"{type(model).__name__}."
        )
    return model


def hold_spacing(spacing: Spacing | None, dims: int) -> Any:
    """Check a constructor's spacing, and keep it as Python floats, which belong to no device."""
    if spacing is None:
        return None
    rows = spacing.tolist() if isinstance(spacing, np.ndarray | Tensor) else spacing
    if isinstance(rows, Sequence) and any(np.ndim(row) > 0 for row in rows):
        return tuple(spacing_tuple(row, dims) for row in rows)
    return spacing_tuple(rows, dims)
