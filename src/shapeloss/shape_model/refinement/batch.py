"""From the user's tensor to its cases, and back."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, to_float32
from shapeloss.shape_model.classes import infer_structure, named_structures
from shapeloss.shape_model.inputs import host_spacings, require_tensor
from shapeloss.shape_model.refinement.case import refine_case
from shapeloss.shape_model.refinement.prediction import read_predictions
from shapeloss.shape_model.refinement.report import RefineReport

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel


@torch.no_grad()
def refine_batch(
    model: "ShapeModel", prediction: Tensor, spacing: Spacing | None, labels: Any, strength: float
) -> tuple[Tensor, list[RefineReport]]:
    """`ShapeModel.refine`, for a model on the CPU."""
    require_tensor(prediction, "prediction")
    if not strength >= 0:
        raise ValueError(f"strength must be 0 or more, but is {strength}.")
    if prediction.numel() == 0:
        return to_float32(prediction) if prediction.is_floating_point() else prediction, []
    refined, cases, classes = read_predictions(prediction, model.frame.dims)
    binary = classes == 2 or prediction.dtype == torch.bool
    structures = named_structures(model.summary, labels, binary=binary)
    if structures is None:
        found = range(1, classes) if classes else _labels_in(refined.numpy())
        structures = infer_structure(model.summary, [label for label in found if label > 0])
    if (classes or binary) and max(map(max, structures)) >= (classes or 2):
        raise ValueError(
            f"This prediction allows labels from 1 to {(classes or 2) - 1}, but the structures are "
            f"{structures}. Pass labels= with the network's channels, with 0 for the background."
        )
    steps = host_spacings(model, spacing, (len(cases), *cases[0].labels.shape))
    with autocast_off(torch.device("cpu")):
        pairs = zip(cases, steps, strict=True)
        reports = [refine_case(model, case, structures, own, strength) for case, own in pairs]
    refined = refined.reshape(prediction.shape)
    if classes is None:
        refined = refined.to(prediction.device, prediction.dtype)
    if hasattr(prediction, "copy_meta_from"):  # MONAI's MetaTensor
        refined = type(prediction)(refined).copy_meta_from(prediction)  # type: ignore[attr-defined]
    return refined, reports


def _labels_in(maps: np.ndarray) -> list[int]:
    return np.unique(maps[maps != 0]).tolist()
