"""Checks on what `ShapeModel.complete` is given."""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.logits import read_logits
from shapeloss._utils.tensors import strip_metadata
from shapeloss.shape_model.completion.observations import UNKNOWN
from shapeloss.shape_model.completion.organs import MOST_ORGANS
from shapeloss.shape_model.inputs import require_tensor
from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary


def read_partial_labels(
    labels: Tensor, dims: int, ignore_index: int
) -> tuple[np.ndarray, set[int]]:
    """Narrow integers `(B, *S)` with `UNKNOWN` for `ignore_index`, and their positive labels."""
    require_tensor(labels, "labels")
    given = strip_metadata(labels).detach().cpu()
    if given.ndim == dims + 2 and given.shape[1] == 1:
        given = given[:, 0]
    if given.ndim != dims + 1:
        raise ValueError(
            f"This is a {dims}D model, so labels must have the shape (B, *S) or (B, 1, *S) with "
            f"{dims} spatial axes, but has {tuple(labels.shape)}. For one image, pass labels[None]."
        )
    values = (given.float() if given.is_floating_point() else given).numpy()
    known = values != ignore_index
    kept = values[known]
    found = np.unique(kept[kept != 0]).tolist()
    if wrong := [label for label in found if not 0 <= label < 2**31 or label % 1]:
        raise ValueError(
            f"labels must be whole numbers from 0 up, but one is {wrong[0]:g}. "
            "If that marks unlabelled voxels, pass it as ignore_index."
        )
    if known.size and known.all():
        raise ValueError(
            f"No voxel holds ignore_index={ignore_index}, so there is nothing to complete. If "
            f"another label, such as {max(found, default=255):g}, marks unlabelled voxels, pass it "
            "as ignore_index. If 0 also means 'not drawn', convert the labels with "
            "labels_from_slices, labels_from_scribbles or labels_from_extreme_points."
        )
    maps = np.full(values.shape, UNKNOWN, np.min_scalar_type(-1 - int(max(found, default=0))))
    maps[known] = kept
    return maps, set(map(int, found))


def read_instances(instances: int | None, usual: int) -> int:
    """The least number of organs in an image."""
    if instances is not None and instances not in range(1, MOST_ORGANS + 1):
        raise ValueError(f"instances must be from 1 to {MOST_ORGANS}, but is {instances!r}.")
    return int(instances or usual)


def choose_structures(summary: FitSummary, found: set[int]) -> Structures:
    """Those of the fit. A file of format 1 does not say, so there all labels are the organ."""
    if summary.structures is not None:
        return summary.structures
    if summary.labels is None:
        return (tuple(sorted(found)) or (1,),)
    return (summary.labels,)


def read_opinions(logits: Tensor, shape: tuple[int, ...], classes: int) -> Tensor:
    """The probabilities on the CPU, for labels of `shape` that need `classes` channels."""
    logits = read_logits(logits).detach().float().cpu()
    if logits.shape[1] == 1:
        if logits.numel() and logits.min() >= 0 and 0.5 < logits.max() <= 1:
            raise ValueError("logits look like probabilities. Pass probabilities.logit() instead.")
        logits = torch.cat([torch.zeros_like(logits), logits.clamp(max=1e4)], 1)
    if logits[:, 0].shape != shape or logits.shape[1] < classes:
        raise ValueError(
            f"logits must have the shape {(shape[0], classes, *shape[1:])}, or more channels, but "
            f"have {tuple(logits.shape)}."
        )
    if logits.numel() and logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-2:
        raise ValueError("logits look like probabilities. Pass probabilities.log() instead.")
    opinions = logits.softmax(1)
    if opinions.isnan().any():
        raise ValueError("logits hold NaN, or a voxel in which no class is finite.")
    return opinions
