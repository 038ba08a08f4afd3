"""Files of records, with one line of JSON for each run. Several processes may share a file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import Timeout

from benchmarks.caching import lock

Record = dict[str, Any]


def read_lines(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def recorded(path: Path, key: Record, measure: Callable[[], Record], locks: Path) -> Record | None:
    """The record with these `"arm"`, `"seed"` and other keys; `measure` gives the rest if need be.

    Returns `None` if another process is making it.
    """
    try:
        with lock(locks / f"{path.parent.name}_{path.stem}_{key['arm']}_{key['seed']}", wait=False):
            for old in read_lines(path):
                if key.items() <= old.items():
                    return old
            record = key | measure()
            path.parent.mkdir(parents=True, exist_ok=True)
            with lock(locks / path.stem), path.open("a") as file:
                file.write(json.dumps(record, separators=(",", ":")) + "\n")
    except Timeout:
        return None
    return record
