"""Sorting the pieces of a prediction into organs and stray parts.

Unlike the masks of a fit, a prediction may break an organ apart, or add blobs to it. But the model
is there to say how large an organ is, and what it looks like.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from shapeloss.geometry.components import (
    Box,
    Pieces,
    bounding_box,
    box_margins,
    find_pieces,
    grow_box,
    nears_border,
    nest_box,
)
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.instances import NEAR, Instance, take_instance
from shapeloss.organs.measures import measure_organ
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures

# Volumes, as shares of the typical organ's. Below the first, a piece is a speck: an atrophic kidney
# still has 7%. From the second, it is too much to erase on a guess. From the third, it may be an
# organ of its own, however close to another: the halves of one would be smaller.
_SPECK, LARGE, _WHOLE = 0.02, 0.2, 0.67
# From this volume on, a piece stays even if the network is unsure of it. A network is often less
# sure of a diseased kidney than of the healthy one.
LARGE_UNSURE = 0.35
# A piece that is narrower than this share of an organ is none, whatever it looks like.
NARROWEST = 1 / 3
# The tip of an organ has this share of its widest section at the border, at least.
_WIDE_CUT = 0.7
# An organ of another size is rebuilt worse than usual by up to this Dice, and no mode lies beyond
# this many standard deviations. A ball in place of a kidney fails the second.
_WORSE_DICE, _FURTHEST_MODE = 0.1, 3.5
# The model says nothing of where an organ ends if it rebuilds its own masks worse than this, or
# one structure worse than the second, as it does a tumour.
_LEAST_DICE, _LEAST_OWN_DICE = 0.75, 0.5


class Scene:
    """One label map, as the pieces of a model's structures.

    Attributes:
        region: The box around them all.
        pieces: The pieces of their union, within `region`.
        volumes: Of each piece, in typical organs.
    """

    def __init__(
        self,
        model: FittedModel,
        labels: np.ndarray,
        structures: Structures,
        spacing: tuple[float, ...],
    ) -> None:
        self.model, self.labels, self.structures, self.spacing = model, labels, structures, spacing
        union = select_labels(labels, set().union(*structures))
        self.region: Box = bounding_box(union) or (slice(0, 0),) * labels.ndim
        self.pieces = find_pieces(union[self.region])
        self.volumes = self.pieces.sizes * np.prod(spacing) / model.frame.volume

    def sort(
        self, is_sure: Callable[[np.ndarray], bool] = lambda group: True
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The pieces of each organ, largest first, and those of none. Without an organ, no strays.

        `is_sure` tells whether the network is as sure of some pieces as it usually is.
        """
        organs: list[np.ndarray] = []
        free, unseen = np.ones((2, len(self.volumes)), bool)
        for seed in np.argsort(-self.volumes, kind="stable").tolist():
            if self.volumes[seed] < _SPECK:
                break
            if not unseen[seed]:
                continue
            group = self._gather(seed, unseen)
            unseen[group] = False
            if not organs or self._is_another(group, organs, is_sure(group)):
                organs.append(group)
                free[group] = False
        labels = set().union(*self.structures)
        if len(labels) > 1:
            free &= ~holds_most_of_a_label(self.pieces, self.labels[self.region], labels)
        return organs, np.flatnonzero(free & bool(organs))

    def box(self, group: np.ndarray, margin: float = 0.0) -> Box:
        """The box around some pieces in the label map, with a physical margin."""
        margins = np.ceil(margin / np.array(self.spacing)).astype(int)
        return grow_box(nest_box(self.pieces.box(group), self.region), margins, self.labels.shape)

    def mask(self, group: np.ndarray, box: Box) -> np.ndarray:
        """Some pieces, within a box of the label map that holds them."""
        own = self.pieces.mask(group, self.pieces.box(group))
        return np.pad(own, box_margins(self.box(group), box))

    def voxels(self, group: np.ndarray) -> tuple[np.ndarray, ...]:
        """The indices of some pieces' voxels in the label map."""
        found = [np.argwhere(self.pieces.mask([p], self.pieces.box([p]))) for p in group.tolist()]
        starts = self.pieces.corners[group, 0] + [part.start for part in self.region]
        return tuple(np.concatenate(list(map(np.add, found, starts))).T)

    def instance(self, group: np.ndarray) -> Instance:
        """Some pieces as one organ."""
        box = self.box(group)
        own = self.mask(group, box)
        masks = np.stack([own & select_labels(self.labels[box], s) for s in self.structures])
        return take_instance(masks, box, self.labels, self.spacing)

    @cached_property
    def _held(self) -> np.ndarray:
        """The voxels `(C, P)` of each structure in each piece."""
        values = self.labels[self.region]
        return np.stack([self.pieces.count(select_labels(values, s)) for s in self.structures])

    def _gather(self, seed: int, unseen: np.ndarray) -> np.ndarray:
        """A piece, the fragments near it, and those structures that it lacks but must have."""
        model, member = self.model, np.arange(len(unseen)) == seed
        for held, usual in zip(self._held, model.topology.pieces, strict=False):
            others = np.flatnonzero(unseen & ~member & (held > 0))
            if len(self.structures) > 1 and usual.regular and usual.usual and len(others):
                rivals = others[held[others] >= LARGE * held[others].max()]
                nearest = rivals[self.pieces.gaps(seed, self.spacing)[rivals].argmin()]
                member[nearest] |= held[member].sum() < LARGE * held[nearest]
        reach = NEAR * model.frame.radius * min(self.volumes[seed], 1) ** (1 / model.frame.dims)
        tried = member.copy()
        queue = np.flatnonzero(member).tolist()
        while queue:
            near = unseen & ~tried & (self.pieces.gaps(queue.pop(), self.spacing) <= reach)
            tried |= near
            member |= near & (self.volumes < _SPECK)
            for piece in np.flatnonzero(near & ~member).tolist():
                member[piece] = not self._stands_alone(piece, np.flatnonzero(member))
                if member[piece]:
                    queue.append(piece)
        return np.flatnonzero(member)

    def _is_another(self, group: np.ndarray, organs: list[np.ndarray], sure: bool) -> bool:
        if len(organs) < self.model.instances or not knows_outline(self.model):
            return True
        share = self.volumes[group].sum() / min(self.volumes[organs[0]].sum(), 1)
        if share >= (LARGE if sure else LARGE_UNSURE) and self._is_complete(group):
            return True
        if not sure and share < LARGE:
            return False
        # Two pieces at the border may join beyond it, as the two ends of an aorta's arch do.
        boxes = self.box(group), self.box(organs[0])
        return all(nears_border(box, self.labels.shape) for box in boxes) or self.is_alike(group)

    def _is_complete(self, group: np.ndarray) -> bool:
        """Whether some pieces hold every structure that an organ always has."""
        counts = zip(self._held[:, group].sum(1), self.model.topology.pieces, strict=False)
        return all(held or not (count.regular and count.usual) for held, count in counts)

    def _stands_alone(self, piece: int, group: np.ndarray) -> bool:
        """Whether a piece near an organ is another one, and no part of it."""
        alone = np.array([piece])
        whole = self.volumes[piece] >= _WHOLE and self._is_complete(alone)
        if self.volumes[group].sum() < _WHOLE or not (whole or self.is_alike(alone)):
            return False
        return self._oddness(alone) < self._oddness(np.append(group, piece))

    def is_alike(self, group: np.ndarray) -> bool:
        """Whether some pieces look like the organ, at whatever size."""
        sizeable = self.volumes[group].sum() >= NARROWEST**self.model.frame.dims
        return sizeable and self._is_complete(group) and self._oddness(group) < 1

    def is_tip(self, piece: int) -> bool:
        """Whether a piece may be the end of an organ out of view: it tapers from one border."""
        box, sides = self.box(np.array([piece])), []
        mask = self.pieces.mask([piece], self.pieces.box([piece]))
        for axis, (part, size) in enumerate(zip(box, self.labels.shape, strict=True)):
            areas = np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).sum(1)
            sides += [areas] * (part.start == 0) + [areas[::-1]] * (part.stop == size)
        if len(sides) != 1:
            return False
        cut, end, widest = sides[0][0], sides[0][-1], sides[0].max()
        return bool(cut >= _WIDE_CUT * widest and (len(sides[0]) == 1 or end < cut))

    def _oddness(self, group: np.ndarray) -> float:
        """Under 1 if the shape of some pieces, but not their size, could be the organ's."""
        found = measure_organ(self.model, self.instance(group), self.labels.shape, self.spacing)
        shortfall = (found.typical_dice - found.dice).mean().item()
        return max(shortfall / _WORSE_DICE, found.deviations.abs().max().item() / _FURTHEST_MODE)


def holds_most_of_a_label(pieces: Pieces, labels: np.ndarray, among: Iterable[int]) -> np.ndarray:
    """Booleans `(P,)` that mark such pieces, as a tumour that lies apart from its kidney is."""
    counts = np.stack([pieces.count(labels == label) for label in among])
    return (2 * counts > counts.sum(1, keepdims=True)).any(0)


def knows_outline(model: FittedModel) -> bool:
    """Whether the model may call a piece stray: not if its masks were scattered, as veins are."""
    summary = model.summary
    present = summary.volumes > 0
    if ((summary.structure_dice * present).sum(0) < _LEAST_OWN_DICE * present.sum(0)).any():
        return False
    return bool(np.median(summary.held_out_dice) >= _LEAST_DICE)
