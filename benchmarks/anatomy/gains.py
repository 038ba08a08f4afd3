"""What `refine` gains on trained networks, and how well `score` predicts their Dice."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage, stats
from torch import Tensor

import benchmarks.accuracy.arms  # noqa: F401 (registers them)
from benchmarks.accuracy.registry import get_arm
from benchmarks.accuracy.tasks import load_task
from benchmarks.accuracy.training import arm_logits
from benchmarks.anatomy.data import Case, fitted
from benchmarks.anatomy.networks import echo_logits, labelled_frames
from benchmarks.anatomy.tables import table
from benchmarks.datasets import ECHO
from benchmarks.differences import paired_difference
from shapeloss import ShapeModel, metrics

SEEDS = (0, 1, 2)
TASKS = ("echo-10", "hippocampus-8", "kidney-10", "heads-20")
LARGEST = "Largest pieces"


class Trial(NamedTuple):
    """One network's predictions, with shape models by the name of their masks."""

    patients: list[str]
    logits: Tensor
    truth: np.ndarray
    structures: list[tuple[int, ...]]
    spacing: tuple[float, ...]
    models: dict[str, ShapeModel]


def run(data: Path, split: str) -> str:
    gains, ranks = [], []
    for task in TASKS:
        scores, correlations = defaultdict(list), []
        for seed in SEEDS:
            trial = load_trial(task, data, split, seed)
            for arm, labels in _arms(trial):
                scores[arm].append(measure(labels, trial))
            correlations.append(_correlations(trial, scores["The network"][-1][:, 0]))
        by_patient = {
            arm: _by_patient(np.array(rows), trial.patients) for arm, rows in scores.items()
        }
        gains += [
            [task, arm, *_cells(rows, by_patient[LARGEST])] for arm, rows in by_patient.items()
        ]
        ranks.append([task, *(f"{value:.2f}" for value in np.mean(correlations, 0))])
    return "\n\n".join(
        [
            table(["Task", "Arm", "Dice", "HD95", "Right topology"], gains, 2),
            table(["Task", "`score`", "The network's confidence", "Both"], ranks),
        ]
    )


def load_trial(task: str, data: Path, split: str, seed: int) -> Trial:
    if task == "echo-10":
        parts = ECHO.load(data)
        cases, logits = getattr(parts, split), echo_logits(parts, seed, split)
        spacing, structures = (1.0, 1.0), [(1,), (2,), (3,)]
        masks = {
            f"own-{seed}": labelled_frames(parts, seed).labels[:, 0],
            "other": parts.masks.labels[:, 0],
        }
    else:
        dense = load_task(task, data)
        cases, spacing = getattr(dense, split), dense.spacing
        logits = arm_logits(dense, get_arm("dice-ce"), seed, cases.images)
        structures = [tuple(range(1, dense.dataset.classes))]
        masks = {"own": dense.labelled_masks, "other": dense.other_masks}
    models = {
        name.partition("-")[0]: fitted(
            f"{task}_{name}", [Case("", mask, spacing) for mask in maps], structures=structures
        )
        for name, maps in masks.items()
    }
    return Trial(cases.patients, logits, cases.labels[:, 0].numpy(), structures, spacing, models)


def measure(predictions: np.ndarray, trial: Trial) -> np.ndarray:
    """Per case: the mean Dice and HD95 of the structures, and whether each is one solid piece."""
    diagonal = math.hypot(*np.multiply(trial.truth.shape[1:], trial.spacing))
    rows = []
    for labels, truth in zip(predictions, trial.truth, strict=True):
        pairs = [(np.isin(labels, s), np.isin(truth, s)) for s in trial.structures]
        dice = np.mean([100 * metrics.dice(*pair) for pair in pairs])
        # An empty prediction is as far off as the image allows.
        hd95 = np.mean(
            [min(metrics.hd95(*pair, spacing=trial.spacing), diagonal) for pair in pairs]
        )
        rows.append([dice, hd95, 100 * all(_is_solid(mask) for mask, _ in pairs)])
    return np.array(rows)


def _arms(trial: Trial) -> Iterator[tuple[str, np.ndarray]]:
    labels = trial.logits.argmax(1)
    yield "The network", labels.numpy()
    yield LARGEST, np.array([_largest(case, trial.structures) for case in labels.numpy()])
    options = {"spacing": trial.spacing}
    yield "`refine` on labels", trial.models["own"].refine(labels, **options).numpy()
    for name, model in trial.models.items():
        yield f"`refine`, {name} masks", model.refine(trial.logits, **options).argmax(1).numpy()


def _largest(labels: np.ndarray, structures: list[tuple[int, ...]]) -> np.ndarray:
    return labels * np.any([metrics.largest_component(np.isin(labels, s)) for s in structures], 0)


def _is_solid(mask: np.ndarray) -> bool:
    pieces = ndimage.label(mask, np.ones((3,) * mask.ndim))[1]
    return pieces == 1 and (ndimage.binary_fill_holes(mask) == mask).all()


def _correlations(trial: Trial, dice: np.ndarray) -> list[float]:
    """Spearman's with the Dice. Confidence is the Dice that the probabilities themselves expect."""
    labels, probabilities = trial.logits.argmax(1), trial.logits.softmax(1)
    plausible = -trial.models["own"].score(labels, spacing=trial.spacing).numpy()
    confident = 0
    for structure in trial.structures:
        soft = probabilities[:, structure].sum(1).flatten(1)
        hard = torch.isin(labels, torch.tensor(structure)).flatten(1)
        confident += (2 * (soft * hard).sum(1) / (soft.sum(1) + hard.sum(1))).numpy()
    both = stats.rankdata(plausible) + stats.rankdata(confident)
    return [stats.spearmanr(guess, dice).statistic for guess in (plausible, confident, both)]


def _by_patient(scores: np.ndarray, patients: list[str]) -> np.ndarray:
    """From `(seeds, cases, metrics)` to `(metrics, seeds, patients)`."""
    owners = np.array(patients)
    return np.stack([scores[:, owners == name].mean(1).T for name in np.unique(owners)], 2)


def _cells(scores: np.ndarray, baseline: np.ndarray) -> Iterator[str]:
    for own, other in zip(scores[:2], baseline[:2], strict=True):
        change = paired_difference(own - other)
        yield f"{own.mean():.2f}" + f" ({change.mean:+.2f} ± {change.margin:.2f})" * (
            scores is not baseline
        )
    yield f"{scores[2].mean():.1f}%"
