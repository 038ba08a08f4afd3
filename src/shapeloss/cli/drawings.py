"""From a file that someone drew in, where 0 may mean "not drawn", to partial labels."""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from shapeloss.geometry.components import bounding_box, find_pieces
from shapeloss.inputs.drawn import (
    labels_from_extreme_points,
    labels_from_scribbles,
    labels_from_slices,
)

UNLABELLED = -100

# A filled slice covers at least this share of the organ's middle section. A brush 10 mm wide covers
# a fiftieth of a kidney's.
_FILLED_SHARE = 0.15


class Drawn(StrEnum):
    """The values of `--drawn`."""

    slices = "slices"
    dots = "dots"
    extreme_points = "extreme-points"


class Drawing(NamedTuple):
    """What the options say about how the files were drawn."""

    kind: Drawn | None
    axis: int | None
    background: int | None
    unlabelled: int | None

    def check(self) -> None:
        """Refuse options that contradict each other."""
        said = [self.axis is not None, self.background is not None, self.unlabelled is not None]
        allowed = {Drawn.slices: said[0], Drawn.dots: any(said[1:])}
        if sum(said) > 1 or (any(said) and self.kind and not allowed.get(self.kind)):
            raise ValueError(
                "--axis is for slices, and --background or --unlabelled for dots. Give one at most."
            )

    def read(
        self, drawn: np.ndarray, spacing: tuple[float, ...], radius: float
    ) -> tuple[np.ndarray, str]:
        """The partial labels, and what they were taken for. `spacing` is 2D for a 2D model."""
        if self.unlabelled is not None or drawn.min() < 0:
            hidden = drawn < 0 if self.unlabelled is None else drawn == self.unlabelled
            return np.where(hidden, np.int32(UNLABELLED), drawn), "its labelled voxels"
        if np.count_nonzero(drawn) > drawn.size / 2 and self.kind is None:
            common = np.bincount(drawn.ravel())[1:].argmax() + 1
            raise ValueError(
                f"most of it is drawn. If {common} marks the voxels that nobody labelled, give "
                f"--unlabelled {common}."
            )
        kind = self.kind or self._recognize(drawn, spacing, radius)
        if kind is Drawn.dots:
            return labels_from_scribbles(drawn, background=self.background), "dots"
        if kind is Drawn.extreme_points:
            return labels_from_extreme_points(drawn), "extreme points"
        try:
            return labels_from_slices(drawn, axis=self.axis), "slices"
        except ValueError as error:
            raise ValueError(f"{error} See --axis and --drawn dots.") from error

    def _recognize(self, drawn: np.ndarray, spacing: tuple[float, ...], radius: float) -> Drawn:
        if self.axis is not None:
            return Drawn.slices
        box = bounding_box(drawn > 0)
        if len(spacing) == 2 or box is None or self.background is not None:
            return Drawn.dots
        area = find_pieces(drawn[box] > 0).sizes.max() * math.prod(spacing) / max(spacing)
        return Drawn.slices if area >= _FILLED_SHARE * math.pi * radius**2 else Drawn.dots
