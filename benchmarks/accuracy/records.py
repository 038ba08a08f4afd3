"""One file for each task and split, with a line of JSON for each run. Processes may share it.

A record holds `arm`, `seed` and `scores`. It also holds `tuned` if the arm took options from
`tuned.py`, and `seconds` if a training was timed.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import Timeout

from benchmarks.accuracy.arms import completes, completion, read_arm
from benchmarks.accuracy.scoring import score
from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import trained
from benchmarks.caching import lock
from benchmarks.training import predict

Record = dict[str, Any]

RESULTS = Path(__file__).parents[1] / "results" / "accuracy"


def read_records(task: str, split: str, results: Path = RESULTS) -> list[Record]:
    return _read(results / split / f"{task}.jsonl")


def run(task: Task, arm: str, seed: int, split: str, results: Path = RESULTS) -> Record | None:
    """Return a run's record, making it if need be, or `None` if another process is making it."""

    def measure() -> Record:
        cases = getattr(task.parts, split)
        if not completes(arm):
            net, seconds = trained(task, arm, seed)
            scores = score(task, predict(net, cases.images), cases)
            return {"seconds": round(seconds, 1), "scores": scores}
        if len(task.spacing) == 2:  # one frame of each patient, in turn of each view and phase
            cases = cases.select(row + row // 4 % 4 for row in range(0, len(cases.names), 4))
        probabilities = completion(task, arm, cases.images, task.annotated(seed, cases))
        return {"scores": score(task, probabilities, cases)}

    key = {"arm": arm, "seed": seed} | ({"tuned": t} if (t := read_arm(task, arm).tuned) else {})
    return recorded(results / split / f"{task.name}.jsonl", key, measure, task.cache)


def recorded(path: Path, key: Record, measure: Callable[[], Record], cache: Path) -> Record | None:
    """The record with this `key`, of which `measure` gives the rest if need be. As in `run`."""
    locks = cache / "accuracy" / "locks"
    try:
        with lock(locks / f"{path.parent.name}_{path.stem}_{key['arm']}_{key['seed']}", wait=False):
            for old in _read(path):
                if all(old.get(field) == key.get(field) for field in ("arm", "seed", "tuned")):
                    return old
            record = key | measure()
            path.parent.mkdir(parents=True, exist_ok=True)
            with lock(locks / path.stem), path.open("a") as file:
                file.write(json.dumps(record, separators=(",", ":")) + "\n")
    except Timeout:
        return None
    return record


def _read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
