import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from benchmarks.accuracy import arms, report, tasks
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.records import read_records, run
from benchmarks.accuracy.scoring import score
from benchmarks.accuracy.training import trained
from benchmarks.caching import lock
from benchmarks.datasets import Dataset, Scan, split
from benchmarks.differences import paired_difference
from shapeloss import fit_shape_model
from shapeloss.synthetic import kidney_shape, oct_volume, ultrasound_image


def phantoms(data):
    for seed in range(28):
        mask = kidney_shape(seed, shape=(24, 16), spacing=(8, 8)).mask
        yield Scan(f"patient-{seed // 2}", str(seed), ultrasound_image(mask, seed=seed), mask)


def eyes(data):
    for seed in range(6):
        eye = oct_volume(seed, shape=(17, 32, 32))
        for image, mask in zip(eye.image, eye.mask, strict=True):
            yield Scan(f"eye-{seed}", f"eye-{seed}", image, mask)


@pytest.fixture(autouse=True)
def _small_tasks(monkeypatch):
    organs = Dataset(phantoms, (4, 2, 12), 8.0, steps=3)
    retinas = Dataset(eyes, (34, 34, 17), 1.0, steps=3)
    small = {
        "hippocampus-8": tasks.Setup(organs, labelled=4, second_test=True),
        "echo-400": tasks.Setup(organs),
        "echo-10-residual": tasks.Setup(organs, labelled=4, network="residual"),
        "oct-lesions": tasks.Setup(retinas, lesions=True),
    }
    for name, setup in small.items():
        monkeypatch.setitem(tasks.SETUPS, name, setup)


@pytest.fixture
def task(tmp_path, device):
    return tasks.Task("hippocampus-8", tmp_path, tmp_path, str(device))


def test_no_patient_is_in_two_parts():
    patients = [f"patient-{number}" for number in np.random.default_rng(0).integers(40, size=100)]
    parts = split(patients, [21, 10, 0, 7, None])
    people = [{patients[index] for index in part} for part in parts]
    assert [len(part) for part in parts[:4]] == [21, 10, 0, 7]
    assert sum(map(len, people)) == len(set.union(*people)) == len(set(patients))
    assert split(patients, [21, 10, None])[:2] == parts[:2]
    with pytest.raises(ValueError, match="too few"):
        split(patients, [101])


def test_training_never_sees_a_held_out_patient(task):
    everything = tasks.Task("echo-400", task.data, task.cache)
    for case, scans in ((task, 4), (everything, 22)):
        labelled, held_out = (
            case.labelled(0),
            case.parts.test.patients + case.parts.validation.patients,
        )
        assert len(labelled.images) == len(labelled.labels) == len(set(labelled.names)) == scans
        assert not set(labelled.patients) & set(held_out)
    assert not set(task.parts.test.patients) & set(everything.parts.test.patients)
    assert not set(task.parts.test.patients) & set(task.parts.masks.patients)
    assert task.labelled(0).names == task.labelled(0).names != task.labelled(1).names


def test_an_arm_that_draws_random_numbers_stays_paired(task, monkeypatch):
    def restless(task, seed):
        nn.Linear(3, 3)
        plain = arms.ARMS["dice-ce"](task, seed).criterion
        return arms.Plan(lambda *pair: plain(*pair) + 0 * torch.rand(()))

    monkeypatch.setitem(arms.ARMS, "restless", restless)
    runs = ("dice-ce", 1), ("restless", 1), ("dice-ce", 2)
    plain, paired, other = (trained(task, *run).net.head.weight for run in runs)
    assert torch.allclose(plain, paired, atol=1e-3)
    assert not torch.allclose(plain, other, atol=1e-2)


def test_a_residual_task_trains_monais_network_on_the_same_scans(task):
    nets = pytest.importorskip("monai.networks.nets")
    residual = tasks.Task("echo-10-residual", task.data, task.cache, task.device)
    assert residual.labelled(1).names == task.labelled(1).names
    assert isinstance(trained(residual, "dice-ce", 1).net, nets.UNet)


def test_a_kind_stands_for_its_tasks():
    dense, partial = (tasks.task_names([kind]) for kind in tasks.KINDS)
    assert [*dense, *partial] == list(tasks.SETUPS)
    assert tasks.task_names(["echo-10", "partial"]) == ["echo-10", *partial]
    assert "cine-scribbles" in partial


def test_a_run_is_repeated_when_its_tuned_options_change(task, tmp_path, monkeypatch):
    for tuned in ({"weight": 0.1}, {"weight": 0.2}, {}, {"weight": 0.1}):
        monkeypatch.setitem(arms.TUNED, task.name, {"more-ce": tuned})
        run(task, "more-ce", 0, "validation", tmp_path)
    records = read_records(task.name, "validation", tmp_path)
    assert [record.get("tuned") for record in records] == [{"weight": 0.1}, {"weight": 0.2}, None]
    assert len(list((task.cache / "accuracy" / task.name).glob("*.pt"))) == 3


def test_the_test_patients_reuse_the_weights(task, tmp_path, monkeypatch):
    first = run(task, "dice-ce", 0, "validation", tmp_path)
    monkeypatch.delattr("benchmarks.accuracy.training.optimize")
    second = run(task, "dice-ce", 0, "test", tmp_path)
    assert second["seconds"] == first["seconds"]
    assert (len(first["scores"]["dice"]), len(second["scores"]["dice"])) == (1, 2)


def test_a_run_is_left_to_the_process_that_has_it(task, tmp_path):
    with lock(task.cache / "accuracy" / "locks" / "test_hippocampus-8_dice-ce_0"):
        assert run(task, "dice-ce", 0, "test", tmp_path) is None
    assert [run(task, "dice-ce", 0, "test", tmp_path)] == read_records(task.name, "test", tmp_path)


def test_each_structure_is_scored_by_itself(task):
    truth = torch.zeros(2, 1, 24, 16, dtype=torch.long)
    truth[..., 2:5, 2:5], truth[..., 10:12, 2:5] = 1, 2
    labels = truth * (truth == 1)
    labels[0, 0, 18, 10:12] = 1  # a stray piece, in one of the patient's two scans
    cases = task.parts.test.select([0, 1])._replace(labels=truth)
    scores = score(task, torch.zeros(2, 3, 24, 16).scatter(1, labels, 1), cases)
    assert (scores["dice 1"], scores["dice 2"], scores["dice"]) == ([95], [0], [47.5])
    assert scores["largest dice"] == [50]
    assert scores["hd95"] > scores["largest hd95"] == [round(math.hypot(192, 128) / 2, 2)]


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


def test_a_table_pairs_the_seeds():
    runs = ("new", 0, [52, 74]), ("dice-ce", 0, [50, 70]), ("dice-ce", 1, [0, 0])
    records = [{"arm": a, "seed": s, "seconds": 2, "scores": {"dice": d}} for a, s, d in runs]
    records[0]["scores"]["size"] = [1, 1]  # not in every record, so it gets no column
    rows = report.summary(records).splitlines()[2:]
    assert rows == ["| new | dice-ce | 1 | 2 | 63.00 (+3.00) |", "| dice-ce |  | 2 | 2 | 30.00 |"]


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("hippocampus-8", ["dice-ce", "more-ce", "boundary,weight=0.5", "hausdorff,weight=0.1"]),
        ("echo-400", ["dice-ce", "shape", "two-heads,band=1", "paper"]),
        ("oct-lesions", ["ce", "mse", "amplified-ce", "amplified-mse"]),
    ],
)
def test_the_command_resumes_and_reports(name, chosen, tmp_path, device, capsys, monkeypatch):
    def quick_fit(masks, **options):
        return fit_shape_model(masks, cells=400, stn_steps=2, **options)

    monkeypatch.setattr(tasks, "fit_shape_model", quick_fit)
    folders = [f"--{option}={tmp_path}" for option in ("data", "cache", "results")]
    command = [*folders, f"--device={device}", "--tasks", name, "--seeds", "0"]
    main([*command, "--arms", chosen[0]])
    path = tmp_path / "validation" / f"{name}.jsonl"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": 777}) + "\n")
    main([*command, "--arms", *chosen])

    report.main([f"--results={tmp_path}", "--split=validation"])
    printed = capsys.readouterr().out
    assert f"| {chosen[0]} |  | 1 | 777 |" in printed
    assert all(f"\n| {arm} |" in printed for arm in chosen)
