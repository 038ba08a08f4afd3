"""From each organ's structures to the probability of each label."""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss.geometry.components import Box, bounding_box
from shapeloss.inputs.labels import select_labels
from shapeloss.tasks.complete.observations import UNKNOWN
from shapeloss.tasks.complete.scene import Scene

# Where the shape and an opinion are multiplied, neither rules a class out. If both are sure, as on
# a far blob, the shape wins.
_SHAPE_FLOOR, _OPINION_FLOOR = 1e-4, 1e-3


class Probabilities(NamedTuple):
    """The `values` `(len(labels), *box)` of some labels, 0 first. All outside the box is 0."""

    box: Box
    labels: list[int]
    values: Tensor


def combine(scene: Scene, organs: list[tuple[Box, Tensor]]) -> Probabilities:
    """Join the organs, the opinion and the given labels. Only an opinion needs the whole image."""
    modelled = set().union(*scene.structures)
    if scene.opinion is None:
        drawn = bounding_box(scene.labels > 0)
        assert drawn is not None
        sides = zip(drawn, *(box for box, _ in organs), strict=True)
        whole = tuple(
            slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in sides
        )
        labels = sorted({0, *modelled, *np.unique(scene.labels[drawn]).tolist()} - {UNKNOWN})
    else:
        whole, labels = tuple(slice(0, n) for n in scene.labels.shape), [*range(len(scene.opinion))]

    given = scene.labels[whole]
    out = torch.from_numpy(np.zeros((len(labels), *given.shape), np.float32))
    out[0] = 1
    for box, inside in organs:
        within = (
            slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, whole, strict=True)
        )
        region = out[(slice(None), *within)]
        for label, share in _share_out(inside, scene, box).items():
            region[labels.index(label)].clamp_(min=share)
        region[0] = (1 - region[1:].sum(0)).clamp_(min=0)
        region /= region.sum(0)
    if scene.opinion is not None:
        # To the model, any other organ is background.
        out[sorted(set(labels) - modelled)] = out[0].clone()
        out.clamp_(min=_SHAPE_FLOOR).mul_(scene.opinion + _OPINION_FLOOR)
        out /= out.sum(0)
    known = given != UNKNOWN
    for label, channel in zip(labels, out.numpy(), strict=True):
        channel[known] = given[known] == label
    return Probabilities(whole, labels, out)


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
    marked = select_labels(labels, alike)
    found = np.unique(labels[marked]).tolist() or alike[:1]
    nearest = np.broadcast_to(found[0], labels.shape)
    if len(found) > 1:
        voxels = scipy.ndimage.distance_transform_edt(
            ~marked, scene.spacing.tolist(), return_distances=False, return_indices=True
        )
        nearest = labels[tuple(voxels)]
    return torch.as_tensor(np.stack([nearest == label for label in alike]))
