"""From the user's tensor to its cases, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, require_tensor, to_float32
from shapeloss.inputs.classes import resolve_structures
from shapeloss.inputs.labels import labels_in
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.refine.case import refine_case
from shapeloss.tasks.refine.prediction import read_predictions
from shapeloss.tasks.refine.report import RefineReport


@torch.no_grad()
def refine_batch(
    model: FittedModel, prediction: Tensor, spacing: Spacing | None, labels: Any, strength: float
) -> tuple[Tensor, list[RefineReport]]:
    """`ShapeModel.refine`, for a model on the CPU."""
    require_tensor(prediction, "prediction")
    if not strength >= 0:
        raise ValueError(f"strength must be 0 or more, but is {strength}.")
    if prediction.numel() == 0:
        return to_float32(prediction) if prediction.is_floating_point() else prediction, []
    refined, cases, classes = read_predictions(prediction, model.frame.dims)
    binary = classes == 2 or prediction.dtype == torch.bool
    present = range(1, classes or 2) if classes or binary else labels_in(refined.numpy())
    structures = resolve_structures(model.summary, labels, present, masks=binary, strict=True)
    if (classes or binary) and max(map(max, structures)) >= (classes or 2):
        raise ValueError(
            f"This prediction allows labels from 1 to {(classes or 2) - 1}, but the structures are "
            f"{structures}. Pass labels= with the network's channels, with 0 for the background."
        )
    steps = model.host_spacings(spacing, np.broadcast_to(0, (len(cases), *cases[0].labels.shape)))
    with autocast_off(torch.device("cpu")):
        pairs = zip(cases, steps, strict=True)
        reports = [refine_case(model, case, structures, own, strength) for case, own in pairs]
    refined = refined.reshape(prediction.shape)
    if classes is None:
        refined = refined.to(prediction.device, prediction.dtype)
    if hasattr(prediction, "copy_meta_from"):  # MONAI's MetaTensor
        refined = type(prediction)(refined).copy_meta_from(prediction)  # type: ignore[attr-defined]
    return refined, reports
