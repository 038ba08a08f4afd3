"""One file of records for each task and split, with one line for each arm and seed."""

from pathlib import Path

from benchmarks.partial.arms import read_arm, segment
from benchmarks.partial.scoring import score
from benchmarks.partial.tasks import Task
from benchmarks.records import Record, read_lines, recorded

RESULTS = Path(__file__).parents[1] / "results" / "partial"


def read_records(task: str, split: str, results: Path = RESULTS) -> list[Record]:
    return read_lines(results / split / f"{task}.jsonl")


def run(task: Task, arm: str, seed: int, split: str, results: Path = RESULTS) -> Record | None:
    """Return a run's record, making it if need be, or `None` if another process is making it."""
    return recorded(
        results / split / f"{task.name}.jsonl",
        {"arm": arm, "seed": seed, "options": read_arm(task, arm)[1]},
        lambda: {"scores": score(task, *segment(task, arm, seed, getattr(task.parts, split)))},
        task.cache / "partial" / "locks",
    )
