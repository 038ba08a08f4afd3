"""Train and score the arms. Finished runs are skipped, and several processes may share the work.

Records and weights go by an arm's name: after changing what an arm does, delete both.
"""

import argparse
from itertools import product
from pathlib import Path

import torch

import benchmarks.accuracy.shape_arms  # noqa: F401 (registers all arms)
from benchmarks.accuracy.registry import ARMS, get_arm
from benchmarks.accuracy.runs import RESULTS, run
from benchmarks.accuracy.scoring import means
from benchmarks.accuracy.tasks import TASKS, load_task
from benchmarks.caching import CACHE


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds hippocampus/, kidneys/ and fetal_heads/")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--arms", nargs="+", help=f"NAME or NAME,OPTION=VALUE, of {', '.join(ARMS)}")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--split", choices=("validation", "test"), default="validation")
    add("--length", type=float, default=1, help="multiplies the number of training steps")
    add("--device", default="cpu")
    add("--results", type=Path, default=RESULTS, help="where the records go")
    add("--cache", type=Path, default=CACHE, help="where prepared scans and weights go")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    for name in options.tasks:
        usual = [arm for arm, entry in ARMS.items() if name in entry.tasks]
        arms = [get_arm(arm) for arm in options.arms or usual]
        task = load_task(
            name, options.data, length=options.length, device=options.device, cache=options.cache
        )
        for seed, arm in product(options.seeds, arms):
            outcome = "left to another process"
            if record := run(task, arm, seed, options.split, options.results):
                seconds = f"{record['training_seconds']} + {record['prediction_seconds']} s"
                outcome = f"{means(record['scores'])} in {seconds}"
            print(f"{name} {arm.name} seed {seed}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
