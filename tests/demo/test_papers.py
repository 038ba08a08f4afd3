import re

import numpy as np
import pytest
from PIL import Image

from shapeloss.cli import main
from shapeloss.demo import papers, papers_picture
from shapeloss.demo.papers import AMPLIFIED, CE, DICE_CE, FEATURES, Case

FEW = {
    "TRAINING_EYES": range(2),
    "UNSEEN_EYES": range(1000, 1002),
    "TRAINING_KIDNEYS": range(16),
    "UNSEEN_KIDNEYS": range(1000, 1010),
}


@pytest.fixture
def few(monkeypatch):
    for name, seeds in FEW.items():
        monkeypatch.setattr(papers, name, seeds)
    monkeypatch.setattr("shapeloss.demo.training._BATCH", 2)


@pytest.mark.usefixtures("few")
def test_the_command_learns_and_ends_with_a_picture(tmp_path, capsys):
    assert main(["demo", "--steps", "60", "-o", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr().out
    for name in (CE, AMPLIFIED, DICE_CE, FEATURES):
        row = re.search(rf"\n +{re.escape(name)}  ([ \d.]+)", printed)[1]
        assert float(row.split()[-1 if name in (CE, AMPLIFIED) else 0]) > 55
    assert Image.open(tmp_path / "demo.png").width > 1000


@pytest.mark.usefixtures("few")
def test_the_weights_are_learned_and_an_empty_prediction_is_drawn():
    demo = papers.run_demo(3)
    first, _, last = demo.term_weights
    assert demo.shape_model.transformer.method == "stn"
    assert all(first[name] != last[name] for name in ("scale", "mode_0"))
    missed = [case._replace(predicted=np.zeros_like(case.truth)) for case in demo.kidneys]
    figure = papers_picture.draw(demo._replace(kidneys=missed))
    assert [text.get_text() for ax in figure.axes for text in ax.texts] == ["no kidney found"] * 2


def test_no_unseen_case_is_trained_on():
    assert set(papers.TRAINING_EYES).isdisjoint(papers.UNSEEN_EYES)
    assert set(papers.TRAINING_KIDNEYS).isdisjoint(papers.UNSEEN_KIDNEYS)


def test_a_missed_kidney_counts_against_the_scores():
    (scan,), (mask,) = papers.simulate_kidneys([0])
    missed = Case(scan, np.zeros_like(mask), mask)
    assert papers.dice(missed) == 0
    assert papers.hd95(missed) == pytest.approx(128 * 2**0.5)


def test_the_picture_shows_typical_kidneys_and_not_the_best():
    truth = np.ones((1, 100), bool)
    found = np.random.default_rng(0).permutation(100)
    cases = [Case(None, np.arange(100)[None] < count, truth) for count in found]
    assert all(40 <= case.predicted.sum() < 60 for case in papers_picture.typical_kidneys(cases))
