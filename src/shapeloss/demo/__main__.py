"""`python -m shapeloss.demo`: the demo without its picture, on the core dependencies alone."""

import argparse

from shapeloss.demo.experiment import STEPS, run_demo

parser = argparse.ArgumentParser(
    prog="python -m shapeloss.demo",
    description="Train a small U-Net on simulated clicks, with and without a shape model.",
)
parser.add_argument(
    "--steps", type=int, default=STEPS, metavar="N", help=f"training steps per network ({STEPS})"
)

if __name__ == "__main__":
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, but is {steps}")
    run_demo(steps)
    print('\nFor a picture too: pip install ".[cli]" in the checkout, then run shapeloss demo')
