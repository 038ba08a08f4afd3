"""Scores for each case, always of the whole foreground."""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from benchmarks.accuracy.tasks import Cases, Task
from shapeloss import metrics
from shapeloss._utils.logits import log_odds


def foreground_odds(logits: Tensor) -> Tensor:
    """The log-odds `(N, 1, *S)` of any class but the background."""
    return log_odds(logits, range(1, logits.shape[1]))


def score(task: Task, logits: Tensor, cases: Cases) -> dict[str, list]:
    """One list for each metric, and one of `"patients"`. Dice is in percent."""
    odds, truths = foreground_odds(logits)[:, 0].cpu(), cases.labels[:, 0].numpy() > 0
    rows = []
    if spacing := task.dataset.volume_spacing:
        for patient, group in groupby(range(len(odds)), key=cases.patients.__getitem__):
            slices = list(group)
            mask = metrics.otsu_mask(odds[slices].sigmoid())
            rows.append({"patients": patient} | _by_region(mask, truths[slices], spacing))
    else:
        for patient, mask, truth in zip(cases.patients, odds.numpy() > 0, truths, strict=True):
            rows.append({"patients": patient} | _by_surface(mask, truth, task.spacing))
    return {name: [row[name] for row in rows] for name in rows[0]}


def means(scores: dict[str, list]) -> dict[str, float]:
    """Each metric's mean over the cases."""
    return {
        name: round(float(np.mean(row)), 2) for name, row in scores.items() if name != "patients"
    }


def _by_surface(mask: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> dict[str, float]:
    distances = metrics.surface_distances(mask, truth, spacing=spacing)
    # An empty prediction is as far off as the image allows; leaving it out would reward it.
    diagonal = math.hypot(*np.multiply(mask.shape, spacing))
    return {
        "dice": round(100 * metrics.dice(mask, truth), 2),
        "hd95": round(min(distances.hd95, diagonal), 2),
        "surface": round(min(distances.mean, diagonal), 3),
        "strays": metrics.stray_components(mask, truth),
    }


def _by_region(mask: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> dict[str, float]:
    regions = metrics.etdrs_regions(truth.shape, spacing=spacing)
    dice = metrics.regional_dice(mask, truth, regions)
    return {
        name: round(100 * value, 2) for name, value in ({"dice": dice.pop("full")} | dice).items()
    }
