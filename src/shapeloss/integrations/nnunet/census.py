"""One pass over the training labels: how each structure shows, and its examples for a fit."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from shapeloss.fit.label_maps import LabelMap
from shapeloss.geometry.components import Box, grow_box
from shapeloss.inputs.labels import select_labels
from shapeloss.integrations.nnunet.labels import PADDING, Labels
from shapeloss.metrics.label_maps import box_around, label_boxes
from shapeloss.organs.finder import find_organs


class Sight(Enum):
    """What a case shows of a structure."""

    WHOLE = "whole"
    LARGE = "larger than a patch"
    CUT = "cut by the scan's edge"
    PARTLY = "partly labelled"
    ABSENT = "absent"


_REMEDIES = {
    Sight.LARGE: "Use 3d_lowres, or plans with a larger patch.",
    Sight.PARTLY: "Fill in such labels with `shapeloss complete`, and train on its output.",
}


class _Example(NamedTuple):
    """The box around a structure, compressed so that thousands fit in memory."""

    name: str
    shape: tuple[int, ...]
    box: Box
    dtype: np.dtype
    packed: bytes

    def unpack(self) -> LabelMap:
        labels = np.zeros(self.shape, self.dtype)  # a model records where its organs lay
        crop = np.frombuffer(zlib.decompress(self.packed), self.dtype)
        labels[self.box] = crop.reshape(labels[self.box].shape)
        return LabelMap(labels, name=self.name)


class Census:
    """Reads each case once, for any number of structures.

    Args:
        patch: The size of nnU-Net's patches.
        spacing: That of the cases.
        ignore_label: The data set's.
        keep_cut: Whether an organ that the scan's edge cuts counts as whole, as in a fit.
        instances: As in a fit.

    Attributes:
        hidden: The labels under which an organ may go on.
        sights: For each structure, how many cases showed it in each way.
    """

    def __init__(
        self,
        patch: Sequence[int],
        spacing: Sequence[float],
        ignore_label: int | None,
        *,
        keep_cut: bool = False,
        instances: int | None = None,
    ) -> None:
        self.patch, self.spacing, self.ignore_label = patch, spacing, ignore_label
        self.keep_cut, self.instances = keep_cut, instances
        self.hidden = [PADDING] if ignore_label is None else [PADDING, ignore_label]
        self.sights: dict[Labels, Counter[Sight]] = defaultdict(Counter)
        self._examples: dict[Labels, list[_Example]] = defaultdict(list)

    def read(self, cases: Iterable[tuple[str, np.ndarray]], structures: Sequence[Labels]) -> None:
        """Look for `structures` in named label maps. Without structures, no case is read."""
        for name, labels in cases if structures else ():
            boxes = label_boxes(labels)
            for structure in structures:
                own = [boxes[label] for label in structure if label in boxes]
                box = box_around(own, 1, labels.shape)  # the margin shows what the organ meets
                sight = self._take(name, labels, box, structure) if own else Sight.ABSENT
                self.sights[structure][sight] += 1

    def examples(self, structure: Labels) -> Iterator[LabelMap]:
        """The cases that hold all of it, without their other labels."""
        return map(_Example.unpack, self._examples[structure])

    def describe(self, structure: Labels) -> str:
        """How the cases showed it, and what would make more of them count."""
        sights = self.sights[structure]
        counts = ", ".join(f"{sight.value} in {count}" for sight, count in sights.most_common())
        remedies = [remedy for sight, remedy in _REMEDIES.items() if sights[sight]]
        return " ".join([f"Of {sights.total()} cases, it is {counts}.", *remedies])

    def _take(self, name: str, labels: np.ndarray, box: Box, structure: Labels) -> Sight:
        crop = labels[box] * select_labels(labels[box], [*structure, *self.hidden])
        sight = self._judge(crop, structure)
        if sight in (Sight.WHOLE, Sight.LARGE):  # or the model would lack the large ones
            packed = zlib.compress(crop.tobytes(), 1)
            self._examples[structure].append(_Example(name, labels.shape, box, crop.dtype, packed))
        return sight

    def _judge(self, crop: np.ndarray, structure: Labels) -> Sight:
        organs = find_organs(
            crop, (structure,), self.spacing, self.hidden, most=self.instances
        ).organs
        # Whatever `keep_cut` says, or a few labelled slices would be fitted as a flat organ.
        cut = (crop[grow_box(organ.box, 1, crop.shape)] for organ in organs if organ.cut)
        if self.ignore_label is not None and any(self.ignore_label in near for near in cut):
            return Sight.PARTLY
        sizes = [organ.masks.shape[1:] for organ in organs if self.keep_cut or not organ.cut]
        if not sizes:
            return Sight.CUT
        return Sight.WHOLE if np.less_equal(sizes, self.patch).all(1).any() else Sight.LARGE
