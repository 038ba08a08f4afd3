"""Giving one organ the numbers of pieces and holes that the model's masks had."""

import math
from collections import Counter

import numpy as np
import scipy
import skimage  # loads its submodules on first use

from shapeloss._utils.words import Remark, plural
from shapeloss.geometry.components import Pieces, find_holes, find_pieces, grow_box
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.finder import LARGE_SHARE, holds_most_of_a_label
from shapeloss.organs.instance import radius_of
from shapeloss.shape_model.structures import name_structure
from shapeloss.tasks.refine.crop import Crop
from shapeloss.tasks.refine.strays import may_continue

# From this many patches on, one distance transform of them all is quicker than one for each.
_MANY = 500


class Repair:
    """Mends `labels`, those of one organ in its crop, in place, and adds to the crop's notes."""

    def __init__(self, crop: Crop, labels: np.ndarray) -> None:
        self.crop, self.labels, self.settings = crop, labels, crop.settings
        self.structures, self.topology = crop.classes.structures, crop.model.topology
        self._done: Counter[tuple[str, str, int]] = Counter()
        self._left: list[Remark] = []

    def run(self) -> None:
        """Mend what can be. Mending one structure can break its neighbour, hence the rounds."""
        count = len(self.structures)
        for _ in range(count + 1):
            before, self._left = self.labels.copy(), []
            for index in range(count):
                self._mend_pieces(index)
            for index in range(count + (count > 1)):
                self._mend_holes(index)
            if np.array_equal(before, self.labels):
                break
        for (verb, noun, index), n in self._done.items():
            code = f"{verb}_{noun.split()[-1]}"
            self.crop.notes.append(Remark(f"{verb} {plural(n, noun)} {self._in(index)}", code))
        self.crop.notes += self._left

    def _mend_pieces(self, index: int) -> None:
        """An extra piece joins the body across a gap, stays if it may be real, or else goes."""
        crop, count, mask = self.crop, self.topology.pieces[index], self._mask(index)
        pieces = find_pieces(mask)
        if len(pieces.sizes) == 0 and count.regular and count.usual:
            self._left.append(
                Remark(f"found no {name_structure(self.structures[index])}", "missing")
            )
        main, extra = np.split(np.argsort(-pieces.sizes, kind="stable"), [max(count.usual, 1)])
        if len(extra) == 0:
            return
        sure, shares = self._are_sure(pieces), pieces.sizes / pieces.sizes.sum()
        real = may_continue(pieces, crop.locked, sure, crop.box, crop.shape, self.settings)
        real |= holds_most_of_a_label(pieces, self.labels, self.structures[index])
        real |= shares >= LARGE_SHARE
        if not count.regular:  # a kidney may have two tumours
            real |= sure & ~_smallest(shares, self.settings.speck)
        body, kept, strays = pieces.mask(main), 0, []
        for piece in extra.tolist():
            bridge = self._bridge(body, pieces, piece) if sure[piece] or real[piece] else None
            # A speck is not worth a bridge that outweighs it.
            if bridge is not None and count.regular and bridge.sum() <= pieces.sizes[piece]:
                body |= bridge | pieces.mask([piece])
                self._paint(bridge, mask)
                self._done["closed", "gap", index] += 1
            elif bridge is not None or real[piece]:
                kept += count.regular
            else:
                strays.append(piece)
        self._keep(kept, "extra piece", index)
        if strays:
            self._paint(pieces.mask(strays), ~self._mask(index))
            self._done["removed", "stray piece", index] += len(strays)

    def _bridge(self, body: np.ndarray, pieces: Pieces, piece: int) -> np.ndarray | None:
        """The background between a piece and the body, if that is narrower than the piece's radius.

        A gap of one voxel always counts, and one beyond the settings' widest never does.
        """
        spacing = np.array(self.crop.spacing)
        widest = self.settings.widest_gap * self.crop.model.frame.radius
        own = radius_of(pieces.sizes[piece] * spacing.prod(), len(spacing))
        steps = np.maximum(min(own, widest) // spacing, widest > 0) + 1  # between voxels' centres
        box = grow_box(pieces.box([piece]), steps.astype(int), body.shape)
        if not body[box].any():
            return None
        part = pieces.mask([piece], box)
        way = np.add(
            *[scipy.ndimage.distance_transform_edt(~m, 1 / steps) for m in (body[box], part)]
        )
        # The limit allows for one voxel sideways too.
        if way.min() > math.hypot(1, *1 / np.sort(steps)[:-1]) + 1e-6:
            return None
        between = (way <= way.min() + 1 / steps.max() / 2) & ~body[box] & ~part
        between &= (self.labels[box] == 0) & ~self.crop.locked[box]
        joined = find_pieces(body[box] | part | between)
        if not (joined.count(part) * joined.count(body[box])).any():  # another label is in the way
            return None
        bridge = np.zeros_like(body)
        bridge[box] = between
        return bridge

    def _mend_holes(self, index: int) -> None:
        """A small extra hole is filled, and a larger one if it is doubted or unheard of."""
        mask, count, speck = self._mask(index), self.topology.holes[index], self.settings.speck
        if not mask.any():
            return
        holes = find_holes(mask)
        small = _smallest(holes.sizes, speck * mask.sum())
        if (~small).sum() < count.usual and count.regular and index < len(self.structures):
            if not self._close_ring(mask, index):
                text = f"left an opening {self._in(index)}, too wide to be sure of"
                self._left.append(Remark(text, "kept_opening"))
            return
        extra = np.argsort(-holes.sizes, kind="stable")[count.usual :]
        extra = extra[holes.count(self.crop.locked)[extra] == 0]
        if len(extra) == 0:
            return
        doubted, rare = (
            ~self._are_sure(holes),
            count.rarity(count.usual + 1) >= self.settings.rare_hole,
        )
        filled = small | ((doubted | rare) & (holes.sizes < LARGE_SHARE * mask.sum()))
        for label in self.crop.classes.labels[1:]:  # another structure may lose only its fringe
            own = self.labels == label
            filled &= holes.count(own) <= np.where(doubted, LARGE_SHARE, speck) * own.sum()
        self._keep(count.regular * int((~filled & ~small)[extra].sum()), "hole", index)
        if filled[extra].any():
            self._paint(holes.mask(extra[filled[extra]]), mask)
            self._done["filled", "hole", index] += int(filled[extra].sum())

    def _close_ring(self, mask: np.ndarray, index: int) -> bool:
        """Close the narrowest gap whose closing makes a hole, and leave other notches alone."""
        least, step = self.settings.speck * mask.sum(), min(self.crop.spacing)

        def count_holes(ring: np.ndarray) -> int:
            return int((find_holes(ring).sizes > least).sum())

        holes, widest = count_holes(mask), self.settings.widest_gap * self.crop.model.frame.radius
        for radius in np.arange(step, widest + step, step / 2):
            closed = skimage.morphology.isotropic_closing(mask, radius, spacing=self.crop.spacing)
            closed = (closed | mask) & ~self.crop.locked
            if count_holes(closed) > holes:
                patches = find_pieces(closed & ~mask)
                for patch in range(len(patches.sizes)):
                    if count_holes(without := closed & ~patches.mask([patch])) > holes:
                        closed = without
                self._paint(closed & ~mask, mask)
                self._done["closed", "gap", index] += 1
                return True
        return False

    def _mask(self, index: int) -> np.ndarray:
        """One structure, or after the last, their union."""
        if index == len(self.structures):
            return self.labels != 0
        return select_labels(self.labels, self.structures[index])

    def _in(self, index: int) -> str:
        if index == len(self.structures):
            return "between structures"
        return f"in {name_structure(self.structures[index])}"

    def _keep(self, count: int, noun: str, index: int) -> None:
        if count:
            text = f"kept {plural(count, noun)} {self._in(index)}, which may be real"
            self._left.append(Remark(text, f"kept_{noun.split()[-1]}"))

    def _are_sure(self, pieces: Pieces) -> np.ndarray:
        """Marks the pieces whose usual margin for the present label is not weak."""
        return pieces.count(~self.crop.weak & (self.labels == self.crop.labels)) > pieces.sizes / 4

    def _paint(self, voxels: np.ndarray, source: np.ndarray) -> None:
        """Give `voxels` the label of the nearest in `source`, which makes no new piece."""
        patches = find_pieces(voxels)
        numbers = np.arange(len(patches.sizes))
        for group in numbers[None] if len(numbers) > _MANY else numbers[:, None]:
            box = grow_box(patches.box(group), 1, voxels.shape)
            if source[box].any():
                nearest = scipy.ndimage.distance_transform_edt(
                    ~source[box], self.crop.spacing, return_distances=False, return_indices=True
                )
                own = patches.mask(group, box)
                self.labels[box][own] = self.labels[box][tuple(nearest[:, own])]


def _smallest(sizes: np.ndarray, budget: float) -> np.ndarray:
    """Booleans that mark the smallest of `sizes`, as many as sum to no more than `budget`."""
    order = np.argsort(sizes, kind="stable")
    return (np.cumsum(sizes[order]) <= budget)[np.argsort(order)]
