"""Results as Markdown, and the machine that they came from."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed.measure import Comparison, Target

HEADER = "| Work | Contender | Time (ms) | Peak memory (MB) | Ratios |\n|---|---|--:|--:|---|"


def table_rows(comparison: Comparison) -> str:
    """One row per contender; the first also holds the work and the targets."""
    work, targets = comparison.work, "; ".join(map(_describe, comparison.targets))
    rows = []
    for name, seconds in comparison.seconds.items():
        peak = comparison.peak_bytes.get(name)
        memory = "" if peak is None else f"{peak / 1e6:,.1f}"
        rows.append(f"| {work} | {name} | {seconds * 1e3:,.2f} | {memory} | {targets} |")
        work = targets = ""
    return "\n".join(rows)


def hardware(device: torch.device) -> dict[str, str]:
    """What the figures depend on."""
    machine = {"processor": platform.machine(), "cores": str(os.cpu_count())}
    if platform.system() == "Linux":
        for name in re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]:
            machine["processor"] = name
    machine["SIMD"] = torch.backends.cpu.get_cpu_capability()
    machine["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    machine["Python"] = platform.python_version()
    return machine | {name: version(name) for name in ("torch", "numba")}


def _describe(target: Target) -> str:
    bounds = {"≥": target.at_least, "≤": target.at_most}
    wanted = " and ".join(
        f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None
    )
    verdict = f" (target {wanted}{'' if target.met else ', **missed**'})" if wanted else ""
    return f"{target.what}: {target.value:.2f}{verdict}"
