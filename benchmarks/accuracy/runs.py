"""One run, one JSON record."""

import json
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from benchmarks.accuracy.arm import Arm
from benchmarks.accuracy.scoring import score
from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import arm_logits, clock, run_name, trained
from benchmarks.caching import lock
from shapeloss._utils.files import write_atomically

RESULTS = Path(__file__).parents[1] / "results" / "accuracy"

Record = dict[str, Any]


def evaluate(task: Task, arm: Arm, seed: int, split: str = "validation") -> Record:
    """Score an arm, training it only if its weights are not in the cache."""
    cases = {"validation": task.validation, "test": task.test}[split]
    training_seconds = trained(task, arm, seed).seconds
    start = clock(task.device)
    logits = arm_logits(task, arm, seed, cases.images)
    return {
        "task": task.name,
        "arm": arm.name,
        "baseline": arm.baseline,
        "seed": seed,
        "split": split,
        "steps": task.steps,
        "device": task.device,
        "torch": torch.__version__,
        "masks_seen": arm.masks_seen(task),
        "training_seconds": round(training_seconds, 1),
        "prediction_seconds": round(clock(task.device) - start, 1),
        "scores": score(task, logits, cases),
    }


def run(task: Task, arm: Arm, seed: int, split: str, results: Path = RESULTS) -> Record | None:
    """Return a run's record, making it if need be, or `None` if another process is making it."""
    path = results / split / task.name / f"{run_name(task, arm, seed)}.json"
    try:
        with lock(task.cache / f"{split}_{path.name}", wait=False):
            if not path.exists():
                text = json.dumps(evaluate(task, arm, seed, split), separators=(",", ":"))
                write_atomically(path, f"{text}\n".encode())
    except Timeout:
        return None
    return json.loads(path.read_bytes())


def read_records(split: str, results: Path = RESULTS) -> list[Record]:
    return [json.loads(path.read_bytes()) for path in sorted((results / split).glob("*/*.json"))]
