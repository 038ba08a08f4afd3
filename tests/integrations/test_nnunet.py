"""The trainer in the real nnU-Net, on two tiny synthetic datasets."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image

import shapeloss as sl

pytestmark = pytest.mark.torchvision

VOLUMES, PICTURES = "Dataset001_Volumes", "Dataset002_Pictures"
SHAPE, SPACING = (24, 20, 16), (5.5, 6.0, 7.0)
LABELS = {"background": 0, "upper": 1, "lower": 2, "rare": 3, "ignore": 4}
REGIONS = {"background": 0, "kidney": [1, 2], "lower": 2, "rare": 3, "ignore": 4}
TRAINING = [f"case{seed}" for seed in range(8)]
ABSENT, CUT, HIDDEN = 1, 2, 3

# A user's own subclass, which the first run leaves after one epoch, as a crash would.
BRIEF_TRAINER = """
import os
import numpy as np
import torch
from shapeloss.integrations.nnunet.trainer import nnUNetTrainerShapeLoss

class Brief(nnUNetTrainerShapeLoss):
    fit_options = {"cells": 1000, "stn_steps": 5}

    def initialize(self):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        np.random.seed(0)
        self.num_epochs, self.save_every, self.initial_lr = 2, 1, 0.03
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 30, 1
        super().initialize()

    def on_epoch_end(self):
        super().on_epoch_end()
        if "CRASH" in os.environ:
            raise SystemExit(3)
"""


def volume(seed):
    shift = (55, 0, 0) if seed == CUT else None
    mask = sl.synthetic.kidney_shape(seed, shape=SHAPE, spacing=SPACING, translation=shift).mask
    labels = (mask & (seed != ABSENT)).astype(np.uint8)
    labels[SHAPE[0] // 2 :] *= 2
    image = labels + np.random.default_rng(seed).normal(2, 0.1, SHAPE).astype(np.float32)
    if seed == 0:
        labels[2:4, 2:4, 2:4] = LABELS["rare"]
    if seed == HIDDEN:
        labels[:, SHAPE[1] // 2 :] = LABELS["ignore"]
    return image, labels


def picture(seed):
    mask = sl.synthetic.kidney_shape(seed, shape=(32, 40)).mask.astype(np.uint8)
    return 50 + 100 * mask + np.random.default_rng(seed).integers(30, size=mask.shape), mask


def write(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(array.astype(np.uint8)).save(path)
    else:
        image = SimpleITK.GetImageFromArray(array)
        image.SetSpacing(SPACING[::-1])
        SimpleITK.WriteImage(image, path)


def write_dataset(folder, draw, labels, ending):
    for seed in range(10):
        image, segmentation = draw(seed)
        write(image, folder / f"imagesTr/case{seed}_0000{ending}")
        write(segmentation, folder / f"labelsTr/case{seed}{ending}")
    about = {"channel_names": {0: "US"}, "labels": labels, "numTraining": 10, "file_ending": ending}
    (folder / "dataset.json").write_text(json.dumps(about))


def write_fingerprint(folder, shape, spacing):
    """nnU-Net would draw a hundred million samples for this, however small the dataset."""
    fingerprint = {
        "spacings": [spacing] * 10,
        "shapes_after_crop": [shape] * 10,
        "foreground_intensity_properties_per_channel": {"0": {}},
        "median_relative_size_after_cropping": 1.0,
    }
    folder.mkdir(parents=True)
    (folder / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))


def narrow_and_split(folder):
    plans = json.loads((folder / "nnUNetPlans.json").read_text())
    for configuration in plans["configurations"].values():
        network = configuration["architecture"]["arch_kwargs"]
        network["features_per_stage"] = [8] * network["n_stages"]
        configuration["batch_size"] = 2
    (folder / "nnUNetPlans.json").write_text(json.dumps(plans))
    (folder / "splits_final.json").write_text(json.dumps([{"train": TRAINING, "val": ["case8"]}]))


def run(command, *paths, status=0, **variables):
    program, *arguments = command.split()
    done = subprocess.run(
        [Path(sysconfig.get_path("scripts"), program), *arguments, *paths],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    root = tmp_path_factory.mktemp("nnunet")
    write_dataset(root / "raw" / VOLUMES, volume, LABELS, ".nii.gz")
    write_dataset(root / "raw" / PICTURES, picture, {"background": 0, "kidney": 1}, ".png")
    write_fingerprint(root / "preprocessed" / VOLUMES, SHAPE, SPACING)
    write_fingerprint(root / "preprocessed" / PICTURES, (1, 32, 40), (999, 1, 1))
    (root / "trainers").mkdir()
    (root / "trainers/brief.py").write_text(BRIEF_TRAINER)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(root / name))
        patch.setenv("nnUNet_extTrainer", str(root / "trainers"))
        patch.setenv("nnUNet_n_proc_DA", "0")
        patch.setenv("nnUNet_def_n_proc", "1")
        run("nnUNetv2_plan_and_preprocess -d 1 2 -c 3d_fullres 2d -np 1", nnUNet_n_proc_DA="1")
        for name in (VOLUMES, PICTURES):
            narrow_and_split(root / "preprocessed" / name)
        yield root


@pytest.fixture
def build(root, device, tmp_path, monkeypatch):
    """Makes a trainer as nnU-Net's command does, with results of its own."""
    from shapeloss.integrations.nnunet.trainer import nnUNetTrainerShapeLoss

    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    np.random.seed(0)  # nnU-Net draws its patches from this

    def build(dataset=VOLUMES, configuration="3d_fullres", labels=None, **attributes):
        folder = root / "preprocessed" / dataset
        plans = json.loads((folder / "nnUNetPlans.json").read_text()) | {"continue_training": False}
        about = json.loads((folder / "dataset.json").read_text())
        if labels:
            about |= {"labels": labels, "regions_class_order": [1, 2, 3]}
        trainer = nnUNetTrainerShapeLoss(plans, configuration, 0, about, device)
        vars(trainer).update(fit_options={"pose": "moments", "cells": 1000}, **attributes)
        return trainer

    return build


def take_steps(trainer, count):
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(count)]
    assert np.isfinite(losses).all()


def test_it_trains_resumes_and_predicts_through_nnunets_commands(root, device):
    train = f"nnUNetv2_train 1 3d_fullres 0 -tr Brief -device {device.type}"
    fold = root / "results" / VOLUMES / "Brief__nnUNetPlans__3d_fullres/fold_0"
    log = run(train, status=3, CRASH="1")
    assert "Label 3 gets no shape model" in log
    assert "7 empty" in log
    assert "Label 1 in the patches:" in log
    models = {path.name: path.stat().st_mtime_ns for path in fold.glob("*.safetensors")}
    assert sorted(models) == ["shape_model_1.safetensors", "shape_model_2.safetensors"]

    assert "Epoch 0" not in run(train + " --c")
    assert models == {path.name: path.stat().st_mtime_ns for path in fold.glob("*.safetensors")}
    checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=False)
    assert checkpoint["optimizer_state"]["shape_loss"]["steps"] == 60

    image, labels = volume(50)
    write(image, root / "new/unseen_0000.nii.gz")
    predict = f"nnUNetv2_predict -d 1 -c 3d_fullres -f 0 -tr Brief -device {device.type}"
    run(predict + " -npp 0 -nps 0 --disable_tta", "-i", root / "new", "-o", root / "predicted")
    found = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(root / "predicted/unseen.nii.gz")) > 0
    assert 2 * (found & (labels > 0)).sum() / (found.sum() + (labels > 0).sum()) > 0.4


def test_nnunet_finds_the_trainer_in_the_printed_folder(root, monkeypatch):
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    from shapeloss.integrations.nnunet.trainer import nnUNetTrainerShapeLoss

    command = [sys.executable, "-m", "shapeloss.integrations.nnunet"]
    monkeypatch.setenv("nnUNet_extTrainer", subprocess.check_output(command, text=True).strip())
    assert recursive_find_trainer_class_by_name("nnUNetTrainerShapeLoss") is nnUNetTrainerShapeLoss


@pytest.mark.parametrize("labels", [None, REGIONS], ids=["labels", "regions"])
def test_the_fit_sees_the_folds_whole_training_organs_alone(build, labels):
    trainer = build(labels=labels, structures=[(2, 1)])
    take_steps(trainer, 3)
    model = sl.ShapeModel.load(Path(trainer.output_folder, "shape_model_1+2.safetensors"))
    assert set(model.summary.names) == set(TRAINING) - {f"case{n}" for n in (ABSENT, CUT, HIDDEN)}
    assert sorted(model.summary.spacing) == list(SPACING)

    # Whichever way nnU-Net has transposed the volumes, the organ keeps its physical size.
    volume_mm3 = np.median([(volume(n)[1] > 0).sum() for n in range(4, 8)]) * np.prod(SPACING)
    assert 4 / 3 * np.pi * model.frame.radius**3 == pytest.approx(volume_mm3, rel=0.2)
    assert np.isfinite(trainer.validation_step(next(trainer.dataloader_val))["loss"])


@pytest.mark.parametrize("labels", [None, REGIONS], ids=["labels", "regions"])
def test_the_loss_learns_of_the_padding_and_a_deferred_fault_is_raised(build, labels):
    trainer = build(labels=labels, structures=[(1, 2)])
    take_steps(trainer, 1)
    batches = [next(trainer.dataloader_train) for _ in range(8)]
    targets = torch.cat([batch["target"][0] for batch in batches])
    assert targets.shape[1] == (5 if labels else 2)
    assert 0 < targets[:, -1].float().mean() < 0.8
    assert not (targets[:, 0].bool() & targets[:, -1].bool()).any()

    with mock.patch("shapeloss._utils.checks.is_readable", return_value=False):  # as on a GPU
        trainer.loss.shape.spacing = (0.001,) * 3
        output = trainer.train_step(batches[0])
    with pytest.raises(ValueError, match="units"):
        trainer.on_train_epoch_end([output])


def test_each_region_gets_a_model_also_without_deep_supervision(build):
    trainer = build(labels=REGIONS, enable_deep_supervision=False)
    take_steps(trainer, 2)
    assert trainer.loss.structures == [(1, 2), (2,)]


@pytest.mark.parametrize("calibration", ["running", "learnable"])
def test_pictures_train_in_2d_and_a_checkpoint_restores_the_loss(build, calibration, tmp_path):
    first, second = (
        build(PICTURES, "2d", loss_options={"calibration": calibration, "ramp_steps": 0})
        for _ in range(2)
    )
    take_steps(first, 5)
    criterion = first.loss.shape
    assert criterion.coverage()["1/whole"] > 0
    assert abs(criterion.term_weights["1/voxels"] - 1) > 1e-5
    checkpoint = str(tmp_path / "checkpoint.pth")
    first.save_checkpoint(checkpoint)
    second.load_checkpoint(checkpoint)
    torch.testing.assert_close(second.loss.state_dict(), first.loss.state_dict(), rtol=0, atol=0)

    Path(first.output_folder, "shape_model_1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Copy them there"):
        build(PICTURES, "2d").load_checkpoint(checkpoint)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configuration": "2d"}, "slices of volumes.*Use 3d_fullres"),
        ({"structures": [1, 3]}, "needs 4 whole organs.*Label 3 gets no shape model"),
        ({"structures": [(1, 7)]}, r"made of the labels \[1, 2, 3\]"),
        ({"structures": [1], "labels": REGIONS}, "among the regions"),
    ],
)
def test_what_cannot_be_modelled_is_refused_before_training(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options).initialize()
