"""Tables of the records, in Markdown."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.differences import paired_difference
from benchmarks.partial.arms import TRAINED
from benchmarks.partial.records import RESULTS, read_records
from benchmarks.partial.tasks import SETUPS
from benchmarks.records import Record

Scores = dict[int, dict[str, list[float]]]
"""An arm's scores for each patient, by seed and then by metric."""


def table(task: str, records: list[Record], against: str | None = None) -> str:
    """Means over seeds and patients, and each arm's paired difference in Dice from a baseline.

    The baseline is `against`, or else the partial loss for networks and the first arm for
    completions. The gap runs from the partial loss to dense labels.
    """
    arms: dict[str, Scores] = defaultdict(dict)
    for record in records:
        arms[record["arm"]][record["seed"]] = record["scores"]
    completing = [arm for arm in arms if arm.partition(",")[0] not in TRAINED]
    unit = SETUPS[task].dataset.unit
    lines = [
        f"### {task}\n",
        f"| Arm | Seeds | Dice | HD95, {unit} | Size | Gap closed | Against | Dice gain |",
        "|---|--:|--:|--:|--:|--:|---|--:|",
    ]
    for arm, scores in arms.items():
        usual = completing[0] if arm in completing else "partial-loss"
        baseline = against if against in arms else usual
        dice, hd95, size = (_stack(scores, scores, m).mean() for m in ("dice", "hd95", "size"))
        gap = "" if arm in completing else _gap(scores, arms.get("partial-loss"), arms.get("dense"))
        gain = "" if arm == baseline else _gain(scores, arms.get(baseline, {}))
        cells = [arm, len(scores), f"{dice:.1f}", f"{hd95:.1f}", f"{size:+.0f}%", gap]
        lines.append(f"| {' | '.join(map(str, [*cells, baseline if gain else '', gain]))} |")
    return "\n".join(lines)


def _stack(scores: Scores, seeds, metric: str = "dice") -> np.ndarray:
    return np.array([scores[seed][metric] for seed in sorted(seeds)])


def _gain(scores: Scores, baseline: Scores) -> str:
    if not (seeds := scores.keys() & baseline.keys()):
        return ""
    mean, margin, _ = paired_difference(_stack(scores, seeds) - _stack(baseline, seeds))
    return f"{mean:+.1f}" + ("" if np.isnan(margin) else f" ± {margin:.1f}")


def _gap(scores: Scores, lower: Scores | None, upper: Scores | None) -> str:
    if not (lower and upper and (seeds := scores.keys() & lower.keys() & upper.keys())):
        return ""
    ours, low, high = (_stack(arm, seeds).mean() for arm in (scores, lower, upper))
    return f"{(ours - low) / (high - low):.0%}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--against", help="the arm to compare the others with")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    for task in SETUPS:
        if records := read_records(task, options.split, options.results):
            print(table(task, records, options.against), end="\n\n")


if __name__ == "__main__":
    main()
