"""The numbers of organs, pieces and holes that a model has learnt to expect."""

import math
from typing import NamedTuple

import numpy as np

from shapeloss.shape_model.summary import FitSummary

# A count is a rule if this share of the fitted organs keep to it. Walls in cardiac MRI are closed
# rings in 97% of slices; kidneys, whose cavities are real, stay below.
_REGULAR = 0.9


class Count(NamedTuple):
    """How often something was counted 0, 1, 2... times in the fit."""

    frequencies: np.ndarray

    @property
    def usual(self) -> int:
        """The commonest count."""
        return int(self.frequencies.argmax())

    @property
    def regular(self) -> bool:
        """Whether nearly all organs have the usual count."""
        return bool(self.frequencies.max() >= _REGULAR * self.frequencies.sum())

    def is_common(self, count: int) -> bool:
        """Whether too many organs had this count for it to be an exception."""
        return bool(
            self.frequencies[count : count + 1].sum() > (1 - _REGULAR) * self.frequencies.sum()
        )

    def rarity(self, count: int) -> float:
        """How rare a count this far from the usual one is, in standard deviations of a normal."""
        if count == self.usual:
            return 0.0
        tail = self.frequencies[count:] if count > self.usual else self.frequencies[: count + 1]
        # Half a case more, since few masks cannot show that something never happens.
        return math.sqrt(-2 * math.log((tail.sum() + 0.5) / (self.frequencies.sum() + 1)))


class Topology(NamedTuple):
    """The counts of a fit. `pieces` and `holes` hold one for each structure, then their union's."""

    organs: Count
    pieces: tuple[Count, ...]
    holes: tuple[Count, ...]

    @classmethod
    def of(cls, summary: FitSummary) -> "Topology":
        """Read a summary. Organs that lack a structure say nothing about its holes."""
        pieces, holes = (tuple(map(_count, part.T)) for part in (summary.pieces, summary.holes))
        for own, hollow in zip(pieces, holes, strict=True):
            hollow.frequencies[0] -= own.frequencies[0]
        return cls(_count(summary.organ_counts), pieces, holes)


def _count(values: np.ndarray) -> Count:
    return Count(np.bincount(values, minlength=1))
