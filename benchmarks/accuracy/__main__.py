"""Train and score the arms. Finished runs are skipped, and several processes may share the work.

Records and weights go by an arm's name and options: after changing what an arm does, delete both.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy.arms import ARMS
from benchmarks.accuracy.records import RESULTS, run
from benchmarks.accuracy.tasks import KINDS, SETUPS, Task, task_names
from benchmarks.accuracy.tuned import DEFAULT_ARMS
from benchmarks.caching import CACHE


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds echo/, hippocampus/ and the others")
    add("--tasks", nargs="+", choices=[*KINDS, *SETUPS], default=KINDS)
    add("--arms", nargs="+", help=f"NAME or NAME,OPTION=VALUE, of {', '.join(ARMS)}")
    add("--seeds", nargs="+", type=int, help="by default five, or three with partial labels")
    add("--split", choices=("validation", "test"), default="validation")
    add("--device", default="cpu")
    add("--results", type=Path, default=RESULTS, help="where the records go")
    add("--cache", type=Path, default=CACHE, help="where prepared scans and weights go")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    for name in task_names(options.tasks):
        task = Task(name, options.data, options.cache, options.device)
        seeds = options.seeds or range(5 if task.setup.dense else 3)
        for arm, seed in product(options.arms or DEFAULT_ARMS[name], seeds):
            outcome = "left to another process"
            if record := run(task, arm, seed, options.split, options.results):
                outcome = ", ".join(f"{k} {np.mean(v):.2f}" for k, v in record["scores"].items())
            print(f"{name} {arm} seed {seed}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
