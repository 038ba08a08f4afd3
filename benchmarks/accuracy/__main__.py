"""Train and score the arms. Finished runs are skipped, and several processes may share the work.

Records and weights go by an arm's name and options: after changing what an arm does, delete both.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy.arms import RECIPES
from benchmarks.accuracy.records import RESULTS, run
from benchmarks.accuracy.tasks import SETUPS, Task
from benchmarks.accuracy.tuned import ARMS
from benchmarks.caching import CACHE


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds echo/, hippocampus/ and the others")
    add("--tasks", nargs="+", choices=SETUPS, default=list(SETUPS))
    add("--arms", nargs="+", help=f"NAME or NAME,OPTION=VALUE, of {', '.join(RECIPES)}")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    add("--split", choices=("validation", "test"), default="validation")
    add("--device", default="cpu")
    add("--results", type=Path, default=RESULTS, help="where the records go")
    add("--cache", type=Path, default=CACHE, help="where prepared scans and weights go")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    for name in options.tasks:
        task = Task(name, options.data, options.cache, options.device)
        for arm, seed in product(options.arms or ARMS[name], options.seeds):
            outcome = "left to another process"
            if record := run(task, arm, seed, options.split, options.results):
                outcome = ", ".join(f"{k} {np.mean(v):.2f}" for k, v in record["scores"].items())
            print(f"{name} {arm} seed {seed}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
