"""`ShapeModel.complete`: read the labels, place each organ, and share out the probabilities."""

from typing import TYPE_CHECKING

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.geometry.components import Box
from shapeloss.shape_model.completion.hypotheses import Hypotheses, list_hypotheses, match_axes
from shapeloss.shape_model.completion.inputs import (
    choose_structures,
    read_opinions,
    read_partial_labels,
)
from shapeloss.shape_model.completion.observations import UNKNOWN
from shapeloss.shape_model.completion.posterior import ShapeSpace
from shapeloss.shape_model.completion.scene import Scene
from shapeloss.shape_model.inputs import read_model_spacing
from shapeloss.shape_model.structures import select_labels

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel

# Where the shape and an opinion are multiplied, neither rules a class out. If both are sure, as on
# a far blob, the shape wins.
_SHAPE_FLOOR, _OPINION_FLOOR = 1e-4, 1e-3


def complete_labels(
    model: "ShapeModel",
    labels: Tensor,
    logits: Tensor | None,
    spacing: Spacing | None,
    axes: str | None,
    ignore_index: int,
) -> Tensor:
    """See `ShapeModel.complete`. The model is on the CPU, where all the work is done."""
    maps, found = read_partial_labels(labels, model.frame.dims, ignore_index)
    steps = read_model_spacing(model, spacing, torch.as_tensor(maps)[:, None])
    to_array = match_axes(model.summary.axes, axes, model.frame.dims)
    structures = choose_structures(model.summary, found)
    classes = max(found.union(*structures)) + 1
    opinions = None if logits is None else read_opinions(logits, maps.shape, classes)
    classes = classes if opinions is None else opinions.shape[1]

    result = torch.zeros(len(maps), classes, *maps.shape[1:], dtype=torch.float32)
    space = ShapeSpace(model)
    for index, (given, step) in enumerate(zip(maps, steps, strict=True)):
        name = f"Sample {index}" if len(maps) > 1 else "The image"
        opinion = None if opinions is None else opinions[index]
        priors = list_hypotheses(model, step.numpy() * given.shape, to_array)
        _fill(result[index], Scene(name, given, opinion, step, structures, space), priors)
    return result.to(labels.device)


def _fill(out: Tensor, scene: Scene, priors: Hypotheses) -> None:
    """Write the probabilities into the zeros `out`. Only an opinion costs passes over the image."""
    out[0] = 1
    for box, inside in scene.find_organs(priors):
        region = out[(slice(None), *box)]
        for label, share in _share_out(inside, scene, box).items():
            region[label] = torch.maximum(region[label], share)
        region[0] = (1 - region[1:].sum(0)).clamp_(min=0)
        region /= region.sum(0)
    if scene.opinion is not None:
        # To the model, any other organ is background.
        out[sorted(set(range(len(out))).difference(*scene.structures))] = out[0].clone()
        out.clamp_(min=_SHAPE_FLOOR).mul_(scene.opinion + _OPINION_FLOOR)
        out /= out.sum(0)
    known = scene.labels != UNKNOWN
    for label, channel in enumerate(out.numpy()):
        channel[known] = scene.labels[known] == label


def _share_out(inside: Tensor, scene: Scene, box: Box) -> dict[int, Tensor]:
    """From the probabilities of the structures, which may nest, to those of their labels."""
    sets = [set(labels) for labels in scene.structures]
    shares: dict[int, Tensor] = {}
    for label in sorted(set().union(*sets)):
        if label in shares:
            continue
        holders = [index for index, labels in enumerate(sets) if label in labels]
        common = set.intersection(*(sets[index] for index in holders))
        inner = [n for n, labels in enumerate(sets) if n not in holders and labels & common]
        share = (inside[holders].amin(0) - inside[inner].sum(0)).clamp_(min=0)
        alike = sorted(common.difference(*(sets[index] for index in inner)))
        parts = share[None] if len(alike) == 1 else share * _split(alike, scene, box)
        shares.update(zip(alike, parts, strict=True))
    return shares


def _split(alike: list[int], scene: Scene, box: Box) -> Tensor:
    """Among labels that the model cannot tell apart: by the opinion, or by the nearest mark."""
    if scene.opinion is not None:
        odds = scene.opinion[(slice(None), *box)][alike] + 1e-9
        return odds / odds.sum(0)
    labels = scene.labels[box]
    marked, nearest = select_labels(labels, alike), np.full_like(labels, alike[0])
    if marked.any():
        voxels = scipy.ndimage.distance_transform_edt(
            ~marked, scene.spacing.tolist(), return_distances=False, return_indices=True
        )
        nearest = labels[tuple(voxels)]
    return torch.as_tensor(np.stack([nearest == label for label in alike]))
