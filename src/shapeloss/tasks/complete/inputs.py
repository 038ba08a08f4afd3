"""Checks on what `ShapeModel.complete` is given."""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.errors import OptionError, read_count
from shapeloss._utils.logits import read_logits
from shapeloss._utils.tensors import require_tensor
from shapeloss.inputs.classes import Labels, resolve_structures
from shapeloss.inputs.labels import read_label_maps
from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary
from shapeloss.tasks.complete.observations import UNKNOWN
from shapeloss.tasks.complete.organs import MOST_ORGANS

_OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))


def read_partial_labels(
    labels: Tensor, dims: int, ignore_index: int
) -> tuple[np.ndarray, set[int]]:
    """Narrow integers `(B, *S)` with `UNKNOWN` for `ignore_index`, and their positive labels."""
    require_tensor(labels, "partial")
    values = read_label_maps(labels, dims, "partial")
    known = values != ignore_index
    kept = values[known]
    found = np.unique(kept[kept != 0]).tolist()
    if wrong := [label for label in found if not 0 <= label < 2**31]:
        raise ValueError(
            f"Labels must be whole numbers from 0 up, but one is {wrong[0]:g}. "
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


def choose_structures(summary: FitSummary, labels: Labels, drawn: set[int]) -> Structures:
    """The model's structures. Marks with some labels of the fit stand for masks with them all."""
    present = summary.labels if drawn <= set(summary.labels) else sorted(drawn)
    return resolve_structures(summary, labels, present, strict=True)


def read_instances(instances: int | None, usual: int) -> int:
    """The least number of organs in an image."""
    count = read_count("instances", instances) or usual
    if count > MOST_ORGANS:
        raise OptionError(f"{MOST_ORGANS} organs are the limit, but got ", "instances", count, ".")
    return count


def read_prediction(logits: Tensor, shape: tuple[int, ...], classes: int) -> Tensor:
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
    probabilities = logits.softmax(1)
    if probabilities.isnan().any():
        raise ValueError("logits hold NaN, or a voxel in which no class is finite.")
    return probabilities


def match_axes(fitted: str | None, given: str | None, dims: int) -> np.ndarray:
    """The matrix `(D, D)` from the axes of the fit to those of an array, both such as `"RAS"`."""
    if fitted is None and given is not None:
        raise OptionError(
            "This model does not know the axes of its own masks. Fit it with them, or give the "
            "labels the order and direction of axes that its masks had and leave out ",
            "axes",
            given,
            ".",
        )
    if fitted is None:
        return np.eye(dims)
    if given is None:
        raise OptionError(
            f"A completion leans on how the organ lies, and this model's masks had the axes "
            f"{fitted!r}. Say where your array's axes point: ",
            "axes",
            "RAS",
            " from shapeloss.io.read_mask, nibabel.aff2axcodes(affine) from nibabel, and usually "
            "'SPL' from SimpleITK.",
        )
    given = "".join(given).upper()
    matrix = np.array(
        [[(new == old) - (_OPPOSITE.get(new) == old) for old in fitted] for new in given]
    )
    if matrix.shape != (dims, dims) or (matrix @ matrix.T != np.eye(dims)).any():
        raise ValueError(
            f"axes must be the model's {fitted!r}, with one letter of R/L, A/P or S/I for each "
            f"axis, in any order, but is {given!r}."
        )
    return matrix.astype(float)
