import re
import subprocess
import sys

import numpy as np
import torch
from PIL import Image

from shapeloss.cli import main
from shapeloss.demo import experiment

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["matplotlib", "SimpleITK", "typer", "jinja2", "monai"]))
runpy.run_module("shapeloss.demo", run_name="__main__")
"""


def test_it_runs_without_any_extra(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "--steps", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "\nDice + CE " in result.stdout
    assert "\nShapeLoss " in result.stdout


def test_the_command_learns_and_ends_with_a_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(experiment, "UNSEEN", range(1000, 1008))
    assert main(["demo", "--steps", "60", "-o", str(tmp_path / "demo.png")]) == 0
    assert float(re.search(r"\nShapeLoss +([\d.]+)", capsys.readouterr().out)[1]) > 70
    assert Image.open(tmp_path / "demo.png").width > 1000


def test_no_scored_kidney_was_seen_before():
    assert not set(experiment.UNSEEN) & {*experiment.MASKS, *experiment.LABELLED}


def test_a_missed_kidney_counts_against_the_scores():
    truth = experiment.simulate([0, 1]).masks
    logits = torch.cat([~truth, truth], 1).float()
    logits[1, 0] = 9
    outcome = experiment.evaluate(logits, truth)
    assert outcome.dice.tolist() == [100, 0]
    assert np.allclose(outcome.hd95, [0, 128 * 2**0.5])
