"""Giving one organ the numbers of pieces and holes that the model's masks had."""

from collections import Counter

import numpy as np
import scipy

from shapeloss._utils.words import plural
from shapeloss.geometry.components import Pieces, find_holes, find_pieces, grow_box
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.finder import LARGE, LARGE_UNSURE, holds_most_of_a_label
from shapeloss.shape_model.structures import name_structure
from shapeloss.tasks.refine.crop import SMALL, Crop

# A piece is part of the match if it lies within this many truncations of it.
_TOLERANCE = 0.25
# The widest gap between two pieces that is closed, and half that in a ring, in radii of the organ.
# The second closes 3 pixels in a heart's wall, and leaves the true openings at its base.
_WIDEST_GAP, _WIDEST_RING_GAP = 0.6, 0.3
# A hole that the network is sure of is filled only at this surprise: none in 25 masks, or one in
# 75. The fat in a kidney's sinus is a true hole in 3% of them.
_UNHEARD_OF = 2.8
# Mending one structure can break its neighbour.
_ROUNDS = 3
# From this many patches on, one distance transform of them all is quicker than one for each.
_MANY = 500


class Repair:
    """Mends `labels`, those of one organ in its crop, in place."""

    def __init__(self, crop: Crop, labels: np.ndarray) -> None:
        self.crop, self.labels, self.model = crop, labels, crop.model
        self.structures = crop.classes.structures
        self._done: Counter[tuple[str, str, int]] = Counter()
        self._left: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What was done, then what was left."""
        done = [
            f"{verb} {plural(n, noun)} {self._in(c)}" for (verb, noun, c), n in self._done.items()
        ]
        return done + self._left

    def run(self) -> None:
        """Mend what can be."""
        for _ in range(_ROUNDS):
            before, self._left = self.labels.copy(), []
            for index in range(len(self.structures)):
                self._mend_pieces(index)
            for index in range(len(self.structures) + (len(self.structures) > 1)):
                self._mend_holes(index)
            if np.array_equal(before, self.labels):
                break

    def _mend_pieces(self, index: int) -> None:
        count, pieces = self.model.topology.pieces[index], find_pieces(self._mask(index))
        if len(pieces.sizes) == 0 and count.regular and count.usual:
            self._left.append(f"found no {name_structure(self.structures[index])}")
        if len(pieces.sizes) and index in self.crop.absent:
            self._remove(pieces, list(range(len(pieces.sizes))), index)
            return
        main, extra = np.split(np.argsort(-pieces.sizes, kind="stable"), [max(count.usual, 1)])
        if len(extra) and len(self.structures[index]) > 1:
            extra = extra[
                ~holds_most_of_a_label(pieces, self.labels, self.structures[index])[extra]
            ]
        if len(extra) == 0:
            return
        total, body = pieces.sizes.sum(), pieces.mask(main)
        sure = self._are_sure(pieces) & ~self._are_doubted_specks(pieces)
        often_more = count.is_common(len(main) + 1)
        # Small pieces go. So do all of a cloud of them, unless the network is sure.
        small = _smallest(pieces.sizes, SMALL * total) | (~sure & (pieces.sizes < SMALL * total))
        strays, kept = extra[small[extra]].tolist(), 0
        for piece in extra[~small[extra]].tolist():
            # A kidney may have two tumours. A chamber may be absent, but is seldom in two pieces.
            if not count.regular and (sure[piece] or often_more or self.crop.match is None):
                continue
            sizeable, part = pieces.sizes[piece] >= SMALL * total, pieces.mask([piece])
            if sizeable and self._fill_slice(body, part, index):
                continue
            matched = self._is_matched(pieces, piece, index, _TOLERANCE)
            if matched and sizeable and self._bridge(body, part, index):
                continue
            real = sure[piece] and (matched or self._may_be_real(pieces, main, piece))
            volume = pieces.sizes[piece] * np.prod(self.crop.spacing) / self.model.frame.volume
            if real or volume >= LARGE_UNSURE or (sizeable and self._is_parted(pieces, piece)):
                kept += 1
            else:
                strays.append(piece)
        if kept:
            self._left.append(
                f"kept {plural(kept, 'extra piece')} {self._in(index)}, which may be real"
            )
        if strays:
            self._remove(pieces, strays, index)

    def _remove(self, pieces: Pieces, strays: list[int], index: int) -> None:
        self._paint(pieces.mask(strays), ~self._mask(index))
        self._done["removed", "stray piece", index] += len(strays)

    def _may_be_real(self, pieces: Pieces, main: np.ndarray, piece: int) -> bool:
        """Whether the match's word is too little against a piece of which the network is sure."""
        crop = self.crop
        may_join = crop.nears_border(pieces.box(main)) and crop.nears_border(pieces.box([piece]))
        return may_join or crop.match is None or pieces.sizes[piece] > LARGE * pieces.sizes.sum()

    def _is_parted(self, pieces: Pieces, piece: int) -> bool:
        """Whether a piece touches a class outside the model, as where a tumour parts a kidney."""
        box = grow_box(pieces.box([piece]), 1, self.labels.shape)
        return self.crop.locked[box][scipy.ndimage.binary_dilation(pieces.mask([piece], box))].any()

    def _fill_slice(self, body: np.ndarray, piece: np.ndarray, index: int) -> bool:
        """Join two pieces that face each other across one empty slice. That needs no match."""
        both, empty = body | piece, (self.labels == 0) & ~self.crop.locked
        for axis in range(both.ndim):
            first, second, free = (np.moveaxis(mask, axis, 0) for mask in (body, piece, empty))
            between = np.zeros_like(free)
            between[1:-1] = (first[:-2] & second[2:] | second[:-2] & first[2:]) & free[1:-1]
            facing, widest = (m.reshape(len(m), -1).sum(1).max() for m in (between, second))
            if facing > widest / 2:
                self._paint(np.moveaxis(between, 0, axis), both)
                self._done["closed", "gap", index] += 1
                return True
        return False

    def _bridge(self, body: np.ndarray, piece: np.ndarray, index: int) -> bool:
        """Join two pieces by the shortest way, and by what the match holds between them."""
        way = self._distances(body) + self._distances(piece)
        gap = way.min()
        if gap > _WIDEST_GAP * self.model.frame.radius:
            return False
        assert self.crop.match is not None
        between = (way <= 2 * gap) & (self.crop.match[index].numpy() < 0)
        between &= self._closing(body | piece, 2 * gap)
        bridge = (between | (way <= gap + 0.5 * min(self.crop.spacing))) & ~(body | piece)
        free = bridge & ~self.crop.locked
        before, after = (len(find_pieces(body | piece | part).sizes) for part in (False, free))
        if free.sum() < bridge.sum() / 2 or after >= before:  # a tumour may part a kidney
            return False
        self._paint(free, body | piece)
        self._done["closed", "gap", index] += 1
        return True

    def _mend_holes(self, index: int) -> None:
        mask, count = self._mask(index), self.model.topology.holes[index]
        if not mask.any():
            return
        holes = find_holes(mask)
        small = _smallest(holes.sizes, SMALL * mask.sum())
        if (~small).sum() < count.usual and count.regular and index < len(self.structures):
            if not self._close_ring(mask, index):
                self._left.append(f"left an opening {self._in(index)}, too wide to be sure of")
            return
        extra = np.argsort(-holes.sizes, kind="stable")[count.usual :]
        if len(extra) == 0:
            return
        free = holes.count(self.crop.locked) == 0
        doubted = ~self._are_sure(holes)
        allowed = doubted | (count.surprise(count.usual + 1) >= _UNHEARD_OF)
        # Voxels of another structure may go if they are its fringe: few of it, or doubted.
        spare, share = np.ones_like(free), np.where(doubted, LARGE, SMALL)
        for label in self.crop.classes.labels[1:]:
            spare &= holes.count(self.labels == label) <= share * (self.labels == label).sum()
        allowed &= spare
        filled = extra[(small & free & spare)[extra]].tolist()
        large = extra[(~small & free)[extra]].tolist()
        matched = [
            hole for hole in large if allowed[hole] and self._is_matched(holes, hole, index, 0)
        ]
        filled += matched
        if count.regular and (kept := len(large) - len(matched)):
            self._left.append(f"kept {plural(kept, 'hole')} {self._in(index)}, which may be real")
        if filled:
            self._paint(holes.mask(filled), mask)
            self._done["filled", "hole", index] += len(filled)

    def _close_ring(self, mask: np.ndarray, index: int) -> bool:
        """Close the narrowest gap whose closing makes a hole, and leave other notches alone."""
        least, step = SMALL * mask.sum(), min(self.crop.spacing)
        holes = (find_holes(mask).sizes > least).sum()
        for radius in np.arange(step, _WIDEST_RING_GAP * self.model.frame.radius + step, step / 2):
            closed = self._closing(mask, radius) & ~self.crop.locked
            if (find_holes(closed).sizes > least).sum() > holes:
                patches = find_pieces(closed & ~mask)
                for patch in range(len(patches.sizes)):
                    without = closed & ~patches.mask([patch])
                    if (find_holes(without).sizes > least).sum() > holes:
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

    def _are_sure(self, pieces: Pieces) -> np.ndarray:
        """Marks the pieces in most of which the network is sure of the present label."""
        sure = self.crop.certainty.sure & (self.labels == self.crop.labels)
        return pieces.count(sure) > pieces.sizes / 2

    def _are_doubted_specks(self, pieces: Pieces) -> np.ndarray:
        """A structure of mere specks sets no standard of certainty, so any doubt at all counts."""
        certainty = self.crop.certainty
        doubted = (pieces.count(certainty.shortfall > 0) > 0) & certainty.doubt.any()
        doubted &= pieces.sizes < SMALL * self.crop.own.sum()
        return doubted & (doubted.any() and self.crop.match is not None)  # it may be a tumour

    def _is_matched(self, pieces: Pieces, piece: int, index: int, tolerance: float) -> bool:
        """Whether most of a piece lies in the match of a structure."""
        if self.crop.match is None:
            return False
        box, maps = pieces.box([piece]), self.crop.match.numpy()
        sdm = maps[:, *box].min(0) if index == len(self.structures) else maps[index][box]
        return bool((sdm[pieces.mask([piece], box)] < tolerance).mean() > 0.5)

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

    def _distances(self, mask: np.ndarray) -> np.ndarray:
        return scipy.ndimage.distance_transform_edt(~mask, self.crop.spacing)

    def _closing(self, mask: np.ndarray, radius: float) -> np.ndarray:
        return mask | (self._distances(self._distances(mask) > radius) > radius)


def _smallest(sizes: np.ndarray, budget: float) -> np.ndarray:
    """Booleans that mark the smallest of `sizes`, as many as sum to no more than `budget`."""
    order = np.argsort(sizes, kind="stable")
    return (np.cumsum(sizes[order]) <= budget)[np.argsort(order)]
