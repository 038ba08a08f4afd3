"""Print the tables on correcting and checking. Data, models and networks are cached."""

import argparse
from pathlib import Path

import torch

from benchmarks.anatomy import cost, faults, gains, harm, pairs, parted, pieces, rebuild, rules

PARTS = {
    part.__name__.rpartition(".")[2]: part
    for part in (gains, rules, harm, parted, pieces, cost, faults, rebuild, pairs)
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.anatomy", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds echo/, cine/ and the rest")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    for name in options.parts:
        print(f"## {name}\n\n{PARTS[name].run(options.data, options.split)}\n", flush=True)


if __name__ == "__main__":
    main()
