"""One file of records for each task and split, with one line for each arm and seed."""

from pathlib import Path

from benchmarks.accuracy.scoring import score_lesions, score_regions, score_structures
from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import trained
from benchmarks.records import Record, read_lines, recorded
from benchmarks.training import predict

RESULTS = Path(__file__).parents[1] / "results" / "accuracy"


def read_records(task: str, split: str, results: Path = RESULTS) -> list[Record]:
    return read_lines(results / split / f"{task}.jsonl")


def run(task: Task, arm: str, seed: int, split: str, results: Path = RESULTS) -> Record | None:
    """Return a run's record, making it if need be, or `None` if another process is making it."""

    def measure() -> Record:
        cases, (net, seconds) = getattr(task.parts, split), trained(task, arm, seed)
        logits = predict(net, cases.images)
        if task.name == "oct":
            scores = score_regions(logits, cases)
        elif task.name == "oct-lesions":
            scores = score_lesions(logits, cases)
        else:
            scores = score_structures(logits, cases, task.spacing)
        return {"seconds": round(seconds, 1), "scores": scores}

    path, locks = results / split / f"{task.name}.jsonl", task.cache / "accuracy" / "locks"
    return recorded(path, {"arm": arm, "seed": seed}, measure, locks)
