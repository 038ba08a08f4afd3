import subprocess
import sys

import pytest

from shapeloss.demo import clicks, papers

SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["matplotlib", "SimpleITK", "typer", "jinja2", "monai"]))
from shapeloss.demo import clicks, papers
clicks.TRAINING = clicks.MASKS = papers.TRAINING_KIDNEYS = range(12)
clicks.UNSEEN = papers.UNSEEN_KIDNEYS = papers.TRAINING_EYES = papers.UNSEEN_EYES = range(2)
runpy.run_module("shapeloss.demo", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ([], [papers.CE, papers.AMPLIFIED, papers.DICE_CE, papers.FEATURES]),
        (["--clicks"], [clicks.PLAIN, clicks.GUIDED, clicks.DENSE]),
    ],
    ids=["papers", "clicks"],
)
def test_the_module_runs_without_any_extra(options, rows, tmp_path):
    command = [sys.executable, "-c", SCRIPT, "--steps", "2", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for name in rows:
        assert f"{name}  " in result.stdout
    assert "simulated" in result.stdout
