import json

import numpy as np
import pytest
import torch
from acorns import acorn, acorns, clicked

from benchmarks.accuracy import annotators, peers, report, tasks
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.arms import read_arm
from benchmarks.accuracy.tuned import DEFAULT_ARMS, TUNED
from benchmarks.augmentation import UNLABELLED, Augmentation
from benchmarks.datasets import Dataset, Scan


def augmented(images, labels, **options):
    return Augmentation(**options)(images, labels, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [(40, 28), (20, 28, 24)])
def test_image_and_labels_move_together(size):
    labels = torch.zeros(6, 1, *size, dtype=torch.int8)
    labels[..., 5:14, 12:20] = 1
    images, moved = augmented(10.0 * labels, labels, flips=(0, 1), degrees=40)
    bright = images > images.flatten(1).amax(1).view(-1, *[1] * (images.ndim - 1)) / 2
    assert ((moved == 1) != (labels == 1)).sum() > 0.5 * labels.sum()
    assert (bright != (moved == 1))[moved != UNLABELLED].sum() < 0.12 * labels.sum()


def test_unwarped_samples_are_only_flipped():
    labels = torch.randint(3, (1, 1, 12, 16)).expand(40, -1, -1, -1)
    _, moved = Augmentation(flips=(1,), unwarped=0.5)(
        labels.float(), labels, torch.Generator().manual_seed(0)
    )
    same, mirrored = ((moved == form).flatten(1).all(1).sum() for form in (labels, labels.flip(3)))
    assert min(same, mirrored) >= 4
    assert 12 <= same + mirrored <= 28


def test_every_click_survives_in_its_structure():
    truth = acorns(range(16), size=(64, 64))[:, None]
    clicks = clicked(truth, 1).masked_fill(truth == 0, UNLABELLED)
    dense, sparse = (augmented(truth.float(), labels, zoom=1.5)[1] for labels in (truth, clicks))
    for label in (1, 2, 3):
        assert (sparse == label).flatten(1).any(1).all()
    assert (sparse == dense)[sparse != UNLABELLED].float().mean() > 0.9


def test_simulated_clicks_are_true_and_as_many_as_stated():
    labels = acorn(0)
    clicks = annotators.clicks(labels, np.random.default_rng(0))
    known = clicks != UNLABELLED
    assert np.bincount(clicks[known]).tolist() == [4, 1, 3, 1]
    assert (clicks[known] == labels[known]).all()


def test_interpolation_rebuilds_a_ball_from_three_slices():
    ball = (np.linalg.norm(np.indices((33,) * 3) - 16, axis=0) < 12.5).astype(int)
    filled = peers.interpolate(annotators.three_slices(ball, None, axis=2), 2, taper=1.0)
    assert (filled != ball).sum() < 0.15 * ball.sum()


def test_the_listed_arms_and_options_exist(tmp_path):
    assert DEFAULT_ARMS.keys() == tasks.SETUPS.keys()
    for name, arms in DEFAULT_ARMS.items():
        task = tasks.Task(name, tmp_path, tmp_path)
        names = {read_arm(task, arm).key.partition(",")[0] for arm in arms}
        assert TUNED.get(name, {}).keys() <= names


def test_the_gap_and_the_gain_are_taken_over_shared_seeds():
    runs = [("partial-loss", 0, 70), ("dense", 0, 90), ("shape-loss", 0, 85), ("shape-loss", 1, 75)]
    records = [{"arm": a, "seed": s, "scores": {"dice": [x - 1, x + 1]}} for a, s, x in runs]
    row = report.summary(records).splitlines()[-1]
    assert row == "| shape-loss | partial-loss | 2 | 80.00 (+15.00) | 75% |"


def noisy_acorns(data):
    for seed in range(28):
        labels = acorn(seed)
        image = labels + np.random.default_rng(seed).normal(0, 0.3, labels.shape)
        yield Scan(f"patient-{seed // 4}", f"scan-{seed}", image, labels)


def test_a_run_is_recorded_once_and_patients_stay_apart(tmp_path, monkeypatch):
    dataset = Dataset(noisy_acorns, (4, 4, 4), 1.0, classes=4, steps=4)
    monkeypatch.setitem(tasks.SETUPS, "echo-clicks", tasks.Setup(dataset, annotators.clicks))
    fit = tasks.fit_shape_model
    monkeypatch.setattr(
        tasks, "fit_shape_model", lambda *a, **k: fit(*a, **k | {"pose": "moments"}, cells=900)
    )
    arms = ["shape-loss", "size-then-self-training", "dense,count=2", "complete-with-walker"]
    folders = [f"--{name}={tmp_path}" for name in ("data", "results", "cache")]
    for _ in range(2):
        main([*folders, "--tasks", "echo-clicks", "--seeds", "0", "--arms", *arms])
    lines = (tmp_path / "validation" / "echo-clicks.jsonl").read_text().splitlines()
    assert [json.loads(line)["arm"] for line in lines] == arms
    assert json.loads(lines[-1])["scores"]["dice"][0] > 70
    patients = [set(part.patients) for part in dataset.load(tmp_path, tmp_path)]
    assert sum(map(len, patients)) == len(set().union(*patients)) == 7
