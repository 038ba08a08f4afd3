"""Print every record's scores as Markdown tables, one for each task."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.accuracy.records import RESULTS, read_records
from benchmarks.accuracy.tasks import SETUPS
from benchmarks.differences import paired_difference
from benchmarks.records import Record
from benchmarks.tables import table as markdown

Runs = dict[int, Record]
"""One arm's records, by seed."""

BASELINES = {"ce": "ce", "amplified-ce": "ce", "mse": "mse", "amplified-mse": "mse"}


def by_arm(records: Iterable[Record]) -> dict[str, Runs]:
    arms: dict[str, Runs] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record["arm"]):
        arms[record["arm"]][record["seed"]] = record
    return dict(arms)


def stack(runs: Runs, metric: str, seeds: Iterable[int] | None = None) -> np.ndarray:
    """Scores `(seeds, patients)`."""
    return np.array([runs[seed]["scores"][metric] for seed in sorted(seeds or runs)])


def change(runs: Runs, baseline: Runs, metric: str) -> str:
    """The paired difference over the seeds that both have, with its 95% interval."""
    if runs is baseline or not (seeds := runs.keys() & baseline.keys()):
        return ""
    differences = stack(runs, metric, seeds) - stack(baseline, metric, seeds)
    mean, margin, _ = paired_difference(differences)
    return f"{mean:+.2f}" + ("" if np.isnan(margin) else f" ± {margin:.2f}")


def table(records: list[Record], against: str | None = None) -> str:
    """Each arm's means, and in brackets its differences from `against` or from the plain loss."""
    arms, metrics = by_arm(records), list(records[0]["scores"])
    rows = [["Arm", "Seeds", "Training, s", *metrics]]
    for arm, runs in arms.items():
        baseline = arms.get(against or BASELINES.get(arm, "dice-ce"), {})
        seconds = np.mean([record["seconds"] for record in runs.values()])
        cells = [
            f"{stack(runs, metric).mean():.2f} ({change(runs, baseline, metric)})"
            for metric in metrics
        ]
        rows.append(
            [arm, str(len(runs)), f"{seconds:.0f}", *(c.removesuffix(" ()") for c in cells)]
        )
    return markdown(rows[0], rows[1:])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.report", description=__doc__)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--against", help="the arm to compare with; by default the plain loss")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the records are")
    options = parser.parse_args(arguments)
    found = {task: read_records(task, options.split, options.results) for task in SETUPS}
    if not any(found.values()):
        parser.error(f"{options.results} holds no {options.split} records. Run the benchmark.")
    for task, records in found.items():
        if records:
            print(f"### {task}\n\n{table(records, options.against)}\n")


if __name__ == "__main__":
    main()
