"""`shapeloss complete`: whole label files from a few drawn slices or dots."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
from torch import Tensor
from typer import Argument, Option

from shapeloss._utils.words import plural
from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.drawings import UNLABELLED, Drawing, Drawn
from shapeloss.cli.inputs import Images, find_cases, images_of
from shapeloss.cli.outputs import rewrite
from shapeloss.inputs.classes import Labels
from shapeloss.inputs.labels import labels_in, select_labels
from shapeloss.io.cases import Case
from shapeloss.shape_model.structures import unite
from shapeloss.tasks.complete.inputs import choose_structures
from shapeloss.tasks.complete.pipeline import Completion

_DRAWING = "How the files were drawn"


def complete(
    model: options.Model,
    sparse: Annotated[Path, Argument(metavar="SPARSE_LABELS", help=options.SOURCE_HELP)],
    output: options.OutputFolder,
    overwrite: options.Overwrite = False,
    labels: options.Labels = None,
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
    loaded, model_axes = ShapeModel.load(model), model_axes and model_axes.upper()
    summary, chosen = loaded.summary, _read_labels(labels, loaded) or ([1] if segment else None)
    if model_axes and summary.axes not in (None, model_axes):
        raise ValueError(f"The model's masks had the axes {summary.axes}, not {model_axes}.")
    if clash := {background, unlabelled} & set(unite(choose_structures(summary, chosen, set()))):
        raise ValueError(f"{clash.pop()} is a label of the model. See --labels.")

    def change(case: Case) -> tuple[np.ndarray, str]:
        partial, source = drawing.read(case, images_of(case, loaded), loaded.frame.radius)
        present = labels_in(partial)
        structures = choose_structures(summary, chosen, set(present))
        own = list(unite(structures))
        if not set(present).intersection(own):
            raise ValueError(
                f"it holds the labels {list(present)}, and none of the model's {own}, "
                "so nothing places the organ. Draw some of it, or see --labels."
            )
        images = images_of(case._replace(labels=partial), loaded)
        lying = _axes_of(case, summary.axes or model_axes, loaded.frame.dims, axes)
        # One of two organs often ends a few slices before the other.
        least = instances or (None if images.axis is None else 1)
        named = structures if len(structures) > 1 else own  # the same in every slice

        def fill(image: Tensor) -> np.ndarray:
            arguments = image[None], named, None, images.spacing, lying, least, UNLABELLED
            return Completion(loaded, *arguments, model_axes=model_axes).label_maps()[0]

        whole, remarks = _complete(images, own, fill)
        sizes = ", ".join(f"label {k} has {np.count_nonzero(whole == k)}" for k in own)
        if others := sorted(set(present).difference(own)):
            remarks.append(f"kept as drawn, since the model lacks them: the labels {others}")
        return whole, "; ".join([f"from {source}, {sizes} voxels", *remarks])

    room = max(loaded.frame.shape) * loaded.frame.step  # a slice may lie at the organ's very end
    cases = find_cases(loaded, sparse, pattern, segment, spacing, room, labels=chosen)
    rewrite(cases, output, change, title="Completing", overwrite=overwrite)


def _read_labels(text: str | None, model: ShapeModel) -> Labels:
    """From `1,2`, or from `1+2,2` for a joint model whose structures hold several labels."""
    nested = "+" in (text or "") and len(model.structures or ()) > 1
    return options.read_structures(text) if nested else options.read_labels(text)


def _axes_of(case: Case, fitted: str | None, dims: int, given: str | None) -> str | None:
    """A volume and the model must both say how they lie in the patient, or neither."""
    axes = "RAS" if case.file.oriented and dims == 3 else given
    if axes is None and fitted is not None:
        raise ValueError(
            "it does not say how it lies in the patient, and a completion leans on that. Give "
            "--axes, such as SPL for an array from SimpleITK."
        )
    if axes is not None and fitted is None and dims == 3:
        raise ValueError(
            "the model does not say how its masks lay in the patient, and a completion leans on "
            "that. Give --model-axes: RAS if shapeloss read them, or usually SPL if SimpleITK did."
        )
    return axes


def _complete(
    images: Images, own: list[int], fill: Callable[[Tensor], np.ndarray]
) -> tuple[np.ndarray, list[str]]:
    """Fill each image that has marks and unlabelled voxels. It returns the warnings too."""
    found, remarks, blank, full = [], [], 0, 0
    for index, labels in enumerate(images.labels):
        marked = bool(select_labels(labels.numpy(), own).any())
        if not marked or labels.min() >= 0:
            found.append(labels.numpy().clip(min=0))
            blank, full = blank + (not marked), full + marked
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found.append(fill(labels))
        remarks += sorted({images.place(index) + str(warning.message) for warning in caught})
    if full:
        what = "the image" if images.axis is None else plural(full, "slice")
        remarks.append(f"{what} labelled in full, and left as drawn")
    if blank:
        remarks.append(f"{plural(blank, 'slice')} with no mark of the organ left empty")
    return (found[0] if images.axis is None else np.stack(found, images.axis)), remarks
