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

from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import arm_logits
from benchmarks.anatomy.data import Case, fitted
from benchmarks.differences import paired_difference
from benchmarks.tables import table
from shapeloss import ShapeModel, metrics

SEEDS = range(5)
TASKS = ("echo-10", "echo-10-residual", "echo-400", "hippocampus-8", "hippocampus-8-residual")
LARGEST = "Largest pieces"
# A case is clearly better or worse from this change of its Dice on.
CLEAR = 2
# What a tuned threshold may add to the background's logit: thresholds from 0.001 to 0.95.
SHIFTS = np.arange(-7, 3.1, 1.0)


class Trial(NamedTuple):
    """One network's predictions, and the shape model of the masks that it was trained on."""

    patients: list[str]
    logits: Tensor
    truth: np.ndarray
    structures: range
    spacing: tuple[float, ...]
    model: ShapeModel


def run(data: Path, split: str) -> str:
    gains, changes, ranks = [], [], []
    for task in (Task(name, data) for name in TASKS):
        scores, correlations = defaultdict(list), []
        for seed in SEEDS:
            trial, shift = (
                load_trial(task, split, seed),
                _tune(load_trial(task, "validation", seed)),
            )
            more = task.setup.labelled and _model_of_more_masks(task)
            for method, labels in _methods(trial, shift, more):
                scores[method].append(measure(labels, trial))
            correlations.append(_correlations(trial, scores["The network"][-1][:, 0]))
        means = {name: _by_patient(np.array(rows), trial.patients) for name, rows in scores.items()}
        gains += [[task.name, name, *_cells(rows, means[LARGEST])] for name, rows in means.items()]
        change = np.subtract(scores["`refine`"], scores["The network"])[..., 0]
        shares = (100 * np.mean(sign * change > CLEAR) for sign in (1, -1))
        changes.append([task.name, *(f"{share:.1f}%" for share in shares), f"{change.min():.1f}"])
        ranks.append([task.name, *(f"{value:.2f}" for value in np.mean(correlations, 0))])
    return "\n\n".join(
        [
            table(["Task", "Method", "Dice", "HD95", "Right topology"], gains, 2),
            table(["Task", "Clearly better", "Clearly worse", "Worst change"], changes),
            table(["Task", "`score`", "The network's confidence", "Both"], ranks),
        ]
    )


def load_trial(task: Task, split: str, seed: int) -> Trial:
    cases, structures = getattr(task.parts, split), range(1, task.dataset.classes)
    logits, truth = arm_logits(task, "dice-ce", seed, cases.images), cases.labels[:, 0].numpy()
    model = task.shape_model(seed, "moments")
    return Trial(cases.patients, logits, truth, structures, task.spacing, model)


def measure(predictions: np.ndarray, trial: Trial) -> np.ndarray:
    """Per case: the mean Dice and HD95 of the structures, and whether each is one solid piece."""
    diagonal = math.hypot(*np.multiply(trial.truth.shape[1:], trial.spacing))
    rows = []
    for labels, truth in zip(predictions, trial.truth, strict=True):
        pairs = [(labels == label, truth == label) for label in trial.structures]
        dice = np.mean([100 * metrics.dice(*pair) for pair in pairs])
        # An empty prediction is as far off as the image allows.
        hd95 = np.mean(
            [min(metrics.hd95(*pair, spacing=trial.spacing), diagonal) for pair in pairs]
        )
        rows.append([dice, hd95, 100 * all(_is_solid(mask) for mask, _ in pairs)])
    return np.array(rows)


def _methods(
    trial: Trial, shift: float, more: ShapeModel | None
) -> Iterator[tuple[str, np.ndarray]]:
    labels, largest = trial.logits.max(1).indices, largest_pieces(trial, 0)
    yield "The network", labels.numpy()
    yield LARGEST, largest
    yield "Largest pieces, holes filled", np.array([_filled(c, trial.structures) for c in largest])
    yield "Tuned threshold, largest pieces", largest_pieces(trial, shift)
    yield "`refine` on labels", trial.model.refine(labels).numpy()
    yield "`refine`", trial.model.refine(trial.logits).max(1).indices.numpy()
    if more:
        name = f"`refine`, a model of {len(more.summary.names)} masks"
        yield name, more.refine(trial.logits).max(1).indices.numpy()


def _model_of_more_masks(task: Task) -> ShapeModel:
    """Of the patients that lend their masks."""
    cases = [Case("", labels[0], task.spacing) for labels in task.parts.masks.labels]
    structures = range(1, task.dataset.classes)
    return fitted(f"lent-{task.dataset.scans.__name__}", cases, structures=structures)


def _tune(trial: Trial) -> float:
    """The shift with the best mean Dice after keeping the largest pieces, from coarse to fine."""

    def dice(shift: float) -> float:
        pairs = list(zip(largest_pieces(trial, shift), trial.truth, strict=True))
        return np.mean([metrics.dice(a == k, b == k) for a, b in pairs for k in trial.structures])

    coarse = max(SHIFTS, key=dice)
    return max((coarse - 0.5, coarse, coarse + 0.5), key=dice)


def largest_pieces(trial: Trial, shift: float) -> np.ndarray:
    cases = torch.cat([trial.logits[:, :1] + shift, trial.logits[:, 1:]], 1).max(1).indices.numpy()
    return np.array(
        [sum(k * metrics.largest_component(case == k) for k in trial.structures) for case in cases]
    )


def _filled(labels: np.ndarray, structures: range) -> np.ndarray:
    for label in structures:
        labels = np.where(ndimage.binary_fill_holes(labels == label), label, labels)
    return labels


def _is_solid(mask: np.ndarray) -> bool:
    pieces = ndimage.label(mask, np.ones((3,) * mask.ndim))[1]
    return pieces == 1 and (ndimage.binary_fill_holes(mask) == mask).all()


def _correlations(trial: Trial, dice: np.ndarray) -> list[float]:
    """Spearman's with the Dice. Confidence is the Dice that the probabilities themselves expect."""
    labels, probabilities = trial.logits.max(1).indices, trial.logits.softmax(1)
    plausible = -trial.model.score(labels, spacing=trial.spacing).numpy()
    confident = 0
    for label in trial.structures:
        soft, hard = probabilities[:, label].flatten(1), (labels == label).flatten(1)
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
