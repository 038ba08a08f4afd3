"""`shapeloss score`: which label files look wrong, and why."""

import math
import statistics
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from shapeloss._utils.files import write_atomically
from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.batch import Batch
from shapeloss.cli.inputs import find_cases, images_of
from shapeloss.cli.poses import PoseReadout
from shapeloss.cli.slices import volume_threshold
from shapeloss.cli.text import Row, as_csv, as_table
from shapeloss.geometry.pose import Pose
from shapeloss.inputs.classes import resolve_structures
from shapeloss.inputs.labels import labels_in, select_labels
from shapeloss.io.cases import Case
from shapeloss.io.organs import CUT, EMPTY, refuse_ignore_label
from shapeloss.organs.finder import find_organs
from shapeloss.organs.instance import Instance, distance_maps
from shapeloss.shape_model.structures import unite
from shapeloss.tasks.score import saw_only_crops

_FORMATS = {"unusualness": ".2f", "organs": "d", "volume": ".7g", "scale": ".2f"}
_ON_SCREEN = ("file", *_FORMATS, "note")


def score(
    model: options.Model,
    folder: options.Folder,
    output: Annotated[
        Path | None,
        Option("--output", "-o", "--csv", help="Also write the table, with poses, as CSV."),
    ] = None,
    labels: options.Labels = None,
    instances: Annotated[
        int | None,
        Option(min=1, help="The organs in each file; by default as in the fit, or in most files."),
    ] = None,
    check_position: Annotated[
        bool,
        Option(
            "--check-position", help="Also flag organs in an unusual place, as swapped sides are."
        ),
    ] = False,
    pattern: options.Pattern = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
) -> None:
    """List how unusual each label file is, and why, the most unusual first.

    It needs no ground truth, so it can flag failed segmentations.
    """
    loaded = ShapeModel.load(model)
    chosen = options.read_labels(labels)
    cases = find_cases(loaded, folder, pattern, segment, spacing, labels=chosen)
    if output is not None:
        options.check_output(output, ".csv", [model, *cases.paths.values()])
    scorer = _Scorer(loaded, chosen or ([1] if segment else None), check_position)
    batch = Batch(cases.paths)
    scored = dict(batch.map("Scoring", lambda name: scorer.measure(cases.read(name), instances)))
    counts = {name: int(row["organs"]) for name, (row, _) in scored.items()}
    usual = max(statistics.multimode(counts.values()), default=0)
    # Crops do not show how many organs a scan has, but the folder does.
    inferred = instances is None and saw_only_crops(loaded) and usual > 1
    for name in (name for name, count in counts.items() if inferred and count != usual):
        scored[name] = scorer.measure(cases.read(name), usual)
    rows: list[Row] = [{"file": name, **row} for name, (row, _) in scored.items()]
    rows.sort(key=lambda row: -float(row["unusualness"]))
    if output is not None:  # first, since a reader such as `head` may close the pipe
        blank = dict.fromkeys(rows[0], math.nan)
        failed: list[Row] = [{**blank, "file": n, "note": why} for n, why in batch.failures.items()]
        write_atomically(output, as_csv(rows + failed))
    print(as_table([{name: row[name] for name in _ON_SCREEN} for row in rows], _FORMATS))
    unusual = sum(float(row["unusualness"]) > limit for row, limit in scored.values())
    limits = " or ".join(sorted({f"{limit:.2f}" for _, limit in scored.values()}))
    print(f"\n{unusual} of {len(rows)} are above the model's threshold of {limits}.")
    if inferred:
        print(f"Most files hold {usual} organs, so all should. --instances sets that number.")
    batch.finish()


class _Scorer:
    def __init__(
        self,
        model: ShapeModel,
        labels: list[int] | None,
        check_position: bool,
    ) -> None:
        self.model = model
        self.explain = partial(model.explain, labels=labels, check_position=check_position)
        self.labels = labels
        self.readout = PoseReadout(model.summary)

    def measure(self, case: Case, instances: int | None) -> tuple[Row, float]:
        """A file's row and threshold. The pose is that of its largest organ, or worst slice."""
        images, found = images_of(case, self.model), labels_in(case.labels)
        if self.labels is None and self.model.structures is None:
            refuse_ignore_label("it", found)
        structures = resolve_structures(self.model.summary, self.labels, found)
        maps, rows, threshold = images.labels.numpy(), [0], self.model.threshold
        if images.axis is not None:  # structures fade out towards the ends, but not in between
            held = sum(select_labels(maps, labels).any((1, 2)) * 1 for labels in structures)
            first, last = np.flatnonzero(held == np.max(held))[[0, -1]]
            rows, threshold = list(range(first, last + 1)), volume_threshold(self.model)
        reports = self.explain(images.labels[rows], spacing=images.spacing, instances=instances)
        row, report = max(zip(rows, reports, strict=True), key=lambda pair: pair[1].score)

        whole = maps[row] if images.axis is not None else case.file.beside_other_segments(maps[row])
        organs = find_organs(whole, structures, images.spacing, model=self.model).organs
        notes: list[str] = [EMPTY]
        numbers = dict.fromkeys(self.readout.numbers(self.readout.fitted), math.nan)
        if organs:
            pose = self._pose(organs[0], whole.shape, images.spacing)
            numbers = {name: value.item() for name, value in self.readout.numbers(pose).items()}
            notes = [reason for reason in report.reasons if reason.code != "uncounted"]
            notes += [CUT] * any(organ.cut for organ in organs)
            notes += ["mirrored"] * bool(self.readout.one_handed and self.readout.mirrored(pose))
        voxels = np.count_nonzero(select_labels(case.labels, unite(structures)))
        return {
            "unusualness": report.score,
            "organs": report.organs,
            "volume": voxels * math.prod(case.spacing or images.spacing),
            **numbers,
            "note": images.place(row) + "; ".join(notes) if notes else "",
        }, threshold

    def _pose(self, organ: Instance, shape: tuple[int, ...], spacing: tuple[float, ...]) -> Pose:
        """Found on a crop, so that a whole-body scan costs little more than its organ."""
        sdm, steps, centre = distance_maps(organ, shape, spacing)
        transformer = self.model.transformer
        pose = transformer(sdm, steps).pose
        if transformer.search is not None:  # otherwise the pose is tied to the image's centre
            pose = pose._replace(translation=pose.translation + centre)
        return pose
