"""Scores of label maps, averaged over the structures and then over each patient's scans."""

import math
from collections import defaultdict
from itertools import groupby

import numpy as np
from torch import Tensor

from benchmarks.datasets import Cases
from benchmarks.partial.tasks import Task
from shapeloss import metrics


def score(task: Task, predicted: Tensor, cases: Cases) -> dict[str, list[float]]:
    """Dice, HD95 and the error in size of `predicted` `(N, *S)`: one value per patient."""
    spacing, rows = task.spacing, defaultdict(list)
    for _, group in groupby(range(len(predicted)), key=cases.names.__getitem__):
        scans = list(group)
        ours, truth = predicted[scans].numpy(), cases.labels[scans, 0].numpy()
        if task.dataset.slice_spacing:
            spacing = (task.dataset.slice_spacing, *task.spacing)
        else:
            ours, truth = ours[0], truth[0]
        rows[cases.patients[scans[0]]] += [
            _compare(ours == label, truth == label, spacing)
            for label in range(1, task.dataset.classes)
            if (truth == label).any()
        ]
    means = np.array([np.mean(row, 0) for row in rows.values()]).round(2)
    return dict(zip(("dice", "hd95", "size"), means.T.tolist(), strict=True))


def _compare(mask: np.ndarray, truth: np.ndarray, spacing: tuple[float, ...]) -> list[float]:
    # An empty prediction is as far off as the image allows; leaving it out would reward it.
    diagonal = math.hypot(*np.multiply(mask.shape, spacing))
    return [
        100 * metrics.dice(mask, truth),
        min(metrics.hd95(mask, truth, spacing=spacing), diagonal),
        100 * (mask.sum() / truth.sum() - 1),
    ]
