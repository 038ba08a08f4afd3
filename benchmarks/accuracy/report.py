"""Print the records as Markdown tables, and plot each arm's gain over its baseline."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.accuracy.runs import RESULTS, Record, read_records
from benchmarks.accuracy.tasks import TASKS
from benchmarks.differences import Difference, paired_difference
from shapeloss._utils.files import write_atomically

HEADING = "## All figures"
METRICS = {
    "dice": "Dice",
    "hd95": "HD95",
    "surface": "Surface distance",
    "strays": "Stray parts",
    "csf": "Central subfield",
    "3mm": "3 mm",
    "ring": "Ring",
}

Runs = dict[int, Record]
"""One arm's records, by seed."""

Experiment = dict[str, Runs]
"""The arms of one task at one length of training."""


def experiments(records: Iterable[Record]) -> dict[tuple[str, int], Experiment]:
    """Group records by task and steps, each arm after its baseline."""

    def order(record: Record) -> tuple:
        family = record["baseline"] or record["arm"]
        position = list(TASKS).index(record["task"]), record["steps"]
        return *position, family, record["baseline"] is not None, record["arm"]

    grouped: dict[tuple[str, int], Experiment] = defaultdict(lambda: defaultdict(dict))
    for record in sorted(records, key=order):
        grouped[record["task"], record["steps"]][record["arm"]][record["seed"]] = record
    return {key: dict(experiment) for key, experiment in grouped.items()}


def by_patient(record: Record, metric: str) -> np.ndarray:
    """The mean over each patient's scans, which are not independent."""
    _, owners = np.unique(record["scores"]["patients"], return_inverse=True)
    return np.bincount(owners, record["scores"][metric]) / np.bincount(owners)


def compare(runs: Runs, baseline: Runs, metric: str) -> Difference | None:
    """`runs` minus `baseline`, over the seeds that both have."""
    seeds = sorted(runs.keys() & baseline.keys())
    rows = [by_patient(runs[seed], metric) - by_patient(baseline[seed], metric) for seed in seeds]
    return paired_difference(np.array(rows)) if rows else None


def table(experiment: Experiment) -> str:
    """A row for each arm: its means, and in brackets their differences from its baseline."""
    metrics = _metrics(experiment)
    tested = _headline(experiment)
    header = ["Arm", "Against", *(METRICS[metric] for metric in metrics)]
    header += [f"p ({METRICS[tested]})", "Seeds", "Training, s", "Masks in model"]
    rows = [header, ["---"] * 2 + ["---:"] * (len(header) - 2)]
    for arm, runs in experiment.items():
        baseline = experiment.get(_first(runs)["baseline"], {})
        change = compare(runs, baseline, tested)
        rows.append(
            [
                f"`{arm}`",
                f"`{_first(runs)['baseline']}`" if change else "",
                *(_cell(runs, baseline, metric) for metric in metrics),
                f"{change.p:.1g}" if change else "",
                str(len(runs)),
                f"{np.mean([record['training_seconds'] for record in runs.values()]):.0f}",
                str(_first(runs)["masks_seen"] or ""),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(records: Iterable[Record]) -> str:
    """A section for each task and length of training."""
    sections = [
        "Means over patients and seeds. In brackets: the paired difference from the arm named under"
        ' "Against", with a 95% interval that covers both seeds and patients. p is from Wilcoxon\'s'
        " signed-rank test over patients, uncorrected."
    ]
    for (task, steps), experiment in experiments(records).items():
        record = _first(next(iter(experiment.values())))
        patients = len(set(record["scores"]["patients"]))
        caption = f"{TASKS[task][0].description} {patients} {record['split']} patients."
        sections += [f"### {task}, {steps} steps", caption, table(experiment)]
    return "\n\n".join(sections)


def plot(records: Iterable[Record], path: Path) -> None:
    """One panel for each table, with the gains in Dice and their intervals."""
    from matplotlib.figure import Figure

    panels = []
    for (task, steps), experiment in experiments(records).items():
        metric = _headline(experiment)
        changes = {
            _label(runs, experiment): change
            for runs in experiment.values()
            if (change := compare(runs, experiment.get(_first(runs)["baseline"], {}), metric))
        }
        if changes:
            panels.append((f"{task}, {steps} steps: {METRICS[metric]}", changes))
    if not panels:
        raise ValueError("Nothing to plot: no arm has a record with the same seed as its baseline.")
    heights = [len(changes) for _, changes in panels]
    figure = Figure(
        figsize=(9, 0.25 * sum(heights) + 0.7 * len(panels) + 0.4), layout="constrained"
    )
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for axes, (title, changes) in zip(grid.flat, panels, strict=True):
        means, margins, _ = zip(*changes.values(), strict=True)
        axes.axvline(0, color="0.6", linewidth=1)
        axes.errorbar(means, list(changes), xerr=margins, fmt="o", capsize=2)
        axes.set_ylim(len(changes) - 0.5, -0.5)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Dice points gained over the baseline, with 95% interval")
    figure.savefig(path, dpi=130)


def _first(runs: Runs) -> Record:
    return next(iter(runs.values()))


def _label(runs: Runs, experiment: Experiment) -> str:
    """The arm's name, and its baseline's unless that is a plain loss."""
    arm, baseline = _first(runs)["arm"], _first(runs)["baseline"]
    return f"{arm} (over {baseline})" if _first(experiment[baseline])["baseline"] else arm


def _metrics(experiment: Experiment) -> list[str]:
    scores = _first(next(iter(experiment.values())))["scores"]
    return [metric for metric in METRICS if metric in scores]


def _headline(experiment: Experiment) -> str:
    return "csf" if "csf" in _metrics(experiment) else "dice"


def _cell(runs: Runs, baseline: Runs, metric: str) -> str:
    mean = np.mean([by_patient(record, metric) for record in runs.values()])
    change = compare(runs, baseline, metric)
    if change is None:
        return f"{mean:.2f}"
    margin = "" if math.isnan(change.margin) else f" ± {change.margin:.2f}"
    return f"{mean:.2f} ({change.mean:+.2f}{margin})"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.report", description=__doc__)
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the records are")
    parser.add_argument("--plot", type=Path, help="the picture to write")
    parser.add_argument("--page", type=Path, help=f"a page to rewrite below {HEADING!r}")
    options = parser.parse_args(arguments)
    records = read_records(options.split, options.results)
    if not records:
        parser.error(
            f"{options.results} holds no {options.split} records. Run the benchmark first."
        )
    print(markdown(records))
    if options.page:
        prose = options.page.read_text(encoding="utf-8").partition(HEADING)[0]
        write_atomically(options.page, f"{prose}{HEADING}\n\n{markdown(records)}\n".encode())
    if options.plot:
        plot(records, options.plot)


if __name__ == "__main__":
    main()
