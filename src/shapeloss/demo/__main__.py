"""`python -m shapeloss.demo`: the demo without its picture, on the core dependencies alone."""

import argparse

from shapeloss.demo import clicks, papers
from shapeloss.demo.training import STEPS

parser = argparse.ArgumentParser(
    prog="python -m shapeloss.demo",
    description="Train a small U-Net on simulated scans, with each paper's loss and without.",
)
parser.add_argument(
    "--steps", type=int, default=STEPS, metavar="N", help=f"training steps per network ({STEPS})"
)
parser.add_argument(
    "--clicks", action="store_true", help="train on clicks instead, with and without a shape model"
)

if __name__ == "__main__":
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, but is {options.steps}")
    (clicks if options.clicks else papers).run_demo(options.steps)
    command = "shapeloss demo --clicks" if options.clicks else "shapeloss demo"
    print(f'\nFor a picture too: pip install ".[cli]" in the checkout, then run {command}')
