"""A label file as the input of a shape model: one image, or for a 2D model, a volume's slices."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.slices import slice_axis
from shapeloss.inputs.classes import Labels
from shapeloss.io.cases import Case, Cases
from shapeloss.io.label_file import LabelFile
from shapeloss.io.segments import renumbered


class Images(NamedTuple):
    """A file's label maps `(B, *S)`, their spacing, and the axis along which it was sliced."""

    labels: Tensor
    spacing: tuple[float, ...]
    axis: int | None

    def join(self, labels: Tensor) -> np.ndarray:
        """Put label maps `(B, *S)` back together as the file had them."""
        return (labels[0] if self.axis is None else labels.movedim(0, self.axis)).numpy()

    def place(self, index: int) -> str:
        """What to say before a remark on one of the images."""
        return "" if self.axis is None else f"slice {index}: "


def find_cases(
    model: ShapeModel,
    source: Path,
    pattern: str | None,
    segment: str | None,
    spacing: str | None,
    room: float = 0.0,
    *,
    labels: Labels = None,
) -> Cases:
    """The files that the options name. Of a Slicer file, the fit's segment is read by default.

    Unless `segment` or `labels` chooses the organ, a file must number its segments as the fit's.
    """
    return Cases(
        source,
        pattern=pattern,
        segment=segment,
        spacing=options.read_spacing(spacing),
        usual_segment=model.summary.notes.get("segment"),
        room=room,
        check=None if segment or labels else partial(_check_numbering, model),
    )


def _check_numbering(model: ShapeModel, file: LabelFile) -> None:
    found, fitted = file.segment_labels, json.loads(model.summary.notes.get("segments", "{}"))
    for name in renumbered(found, fitted):
        if any((found[name] in own) != (fitted[name] in own) for own in model.structures or ()):
            raise ValueError(
                f"it gives the segment {name!r} the label {found[name]}, but the model's files "
                f"gave it {fitted[name]}. Give this file's --labels, or --segment."
            )


def images_of(case: Case, model: ShapeModel) -> Images:
    """Check that a file suits the model, and give it a spacing."""
    labels, spacing, axis = torch.from_numpy(case.labels)[None], case.spacing, None
    if case.labels.ndim == 3 and "slices" in model.summary.notes:
        axis, spacing = slice_axis(spacing, oriented=case.file.oriented)
        labels = labels[0].movedim(axis, 0).contiguous()
    if labels.ndim - 1 != model.frame.dims:
        advice = " For a volume's slices, fit with --slices." * (case.labels.ndim == 3)
        raise ValueError(
            f"it is {case.labels.ndim}D, but the model is {model.frame.dims}D.{advice}"
        )
    return Images(labels, spacing or _spacing_of_the_fit(model), axis)


def _spacing_of_the_fit(model: ShapeModel) -> tuple[float, ...]:
    summary = model.summary
    if summary.spacing is None:
        raise ValueError("it stores no spacing, and the model's masks differed. Give --spacing.")
    if summary.axes is not None and model.spacing is None:
        raise ValueError(
            f"it stores no spacing, and its axes may not be in the order {summary.axes} of the "
            "model's masks. Give --spacing in the order of its own axes."
        )
    return summary.spacing
