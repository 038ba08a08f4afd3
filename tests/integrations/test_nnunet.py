"""The trainers in the real nnU-Net, on two tiny synthetic datasets."""

import copy
import json
import re
import subprocess
import sys
from functools import partial
from importlib.metadata import entry_points
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import SimpleITK
import torch
import torch.distributed as dist
from PIL import Image
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import shapeloss as sl

pytestmark = pytest.mark.torchvision

VOLUMES, PICTURES = "Dataset001_Volumes", "Dataset002_Pictures"
SHAPE, SPACING = (24, 20, 16), (5.5, 6.0, 7.0)
LABELS = {"background": 0, "upper": 1, "lower": 2, "rare": 3, "ignore": 4}
REGIONS = {"background": 0, "kidney": [1, 2], "lower": 2, "rare": 3, "ignore": 4}
TRAINING = [f"case{seed}" for seed in range(8)]
ABSENT, CUT, HIDDEN = 1, 2, 3
PLAIN, PAPER = "nnUNetTrainerShapeLoss", "nnUNetTrainerShapeLossPaper"
QUICK_FIT = {"pose": "moments", "cells": 1000}

# A user's own subclasses, which the first run leaves after one epoch, as a crash would.
BRIEF_TRAINERS = """
import os
import numpy as np
import torch
from shapeloss.integrations.nnunet import trainer

class Brief(trainer.nnUNetTrainerShapeLoss):
    fit_options = {"cells": 1000, "stn_steps": 5}

    def initialize(self):
        torch.manual_seed(0)
        np.random.seed(0)
        self.num_epochs, self.save_every, self.initial_lr = 2, 1, 0.03
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 30, 1
        super().initialize()

    def on_epoch_end(self):
        super().on_epoch_end()
        if os.environ.pop("CRASH", None):
            raise KeyboardInterrupt

class BriefPaper(Brief, trainer.nnUNetTrainerShapeLossPaper):
    pass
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


def run(command, *paths):
    """One of nnU-Net's commands, in this process, since each would take seconds to import."""
    program, *arguments = command.split()
    main = entry_points(group="console_scripts")[program].load()
    with (
        mock.patch("sys.argv", [program, *arguments, *map(str, paths)]),
        mock.patch("torch.set_num_threads"),
        mock.patch("torch.set_num_interop_threads"),
    ):
        main()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    root = tmp_path_factory.mktemp("nnunet")
    write_dataset(root / "raw" / VOLUMES, volume, LABELS, ".nii.gz")
    write_dataset(root / "raw" / PICTURES, picture, {"background": 0, "kidney": 1}, ".png")
    write_fingerprint(root / "preprocessed" / VOLUMES, SHAPE, SPACING)
    write_fingerprint(root / "preprocessed" / PICTURES, (1, 32, 40), (999, 1, 1))
    (root / "trainers").mkdir()
    (root / "trainers/brief.py").write_text(BRIEF_TRAINERS)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("raw", "preprocessed", "results"):
            patch.setenv(f"nnUNet_{name}", str(root / name))
        patch.setenv("nnUNet_extTrainer", str(root / "trainers"))
        patch.setenv("nnUNet_compile", "0")
        patch.setenv("nnUNet_n_proc_DA", "1")
        patch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.default_num_processes", 1)
        # nnU-Net's pools would start a dozen interpreters, each of which imports torch.
        patch.setattr("multiprocessing.context.BaseContext.Pool", ThreadPool)
        run("nnUNetv2_plan_and_preprocess -d 1 2 -c 3d_fullres 2d -np 1")
        patch.setenv("nnUNet_n_proc_DA", "0")
        for name in (VOLUMES, PICTURES):
            narrow_and_split(root / "preprocessed" / name)
        yield root


@pytest.fixture
def build(root, device, tmp_path, monkeypatch):
    """Makes a trainer as nnU-Net's command does, with results of its own."""
    from shapeloss.integrations.nnunet import trainer as trainers

    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    np.random.seed(0)  # nnU-Net draws its patches from this

    def build(kind=PLAIN, dataset=VOLUMES, configuration="3d_fullres", labels=None, **attributes):
        folder = root / "preprocessed" / dataset
        plans = json.loads((folder / "nnUNetPlans.json").read_text()) | {"continue_training": False}
        about = json.loads((folder / "dataset.json").read_text())
        if labels:
            about |= {"labels": labels, "regions_class_order": [1, 2, 3]}
        kind = getattr(trainers, kind) if isinstance(kind, str) else kind
        trainer = kind(plans, configuration, 0, about, device)
        vars(trainer).update({"fit_options": QUICK_FIT} | attributes)
        return trainer

    return build


def take_steps(trainer, count):
    trainer.on_train_start()
    trainer.on_train_epoch_start()
    outputs = [trainer.train_step(next(trainer.dataloader_train)) for _ in range(count)]
    assert np.isfinite([output["loss"] for output in outputs]).all()
    return outputs


def model_files(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("*.safetensors")}


@pytest.mark.parametrize("name", ["Brief", "BriefPaper"])
def test_it_trains_resumes_validates_and_predicts_by_nnunets_commands(
    root, device, name, capsys, monkeypatch
):
    train = f"nnUNetv2_train 1 3d_fullres 0 -tr {name} -device {device.type}"
    fold = root / "results" / VOLUMES / f"{name}__nnUNetPlans__3d_fullres/fold_0"
    monkeypatch.setenv("CRASH", "1")
    with pytest.raises(KeyboardInterrupt):
        run(train)
    log, models = capsys.readouterr().out, model_files(fold)
    assert "Label 1 gets a shape model" in log
    assert "No shape model for label 3. A model needs 4 whole organs. Of 8 cases" in log
    assert "absent in 7, whole in 1" in log
    assert "Label 1 in the patches:" in log
    assert sorted(models) == ["shape_model_1.safetensors", "shape_model_2.safetensors"]

    run(train + " --c")
    assert "Epoch 0" not in capsys.readouterr().out
    assert model_files(fold) == models
    checkpoint = torch.load(fold / "checkpoint_final.pth", weights_only=False)
    assert checkpoint["optimizer_state"]["shape_loss"]["steps"] == 60

    summary = fold / "validation/summary.json"
    scores = json.loads(summary.read_text())["mean"]["1"]
    summary.unlink()
    run(train + " --val")
    assert json.loads(summary.read_text())["mean"]["1"] == pytest.approx(scores, rel=0.01)

    for model in models:
        (fold / model).unlink()
    image, labels = volume(50)
    write(image, root / "new/unseen_0000.nii.gz")
    predict = f"nnUNetv2_predict -d 1 -c 3d_fullres -f 0 -tr {name} -device {device.type}"
    run(predict + " -npp 0 -nps 0 --disable_tta", "-i", root / "new", "-o", root / name)
    found = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(root / name / "unseen.nii.gz")) > 0
    assert 2 * (found & (labels > 0)).sum() / (found.sum() + (labels > 0).sum()) > 0.4


def test_nnunet_finds_the_trainers_in_the_printed_folder(root, monkeypatch):
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

    from shapeloss.integrations.nnunet import trainer

    command = [sys.executable, "-m", "shapeloss.integrations.nnunet"]
    monkeypatch.setenv("nnUNet_extTrainer", subprocess.check_output(command, text=True).strip())
    for name in (PLAIN, PAPER):
        assert recursive_find_trainer_class_by_name(name) is getattr(trainer, name)


@pytest.mark.parametrize("labels", [None, REGIONS], ids=["labels", "regions"])
def test_the_fit_sees_the_folds_whole_training_organs_alone(build, labels):
    trainer = build(labels=labels, structures=[(2, 1)])
    trainer.initialize()
    model = sl.ShapeModel.load(Path(trainer.output_folder, "shape_model_1+2.safetensors"))
    assert set(model.summary.names) == set(TRAINING) - {f"case{n}" for n in (ABSENT, CUT, HIDDEN)}
    assert sorted(model.summary.spacing) == list(SPACING)

    # Whichever way nnU-Net has transposed the volumes, the organ keeps its physical size.
    volume_mm3 = np.median([(volume(n)[1] > 0).sum() for n in range(4, 8)]) * np.prod(SPACING)
    assert 4 / 3 * np.pi * model.frame.radius**3 == pytest.approx(volume_mm3, rel=0.2)


def test_each_case_is_read_once_and_max_models_limits_the_fits(build, capsys):
    trainer = build(max_models=1)
    trainer.do_split()
    kind = trainer.dataset_class
    Path(trainer.output_folder, "shape_model_3.safetensors").write_text("of an earlier training")
    with mock.patch.object(kind, "load_case", autospec=True, side_effect=kind.load_case) as load:
        trainer.initialize()
    assert sorted(call.args[1] for call in load.call_args_list) == TRAINING
    assert list(model_files(trainer.output_folder)) == ["shape_model_1.safetensors"]
    assert "No shape model for label 2. max_models is 1." in capsys.readouterr().out
    assert {"voxels", "moments", "pose", "modes"} <= set(trainer.loss.shape.groups)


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
    assert np.isnan(output["loss"])
    with pytest.raises(ValueError, match="units"):
        trainer.on_train_epoch_end([output])


@pytest.mark.parametrize("kind", [PLAIN, PAPER])
def test_regions_get_models_also_without_deep_supervision(build, kind, capsys):
    trainer = build(kind, labels=REGIONS, enable_deep_supervision=False)
    trainer.on_train_epoch_end(take_steps(trainer, 2))
    logged = re.findall(r"Label (\S+) in the patches: \d+% whole", capsys.readouterr().out)
    assert logged == ["1+2", "2"]


@pytest.mark.parametrize("labels", [None, REGIONS], ids=["labels", "regions"])
@pytest.mark.parametrize("parent", ["nnUNetTrainer", "nnUNetTrainerDiceCELoss_noSmooth"])
def test_val_loss_is_that_of_the_parent_trainer(build, labels, parent):
    from nnunetv2.training.nnUNetTrainer.variants.loss import nnUNetTrainerDiceLoss as variants

    from shapeloss.integrations.nnunet.trainer import nnUNetTrainerShapeLoss

    stock = getattr(variants, parent)
    trainer = build(type("Mixed", (nnUNetTrainerShapeLoss, stock), {}), labels=labels, max_models=0)
    take_steps(trainer, 1)
    own = isinstance(trainer.loss.shape.base, sl.DiceCrossEntropyLoss)
    assert own == (parent == "nnUNetTrainer")
    batch = next(trainer.dataloader_val)
    for target in batch["target"]:
        target[:, -1, :3] = 1 if labels else LABELS["ignore"]
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        ours = trainer.validation_step(copy.deepcopy(batch))["loss"]
        trainer.loss = stock._build_loss(trainer)
        assert ours == pytest.approx(trainer.validation_step(batch)["loss"], abs=1e-3)


def test_slices_of_volumes_train_and_resume_without_a_model(build, tmp_path, capsys):
    first, second = (build(configuration="2d") for _ in range(2))
    take_steps(first, 2)
    assert "No shape model for label 1, 2, 3. This configuration" in capsys.readouterr().out
    assert first.loss.shape.terms["voxels"] > 0
    first.save_checkpoint(str(tmp_path / "checkpoint.pth"))
    second.load_checkpoint(str(tmp_path / "checkpoint.pth"))
    assert second.loss.shape.steps == 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (PLAIN, {}),
        (PLAIN, {"calibration": "learnable", "weights": {"pose": 0.04, "modes": 0.1}}),
        (PAPER, {}),
    ],
    ids=["running", "learnable, with the band of older subclasses", "paper"],
)
def test_pictures_train_in_2d_and_a_checkpoint_restores_all(build, kind, options, tmp_path):
    options = options | {"ramp_steps": 0}
    first, second = (build(kind, PICTURES, "2d", loss_options=options) for _ in range(2))
    take_steps(first, 5)
    criterion = first.loss.shape
    assert criterion.coverage()["1/whole"] > 0
    assert abs(criterion.term_weights["1/mode_0"] - 1) > 1e-6
    assert all(group["weight_decay"] == 0 for group in first.optimizer.param_groups[1:])
    checkpoint = str(tmp_path / "checkpoint.pth")
    first.save_checkpoint(checkpoint)
    second.load_checkpoint(checkpoint)
    states = [
        (one.loss.state_dict(), list(one.network.parameters()), one.optimizer.state_dict()["state"])
        for one in (first, second)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)

    Path(first.output_folder, "shape_model_1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Copy them there"):
        build(kind, PICTURES, "2d").load_checkpoint(checkpoint)


def test_pretrained_weights_pass_between_the_two_networks(build, tmp_path):
    from nnunetv2.run.load_pretrained_weights import load_pretrained_weights

    for kinds in [(PLAIN, PAPER), (PAPER, PLAIN)]:
        source, heir = (build(kind, PICTURES, "2d") for kind in kinds)
        source.initialize()
        heir.initialize()
        source.save_checkpoint(str(tmp_path / "checkpoint.pth"))
        load_pretrained_weights(heir.network, str(tmp_path / "checkpoint.pth"))
        assert torch.equal(next(heir.network.parameters()), next(source.network.parameters()))


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """A group of this process alone. nnU-Net would give DDP a GPU's number."""
    wrapper = torch.nn.parallel.DistributedDataParallel
    build = wrapper.__init__
    monkeypatch.setattr(wrapper, "__init__", lambda self, module, device_ids: build(self, module))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.usefixtures("one_rank")
def test_the_head_trains_inside_ddp_and_compile(build, device, compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "torch.compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    trainer = build(PAPER, PICTURES, "2d", device=device, _do_i_compile=lambda: compiled)
    trainer.initialize()
    wrapped = trainer.network.module
    assert isinstance(wrapped, torch._dynamo.OptimizedModule) == compiled
    head, start = wrapped.head.weight, wrapped.head.weight.clone()
    synchronised = []

    def record(_, bucket):
        synchronised.extend(bucket.parameters())
        return allreduce_hook(None, bucket)

    trainer.network.register_comm_hook(None, record)
    take_steps(trainer, 3)
    assert sum(parameter is head for parameter in synchronised) == 3
    assert head.grad.any()
    assert not torch.equal(head, start)

    trained = head.clone()
    trainer.save_checkpoint(str(tmp_path / "checkpoint.pth"))
    torch.nn.init.zeros_(head)
    trainer.load_checkpoint(str(tmp_path / "checkpoint.pth"))
    assert torch.equal(head, trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configuration": "2d", "structures": [1]}, "slices of volumes.*Use 3d_fullres"),
        ({"configuration": "2d", "kind": PAPER}, f"(?s)needs a shape model.*slices.*{PLAIN}"),
        ({"structures": [1, 3]}, "(?s)for label 3.*needs 4 whole organs.*out of structures"),
        ({"structures": [(1, 7)]}, r"made of the labels \[1, 2, 3\]"),
        ({"structures": [1], "labels": REGIONS}, "among the regions"),
    ],
)
def test_what_cannot_be_modelled_is_refused_before_training(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options).initialize()


@pytest.mark.parametrize("keep_cut", [False, True])
def test_one_labelled_slice_for_each_scan_points_to_completion(build, keep_cut, capsys):
    def one_slice():
        for seed in range(4, 10):
            labels = volume(seed)[1].astype(np.int8)
            labels[:, np.arange(SHAPE[1]) != SHAPE[1] // 2] = LABELS["ignore"]
            yield f"case{seed}", labels

    options = {"_training_labels": one_slice, "fit_options": QUICK_FIT | {"keep_cut": keep_cut}}
    with pytest.raises(ValueError, match=r"partly labelled in 6.*`shapeloss complete`") as error:
        build(PAPER, **options).initialize()
    assert "keep_cut" not in str(error.value)

    capsys.readouterr()
    trainer = build(**options)
    trainer.initialize()
    assert "`shapeloss complete`" in capsys.readouterr().out
    assert not model_files(trainer.output_folder)
