"""`shapeloss complete`: whole label files from a few drawn slices or dots."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from typer import Argument, Option

from shapeloss.cli import options
from shapeloss.cli.drawings import UNLABELLED, Drawing, Drawn
from shapeloss.cli.inputs import Images, find_cases, images_of
from shapeloss.cli.outputs import rewrite
from shapeloss.io.cases import Case
from shapeloss.io.labels import labels_in
from shapeloss.shape_model.model import ShapeModel
from shapeloss.shape_model.refinement.report import plural
from shapeloss.shape_model.structures import select_labels

_DRAWING = "How the files were drawn"


def complete(
    model: options.Model,
    sparse: Annotated[Path, Argument(metavar="SPARSE_LABELS", help=options.SOURCE_HELP)],
    output: options.OutputFolder,
    overwrite: options.Overwrite = False,
    labels: Annotated[
        str | None,
        Option(
            metavar="1,2",
            help="The drawn label for each label of the model.",
            show_default="those of the fit",
        ),
    ] = None,
    drawn: Annotated[
        Drawn | None,
        Option(
            help="Filled slices; dots or scribbles inside the organ; or dots on its two ends "
            "along each axis.",
            show_default="slices or dots, by their size",
            rich_help_panel=_DRAWING,
        ),
    ] = None,
    axis: Annotated[
        int | None,
        Option(
            min=0,
            max=2,
            metavar="N",
            help="Across the slices: 0 sagittal, 1 coronal, 2 axial. In a TIFF, 0 for its pages.",
            show_default="found",
            rich_help_panel=_DRAWING,
        ),
    ] = None,
    background: Annotated[
        int | None,
        Option(
            min=1, metavar="LABEL", help="Marks dots outside the organ.", rich_help_panel=_DRAWING
        ),
    ] = None,
    unlabelled: Annotated[
        int | None,
        Option(
            metavar="LABEL",
            help="Marks all that was not drawn, so that 0 is background.",
            rich_help_panel=_DRAWING,
        ),
    ] = None,
    pattern: options.Pattern = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
    axes: Annotated[
        str | None,
        Option(
            metavar="SPL",
            help="Where the axes of a TIFF or .npy volume point in the patient.",
            rich_help_panel=options.READING,
        ),
    ] = None,
) -> None:
    """Complete label files in which only a few slices, dots or scribbles are drawn.

    Drawn voxels keep their labels, and each file its format, orientation and header.
    """
    drawing = Drawing(drawn, axis, background, unlabelled)
    drawing.check()
    chosen = options.read_labels(labels) or ([1] if segment else None)
    loaded, renamed = _renumber(ShapeModel.load(model), chosen)
    if clash := {background, unlabelled} & renamed.keys():
        raise ValueError(f"{clash.pop()} is a label of the model. See --labels.")

    def change(case: Case) -> tuple[np.ndarray, str]:
        if drawn is not Drawn.extreme_points and case.file.is_cropped_to_segments():
            raise ValueError(
                "it is cropped to what was drawn, so the organ has no room to grow. Save it in "
                "3D Slicer at the full extent of its scan."
            )
        steps = images_of(case, loaded).spacing
        partial, source = drawing.read(case.labels, steps, loaded.frame.radius)
        images = images_of(case._replace(labels=_for_the_model(partial, renamed)), loaded)
        found, remarks = _complete(loaded, images, "RAS" if case.file.oriented else axes)
        table = np.zeros(max(renamed.values()) + 1, np.min_scalar_type(max(renamed)))
        table[list(renamed.values())] = list(renamed)
        whole = np.where(partial > 0, case.labels, table[images.join(found)])
        sizes = ", ".join(f"label {k} has {np.count_nonzero(whole == k)}" for k in renamed)
        return whole, "; ".join([f"from {source}, {sizes} voxels", *remarks])

    cases = find_cases(loaded, sparse, pattern, segment, spacing)
    rewrite(cases, output, change, title="Completing", overwrite=overwrite)


def _renumber(model: ShapeModel, labels: list[int] | None) -> tuple[ShapeModel, dict[int, int]]:
    """The model with its labels counted from 1, and the number for each drawn label.

    `complete` returns a float for each voxel and each number up to the highest label.
    """
    structures = model.structures or (model.summary.labels or (1,),)
    own = list(dict.fromkeys(sum(structures, ())))
    number = {label: rank for rank, label in enumerate(sorted(own), 1)}
    counted = tuple(tuple(number[label] for label in each) for each in structures)
    model = ShapeModel(model.transformer, model.basis, replace(model.summary, structures=counted))
    labels = labels or own
    if len(structures) == len(labels) == 1:  # an organ of several labels may be drawn with one
        return model, {labels[0]: 1}
    if len(labels) != len(own) or len(set(labels)) < len(labels):
        raise ValueError(
            f"The model has the labels {own}, so --labels needs {len(own)} different ones, in that "
            "order."
        )
    return model, {drawn: number[label] for drawn, label in zip(labels, own, strict=True)}


def _for_the_model(partial: np.ndarray, renamed: dict[int, int]) -> np.ndarray:
    """To the model, another organ's label is background."""
    if not select_labels(partial, renamed).any():
        raise ValueError(
            f"it holds the labels {list(labels_in(partial))}, and none of the model's "
            f"{list(renamed)}, so nothing places the organ. Draw some of it, or see --labels."
        )
    labels = np.where(partial == UNLABELLED, np.int16(UNLABELLED), np.int16(0))
    for drawn, own in renamed.items():
        labels[partial == drawn] = own
    return labels


def _complete(
    model: ShapeModel, images: Images, axes: str | None
) -> tuple[torch.Tensor, list[str]]:
    """The likeliest labels, and the model's warnings."""
    if model.summary.axes is not None and axes is None:
        raise ValueError(
            "it does not say how it lies in the patient, and a completion leans on that. Give "
            "--axes, such as SPL for an array from SimpleITK."
        )
    found, remarks, blank = torch.zeros_like(images.labels, dtype=torch.uint8), [], 0
    for index, labels in enumerate(images.labels):
        if labels.max() <= 0 or (images.axis is not None and labels.min() >= 0):
            found[index] = labels.clamp(min=0)
            blank += int(labels.max() <= 0)
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            shares = model.complete(labels[None], spacing=images.spacing, axes=axes)[0]
        for plane, each in zip(found[index], shares.unbind(1), strict=True):  # to save memory
            plane[:] = each.max(0).indices
        remarks += [images.place(index) + str(warning.message) for warning in caught]
    return found, remarks + [
        f"{plural(blank, 'slice')} with no mark of the organ left empty"
    ] * bool(blank)
