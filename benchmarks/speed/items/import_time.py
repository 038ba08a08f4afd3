"""What `import shapeloss` adds to `import torch`, and the wait for a first distance map."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.speed.measure import Comparison, Setup, Target

STEPS = {
    "import torch": "import torch",
    "then import shapeloss": "import shapeloss",
    "then a first map, kernels cached": (
        "from shapeloss.distance import signed_distance\nsigned_distance(torch.ones(1, 1, 8, 8, 8))"
    ),
}


def run(setup: Setup) -> Iterator[Comparison]:
    _time_steps()  # fills the caches of bytecode and kernels
    rounds = zip(*(_time_steps() for _ in range(setup.repeats)), strict=True)
    seconds = dict(zip(STEPS, map(statistics.median, rounds), strict=True))
    added = Target("seconds added by the import", seconds["then import shapeloss"], at_most=0.3)
    yield Comparison("A new process", seconds, targets=[added])


def _time_steps() -> list[float]:
    script = "from time import perf_counter as now\n" + "".join(
        f"start = now()\n{step}\nprint(now() - start)\n" for step in STEPS.values()
    )
    return list(map(float, subprocess.check_output([sys.executable, "-c", script]).split()))
