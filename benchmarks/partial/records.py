"""One file of records for each task and split, with one line for each arm and seed."""

import json
from pathlib import Path
from typing import Any

from filelock import Timeout

from benchmarks.accuracy.cache import lock
from benchmarks.partial.arms import read_arm, segment
from benchmarks.partial.scoring import score
from benchmarks.partial.tasks import Task

RESULTS = Path(__file__).parents[1] / "results" / "partial"

Record = dict[str, Any]


def read_records(task: str, split: str, results: Path = RESULTS) -> list[Record]:
    path = results / split / f"{task}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(task: Task, arm: str, seed: int, split: str, results: Path = RESULTS) -> Record | None:
    """Return a run's record, making it if need be, or `None` if another process is making it."""
    locks, record = task.cache / "partial" / "locks", {"arm": arm, "seed": seed}
    record["options"] = read_arm(task, arm)[1]
    try:
        with lock(locks / f"{split}_{task.name}_{arm}_{seed}", wait=False):
            for old in read_records(task.name, split, results):
                if record.items() <= old.items():
                    return old
            record["scores"] = score(task, *segment(task, arm, seed, getattr(task.parts, split)))
            (results / split).mkdir(parents=True, exist_ok=True)
            with (
                lock(locks / task.name),
                (results / split / f"{task.name}.jsonl").open("a") as file,
            ):
                file.write(json.dumps(record, separators=(",", ":")) + "\n")
    except Timeout:
        return None
    return record
