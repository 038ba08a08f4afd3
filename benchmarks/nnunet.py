"""A short training of nnU-Net on hippocampi, stock and with both trainers, by its own commands.

    python -m benchmarks.nnunet --data FOLDER

The folder holds `hippocampus/` in the layout of the Medical Segmentation Decathlon.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.training.nnUNetTrainer.variants.optimizer.nnUNetTrainerAdam import nnUNetTrainerAdam

from shapeloss.integrations.nnunet.trainer import (
    nnUNetTrainerShapeLoss,
    nnUNetTrainerShapeLossPaper,
)

DATASET, CONFIGURATION, ENDING = "Dataset001_Hippocampus", "3d_fullres", ".nii.gz"
LABELS = {"background": 0, "anterior": 1, "posterior": 2}
CASES, EPOCHS, STEPS, STN_STEPS = 30, 4, 100, 200
# In the environment, it makes a training stop half-way, with this exit status.
INTERRUPT, INTERRUPTED = "BENCHMARK_INTERRUPT", 3
SEED = "BENCHMARK_SEED"  # likewise, since nnU-Net's command builds the trainer


class Stock(nnUNetTrainerAdam):
    """A short schedule, with the same first weights and batches for every trainer.

    It uses nnU-Net's variant with AdamW, since its SGD finds next to nothing in so few steps.
    """

    def initialize(self) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(int(os.environ[SEED]))
        self.num_epochs, self.save_every = EPOCHS, EPOCHS // 2
        self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = STEPS, 2
        super().initialize()

    def on_train_epoch_start(self) -> None:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(int(os.environ[SEED]) * EPOCHS + self.current_epoch)
        super().on_train_epoch_start()

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        start = time.process_time()
        return super().train_step(batch) | {"seconds": time.process_time() - start}

    def on_train_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        coverage = self.loss.shape.coverage() if isinstance(self, nnUNetTrainerShapeLoss) else {}
        record = {"seconds": [output["seconds"] for output in outputs], "coverage": coverage}
        Path(self.output_folder, f"epoch_{self.current_epoch}.json").write_text(json.dumps(record))
        super().on_train_epoch_end(outputs)

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        if INTERRUPT in os.environ and self.current_epoch == self.save_every:
            raise SystemExit(INTERRUPTED)


class Shape(Stock, nnUNetTrainerShapeLoss):
    fit_options = {"stn_steps": STN_STEPS}  # noqa: RUF012


class Paper(Shape, nnUNetTrainerShapeLossPaper):
    pass


def run(command: str, *paths: Path | str, status: int = 0, **variables: str) -> None:
    """One of nnU-Net's commands. Its output shows only if it fails."""
    program, *arguments = command.split()
    done = subprocess.run(
        [Path(sysconfig.get_path("scripts"), program), *arguments, *paths],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode != status:
        raise SystemExit(f"{done.stdout}{done.stderr}\n{command} ended with {done.returncode}.")


def split(source: Path) -> dict[str, list[str]]:
    """Every third person is held out, and one more serves nnU-Net's own validation."""
    people: dict[int, list[str]] = {}
    for path in sorted((source / "labelsTr").glob(f"hippocampus_*{ENDING}"))[:CASES]:
        case = path.name.removesuffix(ENDING)
        people.setdefault((int(case.rpartition("_")[2]) + 1) // 2, []).append(case)
    if not people:
        raise SystemExit(f"{source} holds no labelsTr/hippocampus_*{ENDING}. Check --data.")
    parts: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for index, cases in enumerate(people.values()):
        parts["val" if index == 0 else "test" if index % 3 == 2 else "train"] += cases
    return parts


def convert(source: Path, raw: Path, parts: dict[str, list[str]]) -> None:
    """From the Decathlon's layout to nnU-Net's. The held-out cases take no part in the plans."""
    kinds = [("images", "_0000", SimpleITK.sitkFloat32), ("labels", "", SimpleITK.sitkUInt8)]
    for part, cases in parts.items():
        for kind, channel, pixels in kinds:
            folder = raw / f"{kind}{'Ts' if part == 'test' else 'Tr'}"
            folder.mkdir(parents=True, exist_ok=True)
            for case in cases:
                image = SimpleITK.ReadImage(source / f"{kind}Tr" / f"{case}{ENDING}", pixels)
                SimpleITK.WriteImage(image, folder / f"{case}{channel}{ENDING}")
    about = {"channel_names": {0: "MRI"}, "labels": LABELS, "file_ending": ENDING}
    about["numTraining"] = len(parts["train"] + parts["val"])
    (raw / "dataset.json").write_text(json.dumps(about))


def plan(folder: Path, parts: dict[str, list[str]]) -> dict[str, Any]:
    """nnU-Net's plans, with voxels, a network and batches that one core can train."""
    command = f"nnUNetv2_plan_and_preprocess -d 1 -c {CONFIGURATION} -np 1 -npfp 1"
    run(f"{command} -overwrite_target_spacing 2 2 2", nnUNet_n_proc_DA="1")
    plans = json.loads((folder / "nnUNetPlans.json").read_text())
    configuration = plans["configurations"][CONFIGURATION]
    network = configuration["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [width // 4 for width in network["features_per_stage"]]
    configuration["batch_size"] = 2
    (folder / "nnUNetPlans.json").write_text(json.dumps(plans))
    (folder / "splits_final.json").write_text(json.dumps([{p: parts[p] for p in ("train", "val")}]))
    return plans


def train_and_predict(name: str, images: Path, predictions: Path) -> None:
    train = f"nnUNetv2_train 1 {CONFIGURATION} 0 -tr {name} -device cpu"
    run(train, status=INTERRUPTED, **{INTERRUPT: "1"})
    run(f"{train} --c")
    predict = f"nnUNetv2_predict -d 1 -c {CONFIGURATION} -f 0 -tr {name} -device cpu"
    run(f"{predict} -npp 0 -nps 0 --disable_tta", "-i", images, "-o", predictions)


def masks_of(labels: np.ndarray) -> np.ndarray:
    return np.stack([labels == label for label in LABELS.values() if label])


def dice(found: np.ndarray, labels: np.ndarray) -> float:
    """In per cent, of a mask for each label, as a mean over the labels."""
    pairs = zip(found, masks_of(labels), strict=True)
    return 100 * np.mean([2 * (p & y).sum() / (p.sum() + y.sum()) for p, y in pairs])


def prediction_dice(raw: Path, predictions: Path, case: str) -> float:
    found, labels = (
        SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(folder / f"{case}{ENDING}"))
        for folder in (predictions, raw / "labelsTs")
    )
    return dice(masks_of(found), labels)


@torch.no_grad()
def head_dice(raw: Path, plans: dict[str, Any], cases: list[str]) -> np.ndarray:
    """Each case's, of the second head's zero level and of the logits, in the plans' voxels."""
    about = json.loads((raw / "dataset.json").read_text())
    trainer = Paper(
        plans | {"continue_training": True}, CONFIGURATION, 0, about, torch.device("cpu")
    )
    trainer.load_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    configuration, scores = trainer.configuration_manager, []
    stride = np.prod(configuration.pool_op_kernel_sizes, 0)
    for case in cases:
        image, labels, _ = configuration.preprocessor_class(verbose=False).run_case(
            [f"{raw}/imagesTs/{case}_0000{ENDING}"],
            f"{raw}/labelsTs/{case}{ENDING}",
            trainer.plans_manager,
            configuration,
            about,
        )
        padded, inner = pad_nd_image(
            image, configuration.patch_size, return_slicer=True, shape_must_be_divisible_by=stride
        )
        logits, sdm = trainer.network.train()(torch.from_numpy(padded)[None])
        masks = sdm[0].numpy() < 0, masks_of(logits[0][0].argmax(0).numpy())
        scores.append([dice(own[:, *inner[1:]], labels[0]) for own in masks])
    return np.transpose(scores)


def spread(scores: list[float] | np.ndarray) -> str:
    return f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"


def describe_training(fold: Path) -> str:
    epochs = [json.loads((fold / f"epoch_{n}.json").read_text()) for n in range(EPOCHS)]
    seconds = np.median([epoch["seconds"] for epoch in epochs])
    whole = [
        f"{name} {np.mean([epoch['coverage'][name] for epoch in epochs]):.0%}"
        for name in epochs[0]["coverage"]
        if name.endswith("whole")
    ]
    return f"{seconds:.3f} s a step, coverage {', '.join(whole) or 'none'}"


def compare(source: Path, work: Path) -> None:
    os.environ |= {f"nnUNet_{n}": str(work / n) for n in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1", "OMP_NUM_THREADS": "1"}
    os.environ |= {"nnUNet_extTrainer": str(work / "trainers")}
    roots = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, roots))
    (work / "trainers").mkdir(parents=True, exist_ok=True)
    (work / "trainers/short.py").write_text("from benchmarks.nnunet import Paper, Shape, Stock\n")

    raw, parts = work / "raw" / DATASET, split(source)
    convert(source, raw, parts)
    plans = plan(work / "preprocessed" / DATASET, parts)
    patch = plans["configurations"][CONFIGURATION]["patch_size"]
    print(f"Cases: { {part: len(cases) for part, cases in parts.items()} }, patch: {patch}")
    for name in ("Paper", "Shape", "Stock"):
        train_and_predict(name, raw / "imagesTs", work / name)
        scores = [prediction_dice(raw, work / name, case) for case in parts["test"]]
        fold = work / "results" / DATASET / f"{name}__nnUNetPlans__{CONFIGURATION}/fold_0"
        print(f"{name}: Dice {spread(scores)}, {describe_training(fold)}", flush=True)
    with contextlib.redirect_stdout(None):  # nnU-Net's greeting
        head, logits = head_dice(raw, plans, parts["test"])
    print(
        f"Paper, in the plans' voxels: second head's Dice {spread(head)}, logits' {spread(logits)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds hippocampus/")
    parser.add_argument("--work", type=Path, help="keep nnU-Net's folders and logs here")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights and the batches")
    arguments = parser.parse_args()
    os.environ[SEED] = str(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.data / "hippocampus", (arguments.work or Path(scratch)).resolve())


if __name__ == "__main__":
    main()
