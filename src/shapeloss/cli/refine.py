"""`shapeloss refine`: correcting a folder of predicted label files."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.inputs import Images, find_cases, images_of
from shapeloss.cli.outputs import rewrite
from shapeloss.io.cases import Case
from shapeloss.tasks.refine.report import RefineReport


def refine(
    model: options.Model,
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help=options.SOURCE_HELP)],
    output: options.OutputFolder,
    overwrite: options.Overwrite = False,
    labels: options.Labels = None,
    strength: Annotated[
        float,
        Option(min=0, metavar="N", help="How much the model counts. inf replaces each organ."),
    ] = 1.0,
    pattern: options.Pattern = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
) -> None:
    """Mend stray pieces, holes and gaps in predicted label files, and print what changed.

    Each file keeps its format, orientation and header, and the labels that the model lacks.
    """
    loaded, chosen = ShapeModel.load(model), options.read_labels(labels)
    chosen = chosen or ([1] if segment else None)

    def change(case: Case) -> tuple[np.ndarray, str]:
        images = images_of(case, loaded)
        refined, reports = loaded.refine(
            images.labels, spacing=images.spacing, labels=chosen, strength=strength, report=True
        )
        return images.join(refined), _describe(images, reports)

    cases = find_cases(loaded, predictions, pattern, segment, spacing, labels=chosen)
    rewrite(cases, output, change, title="Refining", overwrite=overwrite)


def _describe(images: Images, reports: list[RefineReport]) -> str:
    if images.axis is None:
        return str(reports[0])
    changed = [f"{images.place(i)}{report}" for i, report in enumerate(reports) if report.changed]
    notes = Counter(note for report in reports if not report.changed for note in report.notes)
    alone = [f"in {count} of {len(reports)} slices, {note}" for note, count in notes.items()]
    return " | ".join([*(changed or ["unchanged"]), *alone])
