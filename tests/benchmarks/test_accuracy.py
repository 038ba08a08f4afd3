import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from benchmarks.accuracy import arms, report, tasks
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.arm import Arm
from benchmarks.accuracy.registry import get_arm
from benchmarks.accuracy.runs import evaluate, read_records, run
from benchmarks.accuracy.scoring import score
from benchmarks.accuracy.training import batches, train
from benchmarks.caching import lock
from benchmarks.differences import paired_difference
from shapeloss import fit_shape_model
from shapeloss.synthetic import kidney_shape, oct_volume, ultrasound_image


def phantoms(data):
    for seed in range(24):
        mask = kidney_shape(seed, shape=(20, 16), spacing=(8, 8)).mask
        yield f"patient-{seed // 2}", ultrasound_image(mask, seed=seed), mask


def eyes(data):
    for seed in range(5):
        eye = oct_volume(seed, shape=(3, 32, 32))
        yield from zip([f"eye-{seed}"] * 3, eye.image, eye.mask, strict=True)


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    small = {"test": 6, "validation": 6, "flips": (0, 1), "steps": 3, "widths": (4, 8)}
    organs = tasks.Dataset(phantoms, "Phantoms.", (8.0, 8.0), **small)
    retinas = tasks.Dataset(eyes, "Eyes.", (0.02, 0.2), volume_spacing=(2, 0.02, 0.2), **small)
    monkeypatch.setitem(tasks.TASKS, "kidney-10", (organs, 4, 4))
    monkeypatch.setitem(tasks.TASKS, "oct", (retinas, None, 0))


@pytest.fixture
def task(tmp_path, device):
    return tasks.load_task("kidney-10", tmp_path, cache=tmp_path, device=str(device))


def test_no_patient_is_in_two_parts():
    patients = [f"patient-{number}" for number in np.random.default_rng(0).integers(40, size=100)]
    parts = tasks.split(patients, [21, 10, 0, 7, None])
    people = [{patients[index] for index in part} for part in parts]
    assert [len(part) for part in parts[:4]] == [21, 10, 0, 7]
    assert sum(map(len, people)) == len(set.union(*people)) == len(set(patients))
    assert tasks.split(patients, [21, 10, None])[:2] == parts[:2]
    with pytest.raises(ValueError, match="too few"):
        tasks.split(patients, [101])


def test_images_and_labels_flip_together(task):
    labels = task.labelled.labels
    stream = batches(task, [labels * 2, labels], np.random.default_rng(0))
    drawn = [next(stream) for _ in range(10)]
    assert all(torch.equal(doubled, 2 * plain) for doubled, plain in drawn)
    assert len(torch.cat([plain for _, plain in drawn]).unique(dim=0)) > len(labels)


def test_an_arm_that_draws_random_numbers_stays_paired(task):
    def wrap(net, task):
        net.unused_head = nn.Linear(3, 3)
        net.register_forward_hook(lambda module, inputs, output: output + 0 * torch.rand(()))
        return net

    plain, restless = train(task, Arm(), 1).net, train(task, Arm(wrap=wrap), 1).net
    assert torch.allclose(plain.head.weight, restless.head.weight, atol=1e-3)
    assert not torch.allclose(plain.head.weight, train(task, Arm(), 2).net.head.weight, atol=1e-2)


def test_other_splits_and_corrections_reuse_the_weights(task, monkeypatch):
    first = evaluate(task, get_arm("dice-ce"), 0)
    monkeypatch.delattr("benchmarks.accuracy.training.train")
    second = evaluate(task, get_arm("largest-component"), 0, "test")
    assert second["training_seconds"] == first["training_seconds"]
    assert second["scores"]["patients"] == task.test.patients


def test_a_run_is_left_to_the_process_that_has_it(task, tmp_path):
    with lock(task.cache / "test_dice-ce_3-steps_seed-0.json"):
        assert run(task, get_arm("dice-ce"), 0, "test", tmp_path) is None
    assert [run(task, get_arm("dice-ce"), 0, "test", tmp_path)] == read_records("test", tmp_path)


def test_perfect_and_empty_predictions(task):
    truth = task.validation.labels * 2.0 - 1
    perfect, empty = (score(task, logits, task.validation) for logits in (truth, truth - 5))
    assert (set(perfect["dice"]), set(perfect["hd95"]), set(empty["dice"])) == ({100}, {0}, {0})
    assert empty["hd95"][0] == pytest.approx(math.hypot(160, 128), abs=0.01)


def test_corrections_mend_a_bias_and_a_stray_voxel(task):
    truth = task.validation.labels > 0
    logits = truth + 2.3
    logits[..., 0, 0] = 5
    corrected = arms.tuned_threshold(task, logits, then=arms.keep_largest)(logits)
    assert torch.equal(corrected > 0, truth)


@pytest.mark.parametrize(("seed_spread", "patient_spread"), [(1, 0.2), (0.1, 2), (0, 0)])
def test_the_interval_covers_the_truth(seed_spread, patient_spread):
    rng = np.random.default_rng(0)
    tables = rng.normal(1, 1, (300, 3, 25))
    tables += rng.normal(0, seed_spread, (300, 3, 1)) + rng.normal(0, patient_spread, (300, 1, 25))
    covered = [abs(mean - 1) < margin for mean, margin, _ in map(paired_difference, tables)]
    assert 0.9 < np.mean(covered) < 0.998


def test_without_luck_of_the_seed_the_interval_is_students():
    values = np.random.default_rng(0).uniform(1, 2, 10)
    mean, margin, p = paired_difference(np.stack([values] * 3))
    assert mean + margin == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval().high)
    assert p == pytest.approx(2 / 2**10)


def test_a_table_pairs_seeds_and_weighs_patients_equally():
    def record(arm, baseline, seed, dice):
        scores = {"patients": ["a", "a", "b"], "dice": dice}
        fixed = {"task": "kidney-10", "steps": 3, "training_seconds": 2, "masks_seen": 7}
        return fixed | {"arm": arm, "baseline": baseline, "seed": seed, "scores": scores}

    records = [record("new", "old", 0, [52, 52, 74]), record("old", None, 0, [50, 50, 70])]
    (experiment,) = report.experiments([*records, record("old", None, 1, [0, 0, 0])]).values()
    assert report.table(experiment).endswith("| `new` | `old` | 63.00 (+3.00) | 0.5 | 1 | 2 | 7 |")


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("kidney-10", ["dice-ce", "hausdorff", "boundary,weight=0.5", "self-training"]),
        ("kidney-10", ["dice-ce", "threshold-and-largest", "self-training,warm_start=true"]),
        ("oct", ["ce", "mse", "amplified-ce", "amplified-mse-paper"]),
    ],
)
def test_the_command_resumes_and_reports(name, chosen, tmp_path, device, capsys):
    folders = [f"--{option}={tmp_path}" for option in ("data", "cache", "results")]
    command = [*folders, f"--device={device}", "--tasks", name, "--seeds", "0", "1"]
    main([*command, "--arms", chosen[0]])
    path = tmp_path / "validation" / name / f"{chosen[0]}_3-steps_seed-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"torch": "kept"}))
    main([*command, "--arms", *chosen])
    assert "kept" in path.read_text()

    report.main([f"--results={tmp_path}", f"--plot={tmp_path / 'gains.png'}"])
    printed = capsys.readouterr().out
    assert all(f"| `{arm}` |" in printed for arm in chosen)
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")


def test_the_manual_shows_the_committed_records(monkeypatch):
    monkeypatch.undo()  # the real tasks, and their descriptions
    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    assert page.partition(report.HEADING)[2].strip() == report.markdown(read_records("test"))


@pytest.mark.parametrize(
    "name", ["shape", "shape-two-heads", "aligned-modes", "refine", "screened-and-prior"]
)
def test_the_shape_arms_run(task, name, monkeypatch):
    quick = partial(fit_shape_model, cells=400, stn_steps=2)
    monkeypatch.setattr("benchmarks.accuracy.shape_models.fit_shape_model", quick)
    record = evaluate(task, get_arm(name), 0)
    assert record["masks_seen"] == 4
    assert np.isfinite(record["scores"]["dice"]).all()
