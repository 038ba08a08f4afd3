"""`shapeloss evaluate`: predictions against their true labels."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
from typer import Argument, Option

from shapeloss._utils.files import write_atomically
from shapeloss._utils.words import plural
from shapeloss.cli import options
from shapeloss.cli.batch import Batch
from shapeloss.cli.text import Row, as_csv, as_table
from shapeloss.io.cases import Case, Cases
from shapeloss.io.labels import WHITES
from shapeloss.io.segments import renumbered
from shapeloss.metrics.label_maps import DEFAULT_TOLERANCE, LabelScores, by_label

_SCORES = ("dice", "hd95", "mean_distance", "surface_dice")
_COUNTS = ("missed", "invented", "wrong_topology")
_FORMATS = dict.fromkeys(_SCORES, ".2f") | dict.fromkeys(("cases", *_COUNTS), "d")
_COLUMNS = (*_SCORES, "wrong_topology")
_MOST_LISTED = 10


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

    def score(case: str) -> dict[int, LabelScores]:
        predicted, true = _read_pair(ours, theirs, *pairs[case])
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
        return {k: s for k, s in scores.items() if s.predicted.pieces or s.expected.pieces}

    batch = Batch(pairs)
    scored = dict(batch.map("Evaluating", score))
    rows = [row for case, scores in scored.items() for row in _rows(case, scores)]
    if len(units) > 1:
        raise ValueError("Some cases store a spacing and some do not. Give --spacing for those.")
    if output is None:
        print(as_table(rows, _FORMATS), end="\n\n")
    else:
        unscored = [_blank(case, reason) for case, reason in batch.failures.items()]
        write_atomically(output, as_csv(rows + unscored))
    summary = _summarize(scored.values(), chosen or [])
    print(as_table(summary, _FORMATS) if summary else "No file holds any label.")
    print(
        f"\nScored {len(scored)} of {len(pairs)} cases. Lengths are in "
        f"{units.pop()}, and the surface Dice has a tolerance of {tolerance:g}."
    )
    if any(row["missed"] or row["invented"] for row in summary):
        print("A missed or invented organ counts as 0 in both Dice, but has no distances.")
    unpredicted = [case for case, (names, _) in pairs.items() if not names]
    batch.finish(_condense(batch.failures, unpredicted))


def _condense(failures: dict[str, str], alone: list[str]) -> list[str]:
    """The predictions of one fold leave hundreds of labels alone, which would bury the summary."""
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
    ours: Cases, theirs: Cases, predictions: list[str], truths: list[str]
) -> tuple[Case, Case]:
    for kind, names in (("prediction", predictions), ("label file", truths)):
        if len(names) != 1:
            several = f"{len(names)} {kind}s: {', '.join(names)}"
            raise ValueError(f"it has {several if names else f'no {kind}'}.")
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


def _numbers(scores: LabelScores) -> Row:
    values = 100 * scores.dice, scores.hd95, scores.mean_distance, 100 * scores.surface_dice
    counts = not scores.predicted.pieces, not scores.expected.pieces, scores.wrong_topology
    return dict(zip(_SCORES + _COUNTS, (*values, *map(int, counts)), strict=True))


def _note(scores: LabelScores) -> str:
    if not (scores.predicted.pieces and scores.expected.pieces):
        return "missed" if scores.expected.pieces else "invented"
    counts = zip(("piece", "hole"), scores.predicted, scores.expected, strict=True)
    notes = [
        f"{plural(ours, what)} for {theirs}"
        for what, ours, theirs in counts
        if scores.wrong_topology and ours != theirs
    ]
    if math.isnan(scores.hd95):
        notes.append("no distances, since its surface is ignored")
    return ", ".join(notes)


def _rows(case: str, scored: dict[int, LabelScores]) -> list[Row]:
    rows: list[Row] = []
    for label, scores in scored.items():
        numbers = {name: _numbers(scores)[name] for name in _COLUMNS}
        rows.append({"case": case, "label": label, **numbers, "note": _note(scores)})
    return rows or [_blank(case, "both empty")]


def _blank(case: str, note: str) -> Row:
    return {"case": case, **dict.fromkeys(["label", *_COLUMNS], math.nan), "note": note}


def _summarize(cases: Iterable[dict[int, LabelScores]], chosen: list[int]) -> list[Row]:
    """One row for each label, and one for all labels."""
    groups: dict[int, list[Row]] = {label: [] for label in chosen}
    for case in cases:
        for label, scores in case.items():
            groups.setdefault(label, []).append(_numbers(scores))
    summary = [_reduce(str(label), len(rows), rows) for label, rows in sorted(groups.items())]
    return [*summary, _reduce("all", math.nan, summary)] if len(summary) > 1 else summary


def _reduce(label: str, cases: float, rows: list[Row]) -> Row:
    """The mean of each score where it is finite, and the sum of each count."""
    finite = {n: [float(row[n]) for row in rows if math.isfinite(float(row[n]))] for n in _SCORES}
    means = {name: fmean(values or [math.nan]) for name, values in finite.items()}
    totals = {name: sum(int(row[name]) for row in rows) for name in _COUNTS}
    return {"label": label, "cases": cases, **means, **totals}
