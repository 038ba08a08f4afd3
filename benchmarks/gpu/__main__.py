"""Check the losses and their kernels on a GPU, and time them beside nnU-Net's loss."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu.job import Bench, Status
from benchmarks.gpu.plan import plan
from benchmarks.gpu.report import markdown, row, tally
from benchmarks.gpu.worker import run


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 1 if a job failed or had no time. A missed goal of speed is no failure."""
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="a torch device (default: cuda)")
    parser.add_argument("--tiny", action="store_true", help="time toy sizes, to try this command")
    parser.add_argument("--only", default="", help="run the jobs whose names hold this text")
    parser.add_argument("--seconds", type=float, default=450, help="the budget (default: 450)")
    parser.add_argument("--output", type=Path, default="gpu.md", help="default: gpu.md")
    options = parser.parse_args(arguments)
    bench = Bench(
        torch.device(options.device), repeats=1 if options.tiny else 15, tiny=options.tiny
    )
    jobs = [job for job in plan() if options.only in job.name]
    if bench.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the command, pass --device cpu --tiny")
    if not jobs:
        parser.error(f"no job has {options.only!r} in its name")

    outcomes = {}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for job, outcome in run(jobs, bench, options.seconds):
        outcomes[job.name] = outcome
        print(row(job.name, outcome), flush=True)
        options.output.write_text(markdown(outcomes, len(jobs)), encoding="utf-8")
    print(f"{tally(outcomes, len(jobs))} The report is in {options.output}.")
    return int(any(one.status in (Status.FAILED, Status.NO_TIME) for one in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
