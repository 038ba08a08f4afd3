"""From each organ's structures to the probability of each label."""

from typing import NamedTuple

import numpy as np
import skimage  # loads its submodules on first use
import torch
from torch import Tensor

from shapeloss.geometry.components import Box, bounding_box, find_pieces
from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.structures import unite
from shapeloss.tasks.complete.observations import UNKNOWN
from shapeloss.tasks.complete.placement import PartialImage


class Probabilities(NamedTuple):
    """The `values` `(len(labels), *box)` of some labels, 0 first. All outside the box is 0."""

    box: Box
    labels: list[int]
    values: Tensor

    def likeliest(self) -> np.ndarray:
        """The label map `(*box,)`. It goes plane by plane, since torch's indices are wide."""
        table = np.array(self.labels, np.min_scalar_type(self.labels[-1]))
        return np.stack([table[plane.max(0).indices.numpy()] for plane in self.values.unbind(1)])


def combine(image: PartialImage, organs: list[tuple[Box, Tensor]]) -> Probabilities:
    """Join the organs, the logits and the given labels. Only logits need the whole image."""
    modelled = set(unite(image.structures))
    if image.predicted is None:
        drawn = bounding_box(image.labels > 0)
        assert drawn is not None
        sides = zip(drawn, *(box for box, _ in organs), strict=True)
        whole = tuple(
            slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in sides
        )
        labels = sorted({0, *modelled, *np.unique(image.labels[drawn]).tolist()} - {UNKNOWN})
    else:
        whole, labels = (
            tuple(slice(0, n) for n in image.labels.shape),
            [*range(len(image.predicted))],
        )

    given = image.labels[whole]
    out = torch.from_numpy(np.zeros((len(labels), *given.shape), np.float32))
    out[0] = 1
    for box, inside in organs:
        within = (
            slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, whole, strict=True)
        )
        region = out[(slice(None), *within)]
        for label, share in _share_out(inside, image, box).items():
            region[labels.index(label)].clamp_(min=share)
        region[0] = (1 - region[1:].sum(0)).clamp_(min=0)
        region /= region.sum(0)
    if image.predicted is not None:
        # To the model, any other organ is background.
        out[sorted(set(labels) - modelled)] = out[0].clone()
        out.clamp_(min=image.settings.shape_floor)
        out *= image.predicted + image.settings.logit_floor
        out /= out.sum(0)
    known = given != UNKNOWN
    for label, channel in zip(labels, out.numpy(), strict=True):
        channel[known] = given[known] == label
    result = Probabilities(whole, labels, out)
    strays = _find_strays(result.likeliest(), given, image, len(organs))
    for label in modelled:
        channel = out[labels.index(label)].numpy()
        out[0].numpy()[strays] += channel[strays]
        channel[strays] = 0
    return result


def _find_strays(
    found: np.ndarray, given: np.ndarray, image: PartialImage, organs: int
) -> np.ndarray:
    """The pieces of a label map that neither hold a drawn voxel nor are due to the model.

    It supplies each structure that was not drawn, and as many pieces as all its organs had.
    """
    modelled = unite(image.structures)
    pieces = find_pieces(select_labels(found, modelled))
    kept = pieces.count(select_labels(given, modelled)) > 0
    for structure in image.structures:
        voxels = pieces.count(select_labels(found, structure))
        if voxels.any() and not select_labels(given, structure).any():
            kept[voxels.argmax()] = True
    fewest = organs * image.model.summary.pieces[:, -1].min()
    order = pieces.sizes.argsort()[::-1]
    return pieces.mask(order[~kept[order]][max(fewest - max(kept.sum(), organs), 0) :])


def _share_out(inside: Tensor, image: PartialImage, box: Box) -> dict[int, Tensor]:
    """From the probabilities of the structures, which may nest, to those of their labels."""
    sets = [set(labels) for labels in image.structures]
    shares: dict[int, Tensor] = {}
    for label in sorted(set().union(*sets)):
        if label in shares:
            continue
        holders = [index for index, labels in enumerate(sets) if label in labels]
        common = set.intersection(*(sets[index] for index in holders))
        inner = [n for n, labels in enumerate(sets) if n not in holders and labels & common]
        share = (inside[holders].amin(0) - inside[inner].sum(0)).clamp_(min=0)
        alike = sorted(common.difference(*(sets[index] for index in inner)))
        parts = share[None] if len(alike) == 1 else share * _split(alike, image, box)
        shares.update(zip(alike, parts, strict=True))
    return shares


def _split(alike: list[int], image: PartialImage, box: Box) -> Tensor:
    """Among labels that the model cannot tell apart: by the logits, or by the nearest mark."""
    if image.predicted is not None:
        odds = image.predicted[(slice(None), *box)][alike] + 1e-9
        return odds / odds.sum(0)
    labels = image.labels[box]
    marked = select_labels(labels, alike)
    found = np.unique(labels[marked]).tolist() or alike[:1]
    nearest = np.broadcast_to(found[0], labels.shape)
    if len(found) > 1:
        nearest = skimage.segmentation.expand_labels(
            labels * marked, np.inf, image.spacing.tolist()
        )
    return torch.as_tensor(np.stack([nearest == label for label in alike]))
