"""From a file that someone drew in, where 0 may mean "not drawn", to partial labels."""

import math
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import scipy

from shapeloss._utils.errors import OptionError
from shapeloss.cli.inputs import Images
from shapeloss.geometry.components import bounding_box, find_pieces
from shapeloss.inputs.drawn import (
    labels_from_extreme_points,
    labels_from_scribbles,
    labels_from_slices,
)
from shapeloss.io.cases import Case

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

    def read(self, case: Case, images: Images, radius: float) -> tuple[np.ndarray, str]:
        """The partial labels, and what they were taken for. `radius` is the model's."""
        drawn = case.labels
        if self.unlabelled is not None or drawn.min() < 0:
            hidden = drawn < 0 if self.unlabelled is None else drawn == self.unlabelled
            return np.where(hidden, np.int32(UNLABELLED), drawn), "its labelled voxels"
        if np.count_nonzero(drawn) > drawn.size / 2 and self.kind is None:
            common = np.bincount(drawn.ravel())[1:].argmax() + 1
            raise ValueError(
                f"most of it is drawn. If {common} marks the voxels that nobody labelled, give "
                f"--unlabelled {common}."
            )
        if self.kind is Drawn.extreme_points:
            return labels_from_extreme_points(drawn), "extreme points"
        if self.kind is not Drawn.dots and self.background is None:
            filled = self._read_slices(case, images, _FILLED_SHARE * math.pi * radius**2)
            if filled is not None:
                return filled, "slices"
        return labels_from_scribbles(drawn, background=self.background), "dots"

    def _read_slices(self, case: Case, images: Images, least_area: float) -> np.ndarray | None:
        """The partial labels, if the options or a mark of `least_area` show filled slices."""
        drawn, told = case.labels, self.kind is Drawn.slices or self.axis is not None
        if len(images.spacing) == 3:
            if not told and _largest_area(drawn > 0, images.spacing) < least_area:
                return None
            try:
                return labels_from_slices(drawn, axis=self.axis)
            except OptionError as error:
                after = f"{error.after} See --drawn."
                raise OptionError(error.before, error.option, error.value, after) from error
            except ValueError as error:
                raise ValueError(f"{error} See --background.") from error
        # A 2D model completes from the lines that slices across another axis leave in its own.
        if images.axis is not None and self.axis != images.axis:
            if self.axis is not None:
                return labels_from_slices(drawn, axis=self.axis)
            if told or _largest_area(drawn > 0, case.spacing or (1.0,) * 3) >= least_area:
                with suppress(ValueError):
                    return labels_from_slices(drawn)
        # Long scribbles cover much too, but are thin.
        patches = scipy.ndimage.binary_opening(images.labels.numpy() > 0, np.ones((1, 3, 3)))
        areas = (
            _largest_area(each[None], (min(images.spacing), *images.spacing)) for each in patches
        )
        return drawn if told or max(areas) >= least_area else None


def _largest_area(marked: np.ndarray, spacing: tuple[float, ...]) -> float:
    """The area that the largest piece of a volume covers, seen along the axis where it is most."""
    if (box := bounding_box(marked)) is None:
        return 0.0
    pieces = find_pieces(marked[box])
    largest, voxel = pieces.mask([int(pieces.sizes.argmax())]), math.prod(spacing)
    return max(float(largest.any(axis).sum()) * voxel / step for axis, step in enumerate(spacing))
