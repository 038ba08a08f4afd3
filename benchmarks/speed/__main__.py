"""Time shapeloss beside its peers, at one thread unless a row says otherwise."""

import argparse
import importlib
import json
import pkgutil
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.speed import items
from benchmarks.speed.measure import Setup, threads
from benchmarks.speed.report import HEADER, hardware, table_rows


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(items.__path__)]
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--data", type=Path, help="the data folder (default: synthetic masks)")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="items to run")
    parser.add_argument("--repeats", type=int, default=Setup.repeats, help="timings per median")
    parser.add_argument("--output", type=Path, default="speed.json", help="default: speed.json")
    options = parser.parse_args()
    if options.data and not (options.data / "kidneys" / "healthy").is_dir():
        parser.error(f"--data needs the folder that holds kidneys/healthy; {options.data} does not")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    setup = Setup(torch.device(options.device), options.data, options.repeats)
    machine = hardware(setup.device)
    masks = "KiTS19" if setup.data else "synthetic"
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), end="")
    print(f". Medians of {setup.repeats}, on {masks} masks.\n\n{HEADER}", flush=True)
    results: list[dict] = []
    record = {"hardware": machine, "masks": masks, "repeats": setup.repeats, "results": results}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with threads(1):
        for name in options.only:
            for comparison in importlib.import_module(f"{items.__name__}.{name}").run(setup):
                print(table_rows(comparison), flush=True)
                results.append({"item": name, **asdict(comparison)})
                options.output.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
