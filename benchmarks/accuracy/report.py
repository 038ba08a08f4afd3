"""Print the records' scores as Markdown tables, one for each task."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.accuracy.arms import completes
from benchmarks.accuracy.records import RESULTS, Record, read_records
from benchmarks.accuracy.tasks import KINDS, SETUPS, task_names
from benchmarks.differences import paired_difference
from benchmarks.tables import table

Runs = dict[int, Record]
"""One arm's records, by seed."""

BASELINES = {"ce": "ce", "amplified-ce": "ce", "mse": "mse", "amplified-mse": "mse"}


def summary(records: list[Record], against: str | None = None) -> str:
    """Each arm's means of the metrics that all records have, and in brackets its gains."""
    arms: dict[str, Runs] = defaultdict(dict)
    for record in records:
        arms[record["arm"]][record["seed"]] = record
    metrics = [m for m in records[0]["scores"] if all(m in r["scores"] for r in records)]
    rows = []
    for arm, runs in arms.items():
        name = against if against in arms else _baseline(arm, arms)
        baseline = {} if name == arm else arms.get(name, {})
        seconds = [record["seconds"] for record in runs.values() if "seconds" in record]
        rows.append(
            {
                "Arm": arm,
                "Against": name if runs.keys() & baseline.keys() else "",
                "Seeds": len(runs),
                "Training, s": f"{np.mean(seconds):.0f}" if seconds else "",
                **{metric: _cell(runs, baseline, metric) for metric in metrics},
                "Gap closed": "" if completes(arm) else _gap(runs, arms),
            }
        )
    header = [key for key in rows[0] if key == "Against" or any(row[key] for row in rows)]
    return table(header, ([row[key] for key in header] for row in rows), text_columns=2)


def _baseline(arm: str, arms: dict[str, Runs]) -> str:
    """The plain loss, or for a completion the first completion."""
    if completes(arm):
        return next(filter(completes, arms))
    return BASELINES.get(
        arm.partition(",")[0], "partial-loss" if "partial-loss" in arms else "dice-ce"
    )


def _stack(runs: Runs, metric: str, seeds: Iterable[int]) -> np.ndarray:
    """Scores `(seeds, patients)`."""
    return np.array([runs[seed]["scores"][metric] for seed in sorted(seeds)])


def _cell(runs: Runs, baseline: Runs, metric: str) -> str:
    """The mean, and the paired difference over the seeds that both have, with its 95% interval."""
    mean = f"{_stack(runs, metric, runs).mean():.2f}"
    if not (seeds := runs.keys() & baseline.keys()):
        return mean
    gain, margin, _ = paired_difference(
        _stack(runs, metric, seeds) - _stack(baseline, metric, seeds)
    )
    return f"{mean} ({gain:+.2f})" if np.isnan(margin) else f"{mean} ({gain:+.2f} ± {margin:.2f})"


def _gap(runs: Runs, arms: dict[str, Runs]) -> str:
    """How far the Dice gets from the partial loss's to that of dense labels."""
    lower, upper = arms.get("partial-loss", {}), arms.get("dense", {})
    if not (seeds := runs.keys() & lower.keys() & upper.keys()):
        return ""
    ours, low, high = (_stack(arm, "dice", seeds).mean() for arm in (runs, lower, upper))
    return f"{(ours - low) / (high - low):.0%}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.report", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=[*KINDS, *SETUPS], default=KINDS)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--against", help="the arm to compare with; by default the plain loss")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the records are")
    options = parser.parse_args(arguments)
    found = {t: read_records(t, options.split, options.results) for t in task_names(options.tasks)}
    if not any(found.values()):
        parser.error(f"{options.results} holds no {options.split} records. Run the benchmark.")
    for task, records in found.items():
        if records:
            unit = SETUPS[task].dataset.unit
            print(f"### {task}, in percent and {unit}\n\n{summary(records, options.against)}\n")


if __name__ == "__main__":
    main()
