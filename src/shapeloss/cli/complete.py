"""`shapeloss complete`: whole label files from a few drawn slices or dots."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from shapeloss._utils.words import plural
from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.drawings import UNLABELLED, Drawing, Drawn
from shapeloss.cli.inputs import Images, find_cases, images_of
from shapeloss.cli.outputs import rewrite
from shapeloss.inputs.labels import labels_in, select_labels
from shapeloss.io.cases import Case
from shapeloss.tasks.complete.pipeline import Completion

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
    instances: Annotated[
        int | None,
        Option(min=1, help="The organs that each file holds at least; by default as in the fit."),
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
            help="Where the axes point in the patient, for volumes that do not say, as in TIFF.",
            rich_help_panel=options.READING,
        ),
    ] = None,
    model_axes: Annotated[
        str | None,
        Option(
            metavar="RAS",
            help="The same for the model's masks, if its fit did not record that.",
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
    loaded = _adapt(ShapeModel.load(model), chosen, model_axes)
    own = sorted(set().union(*loaded.structures or ()))
    if clash := {background, unlabelled}.intersection(own):
        raise ValueError(f"{clash.pop()} is a label of the model. See --labels.")

    def change(case: Case) -> tuple[np.ndarray, str]:
        steps = images_of(case, loaded).spacing
        partial, source = drawing.read(case.labels, steps, loaded.frame.radius)
        if not select_labels(partial, own).any():
            raise ValueError(
                f"it holds the labels {list(labels_in(partial))}, and none of the model's {own}, "
                "so nothing places the organ. Draw some of it, or see --labels."
            )
        images = images_of(case._replace(labels=partial), loaded)
        whole, remarks = _complete(loaded, images, own, _axes_of(case, loaded, axes), instances)
        sizes = ", ".join(f"label {k} has {np.count_nonzero(whole == k)}" for k in own)
        if others := sorted(set(labels_in(partial)).difference(own)):
            remarks.append(f"kept as drawn, since the model lacks them: the labels {others}")
        return whole, "; ".join([f"from {source}, {sizes} voxels", *remarks])

    room = max(loaded.frame.shape) * loaded.frame.step  # a slice may lie at the organ's very end
    cases = find_cases(loaded, sparse, pattern, segment, spacing, room)
    rewrite(cases, output, change, title="Completing", overwrite=overwrite)


def _adapt(model: ShapeModel, labels: list[int] | None, axes: str | None) -> ShapeModel:
    """The model with the drawn `labels` for its own, and with the `axes` of its masks."""
    structures = model.structures or (model.summary.labels or (1,),)
    own = list(dict.fromkeys(sum(structures, ())))
    labels = labels or own
    if len(structures) == 1 and (len(labels) == 1 or model.structures is None):
        structures = (tuple(labels),)  # one organ may be drawn with any labels
    elif len(labels) == len(set(labels)) == len(own):
        structures = tuple(tuple(labels[own.index(k)] for k in each) for each in structures)
    else:
        raise ValueError(
            f"The model has the labels {own}, so --labels needs {len(own)} different ones, in that "
            "order."
        )
    axes = axes.upper() if axes else model.summary.axes
    if model.summary.axes not in (None, axes):
        raise ValueError(f"The model's masks had the axes {model.summary.axes}, not {axes}.")
    summary = replace(model.summary, structures=structures, axes=axes)
    return ShapeModel(model.transformer, model.basis, summary)


def _axes_of(case: Case, model: ShapeModel, given: str | None) -> str | None:
    """A volume and the model must both say how they lie in the patient, or neither."""
    axes = "RAS" if case.file.oriented and model.frame.dims == 3 else given
    if axes is None and model.summary.axes is not None:
        raise ValueError(
            "it does not say how it lies in the patient, and a completion leans on that. Give "
            "--axes, such as SPL for an array from SimpleITK."
        )
    if axes is not None and model.summary.axes is None and model.frame.dims == 3:
        raise ValueError(
            "the model does not say how its masks lay in the patient, and a completion leans on "
            "that. Give --model-axes: RAS if shapeloss read them, or usually SPL if SimpleITK did."
        )
    return axes


def _complete(
    model: ShapeModel, images: Images, own: list[int], axes: str | None, instances: int | None
) -> tuple[np.ndarray, list[str]]:
    """The likeliest labels, and the model's warnings."""
    found, remarks, blank = [], [], 0
    if images.axis is not None:  # one of two organs often ends a few slices before the other
        instances = instances or 1
    for index, labels in enumerate(images.labels):
        marked = select_labels(labels.numpy(), own).any()
        if not marked or (images.axis is not None and labels.min() >= 0):
            found.append(labels.numpy().clip(min=0))
            blank += not marked
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            job = Completion(
                model, labels[None], None, None, images.spacing, axes, instances, UNLABELLED
            )
            found.append(job.label_maps()[0])
        remarks += sorted({images.place(index) + str(warning.message) for warning in caught})
    if blank:
        remarks.append(f"{plural(blank, 'slice')} with no mark of the organ left empty")
    return (found[0] if images.axis is None else np.stack(found, images.axis)), remarks
