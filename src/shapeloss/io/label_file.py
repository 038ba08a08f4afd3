"""An opened label file, which can write other labels in its own likeness."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np

from shapeloss.geometry.components import bounding_box
from shapeloss.io.drafts import write_through_draft
from shapeloss.io.errors import blaming
from shapeloss.io.formats import MASK_SUFFIXES, read_stored, suffix_of
from shapeloss.io.labels import copy_labels, refuse_grey_levels
from shapeloss.io.layers import merge_layers, spread_layers
from shapeloss.io.orientation import Orientation
from shapeloss.io.segments import (
    add_segments,
    choose_segments,
    list_segments,
    merge_segments,
    spread_segments,
)
from shapeloss.io.stored import Stored

_SPACING_ROUNDING = 0.005  # of a spacing that was saved with three decimals
_SAME_FORMAT = {
    **{".nii.gz": ".nii", ".img": ".hdr", ".mgz": ".mgh"},
    **{".nhdr": ".nrrd", ".mhd": ".mha", ".tiff": ".tif"},
}


class LabelFile:
    """A file's labels in the library's axis order, with all that it takes to write them back.

    Attributes:
        spacing: In millimetres, or `None` if the file has none.
        oriented: Whether the file says how it lies in the patient.
    """

    def __init__(
        self,
        path: Path,
        segment: str | None = None,
        *,
        usual_segment: str | None = None,
        known: tuple[str, ...] = MASK_SUFFIXES,
        room: float = 0.0,
    ) -> None:
        """`usual_segment` stands in for `segment` in a file that has segments.

        A Slicer file that is cropped to its segments gains `room` millimetres on every side.
        """
        self.path = path
        path.stat()  # a missing file raises FileNotFoundError, and is not called damaged
        with blaming(path):
            self.stored = read_stored(path, known)
            layers = self.stored.layers
            if layers.dtype.kind == "c":
                raise ValueError("it holds complex numbers. Save their magnitude.")
            if room and self._is_cropped_to_segments():
                self.stored = _widen(self.stored, room)
            self.orientation = Orientation.of(self.stored)
            if len(self.shape) not in (2, 3) or not layers.size or layers.dtype.kind not in "biuf":
                raise ValueError(
                    f"it holds {layers.dtype} of shape {self.shape}, not a 2D or 3D image."
                )
            if segment is None and usual_segment is not None and list_segments(self.stored):
                segment = usual_segment
            self._segment_name = segment
            self._segments = choose_segments(self.stored, segment)
        self.oriented = self.stored.directions is not None
        steps = self.stored.spacing
        # NIfTI keeps spacing in float32: six digits make the formats agree.
        self.spacing = (
            tuple(float(f"{steps[a]:.6g}") for a in self.orientation.axes) if steps else None
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `labels`."""
        return tuple(self.orientation.shape[axis] for axis in self.orientation.axes)

    @cached_property
    def labels(self) -> np.ndarray:
        """The labels as they are stored: white is still 255."""
        with blaming(self.path):
            stored, segments = self.stored, self._segments
            values = merge_segments(stored, segments) if segments else merge_layers(stored)
            labels = copy_labels(self.orientation.apply(values))
            refuse_grey_levels(labels)
        return labels

    def beside_other_segments(self, labels: np.ndarray) -> np.ndarray:
        """`labels`, with a label of its own for the segments that were not read.

        That shows whether the file was cropped to all its segments together.
        """
        if not self._segments:
            return labels
        others = (self.orientation.apply(self.stored.layers.max(0)) > 0) & (labels == 0)
        return np.where(others, np.int32(labels.max()) + 1, labels) if others.any() else labels

    @property
    def segment_labels(self) -> dict[str, int]:
        """The label of each Slicer segment that was read, by name."""
        return {each.name: each.label for each in self._segments or list_segments(self.stored)}

    def _is_cropped_to_segments(self) -> bool:
        """Whether it is a Slicer file that ends, on every side, where its segments do."""
        if not list_segments(self.stored):
            return False
        drawn = self.stored.layers.max(0) > 0
        return bounding_box(drawn) == tuple(slice(0, size) for size in drawn.shape)

    def grid_difference(self, other: "LabelFile") -> str | None:
        """In what the two files' voxels lie differently, as far as both of them say."""
        if self.shape != other.shape:
            return f"shape: {self.shape} and {other.shape}"
        if (self.stored.origin is None) != (other.stored.origin is None):
            return "geometry: only one says how it lies, so the other may be flipped against it"
        if self.spacing is None or other.spacing is None:
            return None
        if not np.allclose(self.spacing, other.spacing, rtol=_SPACING_ROUNDING, atol=0):
            return f"spacing: {self.spacing} and {other.spacing}"
        ours, theirs = (file.orientation.corners(file.stored) for file in (self, other))
        if ours is None or theirs is None:
            return None
        gap = np.linalg.norm(ours - theirs, axis=1).max()
        return f"position, by {gap:.3g} mm" if gap > max(self.spacing) / 2 else None

    def write(self, path: Path, labels: np.ndarray) -> None:
        """Write a file in which `labels` stand for this one's, and all else is the same."""
        with blaming(path, "write"):
            ours, theirs = suffix_of(self.path), suffix_of(path)
            if _SAME_FORMAT.get(ours, ours) != _SAME_FORMAT.get(theirs, theirs):
                raise ValueError(
                    f"it takes the header of {self.path}, so it must end in {ours} too."
                )
            if labels.shape != self.shape:
                raise ValueError(
                    f"the labels have the shape {labels.shape}, but {self.path} reads as "
                    f"{self.shape}. Keep the axes as read_mask gives them."
                )
            values = self.orientation.undo(labels)
            name = self._segment_name
            stored = add_segments(self.stored, values) if name is None else self.stored
            if segments := choose_segments(stored, name):
                layers = spread_segments(stored, segments, values)
            else:
                layers = spread_layers(stored, values)
            write_through_draft(path, lambda draft: stored.save(draft, layers), layers, self.path)


def _widen(stored: Stored, room: float) -> Stored:
    if stored.pad is None or stored.spacing is None:
        raise ValueError(
            "it is cropped to its segments, and does not say where it lies. Save it in 3D Slicer "
            "at the full extent of its scan."
        )
    return stored.pad([math.ceil(room / step) for step in stored.spacing])
