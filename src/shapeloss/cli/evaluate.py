"""`shapeloss evaluate`: predictions against their true labels."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
from typer import Argument, Option

from shapeloss._utils.files import write_atomically
from shapeloss.cli import options
from shapeloss.cli.batch import Batch
from shapeloss.cli.text import Row, as_csv, as_table
from shapeloss.io.cases import Case, Cases
from shapeloss.io.labels import WHITES
from shapeloss.io.segments import renumbered
from shapeloss.metrics.label_maps import DEFAULT_TOLERANCE, LabelScores, by_label

_SCORES = {"dice": ".2f", "hd95": ".2f", "mean_distance": ".2f", "surface_dice": ".2f"}
_COUNTS = ("cases", "missed", "invented", "wrong_topology")
_MOST_LISTED = 10
_FORMATS = _SCORES | dict.fromkeys(_COUNTS, "d")


def evaluate(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help=options.SOURCE_HELP)],
    truth: Annotated[Path, Argument(metavar="LABELS", help="The true labels, likewise.")],
    output: Annotated[
        Path | None,
        Option("--csv", "--output", "-o", help="Write each case's rows here, not to the screen."),
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="1,2", help="The labels to score.", show_default="all but 0")
    ] = None,
    ignore: Annotated[
        int | None, Option(metavar="LABEL", help="A true label whose voxels do not count.")
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="MM", help="That of the surface Dice.")
    ] = DEFAULT_TOLERANCE,
    pattern: options.Pattern = None,
    prediction_pattern: options.PredictionPattern = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
) -> None:
    """Compare predictions with true labels, by case and label.

    It gives Dice, HD95, mean surface distance, surface Dice and wrong topology.
    """
    chosen, steps = options.read_labels(labels), options.read_spacing(spacing)
    ours = Cases(predictions, pattern=prediction_pattern, segment=segment, spacing=steps)
    theirs = Cases(truth, pattern=pattern, segment=segment, spacing=steps)
    if output is not None:
        options.check_output(output, ".csv", [*ours.paths.values(), *theirs.paths.values()])
    pairs, units = _pair(ours, theirs), set()

    def score(case: str) -> list[Row]:
        predicted, true = _read_pair(case, ours, theirs, *pairs[case])
        target = true.labels
        if ignore is not None:
            target = np.where(true.file.labels == ignore, np.int32(-1), target)
        elif chosen is None and target.max() in WHITES:
            raise ValueError(
                f"{true.file.path} holds {target.max()}, which often marks voxels to ignore. "
                "Give it as --ignore, or choose --labels."
            )
        spacing = true.spacing or predicted.spacing
        scores = by_label(
            predicted.labels, target, spacing=spacing, labels=chosen, tolerance=tolerance
        )
        units.add("mm" if spacing else "voxels")
        held = {
            k: each for k, each in scores.items() if each.predicted.pieces or each.expected.pieces
        }
        return [_row(case, label, each) for label, each in held.items()] or [
            _blank(case, "both empty")
        ]

    batch = Batch(pairs)
    rows = [row for _, found in batch.map("Evaluating", score) for row in found]
    if len(units) > 1:
        raise ValueError("Some cases store a spacing and some do not. Give --spacing for those.")
    if output is None:
        print(as_table(rows, _FORMATS), end="\n\n")
    else:
        unscored = [_blank(case, reason) for case, reason in batch.failures.items()]
        write_atomically(output, as_csv(rows + unscored))
    _print_summary(rows, chosen or [])
    print(
        f"\nScored {len(pairs) - len(batch.failures)} of {len(pairs)} cases. Lengths are in "
        f"{units.pop()}, and the surface Dice has a tolerance of {tolerance:g}."
    )
    if any(row["note"] in ("missed", "invented") for row in rows):
        print("A missed or invented organ counts as 0 in both Dice, but has no distances.")
    batch.finish(_condense(batch.failures))


def _condense(failures: dict[str, str]) -> list[str]:
    """The predictions of one fold leave hundreds of labels alone, which would bury the summary."""
    alone = [case for case, reason in failures.items() if reason == f"{case} has no prediction."]
    if len(alone) <= _MOST_LISTED:
        return list(failures.values())
    listed = ", ".join(alone[:_MOST_LISTED])
    others = [reason for case, reason in failures.items() if case not in alone]
    return [f"{len(alone)} cases have no prediction: {listed}, ... --csv lists them all.", *others]


def _pair(ours: Cases, theirs: Cases) -> dict[str, tuple[list[str], list[str]]]:
    """Each case's files on either side. Two files that were named alone belong together."""
    if ours.source.is_file() and theirs.source.is_file():
        return {next(iter(ours.identities().values())): (list(ours.paths), list(theirs.paths))}
    pairs: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, cases in enumerate((ours, theirs)):
        for name, case in cases.identities().items():
            pairs[case][side].append(name)
    if not any(all(sides) for sides in pairs.values()):
        raise ValueError(
            f"No prediction is named like a label file: there are {min(ours.paths)} and "
            f"{min(theirs.paths)}. Give an extra ending as in --pattern '*_gt.png'."
        )
    if ours.source.is_file():
        return {case: sides for case, sides in pairs.items() if sides[0]}
    return dict(sorted(pairs.items()))


def _read_pair(
    case: str, ours: Cases, theirs: Cases, predictions: list[str], truths: list[str]
) -> tuple[Case, Case]:
    for kind, names in (("prediction", predictions), ("label file", truths)):
        if len(names) != 1:
            several = f"{len(names)} {kind}s: {', '.join(names)}"
            raise ValueError(f"{case} has {several if names else f'no {kind}'}.")
    predicted, true = ours.read(predictions[0]), theirs.read(truths[0])
    if predicted.file.path.samefile(true.file.path):
        raise ValueError(f"{true.file.path} is both the prediction and the label file.")
    if difference := predicted.file.grid_difference(true.file):
        raise ValueError(
            f"{predicted.file.path} and {true.file.path} differ in {difference}. Save the "
            "prediction on the grid of its labels, and with their header."
        )
    if names := renumbered(true.file.segment_labels, predicted.file.segment_labels):
        raise ValueError(
            f"{predicted.file.path} and {true.file.path} give the segment {names[0]!r} different "
            "labels. Score one at a time with --segment."
        )
    return predicted, true


def _row(case: str, label: int, scores: LabelScores) -> Row:
    note = ", ".join(
        f"{ours} {what[: -1 if ours == 1 else None]} for {theirs}"
        for what, ours, theirs in zip(
            ("pieces", "holes"), scores.predicted, scores.expected, strict=True
        )
        if ours != theirs and scores.wrong_topology
    )
    if scores.hd95 == math.inf:
        note = "missed" if scores.expected.pieces else "invented"
    elif math.isnan(scores.hd95):
        note = ", ".join(filter(None, [note, "no distances, since its surface is ignored"]))
    values = 100 * scores.dice, scores.hd95, scores.mean_distance, 100 * scores.surface_dice
    return {
        "case": case,
        "label": label,
        **dict(zip(_SCORES, values, strict=True)),
        "wrong_topology": int(scores.wrong_topology),
        "note": note,
    }


def _blank(case: str, note: str) -> Row:
    numbers = dict.fromkeys(["label", *_SCORES, "wrong_topology"], math.nan)
    return {"case": case, **numbers, "note": note}


def _print_summary(rows: list[Row], chosen: list[int]) -> None:
    groups: dict[int, list[Row]] = {label: [] for label in chosen}
    for row in rows:
        if isinstance(row["label"], int):
            groups.setdefault(row["label"], []).append(row)
    summary: list[Row] = [
        {
            "label": str(label),
            "cases": len(group),
            **{name: _mean(group, name) for name in _SCORES},
            "missed": sum(row["note"] == "missed" for row in group),
            "invented": sum(row["note"] == "invented" for row in group),
            "wrong_topology": sum(row["wrong_topology"] == 1 for row in group),
        }
        for label, group in sorted(groups.items())
    ]
    if len(summary) > 1:
        totals = {name: sum(int(row[name]) for row in summary) for name in _COUNTS[1:]}
        means = {name: _mean(summary, name) for name in _SCORES}
        summary.append({"label": "all", "cases": math.nan, **means, **totals})
    print(as_table(summary, _FORMATS) if summary else "No file holds any label.")


def _mean(rows: list[Row], column: str) -> float:
    values = [float(row[column]) for row in rows]
    return fmean([value for value in values if math.isfinite(value)] or [math.nan])
