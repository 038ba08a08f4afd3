"""Checks and timings on a GPU. They run from a checkout in which nothing is installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))
