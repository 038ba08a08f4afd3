import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from shapeloss.cli import main
from shapeloss.demo import clicks, clicks_picture
from shapeloss.demo.clicks import DENSE, GUIDED, PLAIN, Outcome
from shapeloss.demo.training import UNLABELLED, augment

FEW = {"TRAINING": range(16), "MASKS": range(1000, 1012), "UNSEEN": range(2000, 2005)}


@pytest.fixture(scope="module")
def frames():
    return clicks.simulate(range(8))


def test_the_command_learns_and_ends_with_a_picture(tmp_path, capsys, monkeypatch):
    for name, seeds in FEW.items():
        monkeypatch.setattr(clicks, name, seeds)
    monkeypatch.setattr("shapeloss.demo.training._BATCH", 2)
    assert main(["demo", "--clicks", "--steps", "100", "-o", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr().out
    for name in (PLAIN, GUIDED, DENSE):  # an untrained network scores 0
        assert float(re.search(rf"\n{re.escape(name)} +([\d.]+)", printed)[1]) > 15
    assert Image.open(tmp_path / "demo.png").width > 1000


def test_no_heart_has_two_roles():
    seeds = [*clicks.TRAINING, *clicks.MASKS, *clicks.UNSEEN]
    assert len(set(seeds)) == len(seeds)


def test_each_frame_gets_nine_true_clicks(frames):
    for kept, labels in zip(clicks.click(frames.labels), frames.labels, strict=True):
        clicked = kept != UNLABELLED
        assert kept[clicked].bincount().tolist() == [4, 1, 3, 1]
        assert torch.equal(kept[clicked], labels[clicked])


def test_augmentation_moves_the_labels_with_the_image(frames):
    silhouettes = (frames.labels > 0).float()
    images, labels = augment(silhouettes, frames.labels, torch.Generator().manual_seed(0))
    assert ((images > 0.5) != (labels > 0)).float().mean() < 0.005
    assert ((images > 0.5) != silhouettes).float().mean() > 0.05
    assert labels.unique().tolist() == [UNLABELLED, 0, 1, 2, 3]


def test_a_missed_structure_counts_against_the_scores(frames):
    truth = frames.labels[:2]
    logits = F.one_hot(truth[:, 0]).movedim(-1, 1).float()
    logits[1, 3] = -1
    outcome = clicks.evaluate(logits, truth)
    assert outcome.dice == pytest.approx([100, 200 / 3])
    assert outcome.hd95 == pytest.approx([0, 64 * 2**0.5 / 3])
    assert outcome.right_topology.tolist() == [1, 0]


def test_the_picture_shows_typical_gains_and_not_the_best():
    rng = np.random.default_rng(0)
    plain, gains = rng.uniform(0, 500, 100), rng.permutation(100)
    dice = {PLAIN: plain, GUIDED: plain + gains}
    outcomes = {name: Outcome(None, values, None, None) for name, values in dice.items()}
    assert gains[clicks_picture.typical_cases(outcomes)].tolist() == [10, 30, 50, 70, 90]


def test_the_picture_marks_extra_and_missing_pixels_beyond_the_first():
    truth = np.array([[0, 0, 0, 1, 1, 1, 1, 1, 0]])
    predicted = np.array([[0, 1, 1, 1, 1, 1, 0, 0, 0]])
    assert np.flatnonzero(clicks_picture.clear_errors(predicted, truth)).tolist() == [1, 6]
