"""Which of a prediction's labels are the structures of a model."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.logits import read_structure
from shapeloss._utils.tensors import strip_metadata
from shapeloss.shape_model.structures import Structures, read_structures
from shapeloss.shape_model.summary import FitSummary


def named_structures(summary: FitSummary, labels: Any, *, binary: bool) -> Structures | None:
    """The structures that the argument `labels` names, or else the fit; `None` if neither does.

    A `binary` prediction has one foreground class, which is a lone structure whatever its label.
    """
    count = len(summary.structures or [None])
    if labels is None:
        return ((1,),) if binary and count == 1 else summary.structures
    structures = (read_structure(labels),) if count == 1 else read_structures(labels)
    if len(structures) != count:
        raise ValueError(
            f"The model has the structures {summary.structures}, so labels needs {count} entries, "
            f"in that order, but is {labels!r}."
        )
    return structures


def infer_structure(summary: FitSummary, found: Collection[int]) -> Structures:
    """For a model of the whole foreground: its labels among those `found`, if there is no doubt."""
    fitted = summary.labels or ()
    if len(fitted) > 1:
        return (fitted,)
    if len(found) <= 1 and set(found) <= {1, 255, *fitted}:
        return (tuple(found) or (1,),)
    raise ValueError(
        f"The prediction has the labels {', '.join(map(str, sorted(found)))}, and the model does "
        "not know which of them it describes. Pass labels=, such as labels=1 or labels=(1, 2)."
    )


def read_label_maps(labels: Tensor, dims: int, name: str) -> np.ndarray:
    """Label maps `(*S)`, `(B, *S)` or `(B, 1, *S)` as an array `(B, *S)`. Floats are rounded."""
    shape = tuple(labels.shape)
    if not (len(shape) in (dims, dims + 1) or (len(shape) == dims + 2 and shape[1] == 1)):
        raise ValueError(
            f"This is a {dims}D model, so labels in {name} must have the shape (B, 1, *S), (B, *S) "
            f"or (*S) with {dims} spatial axes, but have {shape}. "
            "For one-hot masks, take the argmax."
        )
    values = strip_metadata(labels).detach()
    if values.is_floating_point():
        values = values.nan_to_num().round().to(torch.int32)
    return values.cpu().numpy().reshape(1 if len(shape) == dims else shape[0], *shape[-dims:])
