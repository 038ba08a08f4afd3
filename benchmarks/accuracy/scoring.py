"""Scores with one value for each patient, since a patient's scans are not independent."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from benchmarks.accuracy.tasks import Task
from benchmarks.datasets import Cases
from shapeloss import metrics

Rows = Iterator[tuple[str, dict[str, float]]]
"""Measurements, each with its patient."""


def score(task: Task, logits: Tensor, cases: Cases) -> dict[str, list[float]]:
    """Each metric's mean for each patient, in the order of their names."""
    values = defaultdict(lambda: defaultdict(list))
    rows = _lesions(logits, cases) if task.setup.lesions else _structures(task, logits, cases)
    for patient, row in rows:
        for metric, value in row.items():
            values[metric][patient].append(value)
    return {
        metric: np.round([np.mean(own[patient]) for patient in sorted(own)], 2).tolist()
        for metric, own in values.items()
    }


def _structures(task: Task, logits: Tensor, cases: Cases) -> Rows:
    """A row for each structure that a scan shows. Slices are put together into volumes."""
    predicted, labels = logits.max(1).indices.numpy(), cases.labels[:, 0].numpy()
    classes, gap = logits.shape[1], task.dataset.slice_spacing
    spacing = (gap, *task.spacing) if gap else task.spacing
    for _, group in groupby(range(len(labels)), key=cases.names.__getitem__):
        scans = list(group)
        ours, truth = (maps[scans if gap else scans[0]] for maps in (predicted, labels))
        for label in range(1, classes):
            if (truth == label).any():
                row = _compare(ours == label, truth == label, spacing)
                own = {f"dice {label}": row["dice"]} if classes > 2 else {}
                yield cases.patients[scans[0]], row | own


def _lesions(logits: Tensor, cases: Cases) -> Rows:
    """One Otsu threshold for each patient, then Dice in the central sixth and in the whole scan."""
    width = logits.shape[-1]
    regions = {"centre": slice(round(5 / 12 * width), round(7 / 12 * width)), "whole": slice(None)}
    for patient in dict.fromkeys(cases.patients):
        scans = np.array(cases.patients) == patient
        mask, truth = metrics.otsu_mask(logits[scans].softmax(1)[:, 1]), cases.labels[scans, 0]
        dice = {k: 100 * metrics.dice(mask[..., x], truth[..., x]) for k, x in regions.items()}
        yield patient, dice


def _compare(mask: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> dict[str, float]:
    """Dice and HD95, the same of the largest piece, and the error in size in percent."""
    # An empty prediction is as far off as the image allows; leaving it out would reward it.
    diagonal = math.hypot(*np.multiply(mask.shape, spacing))

    def measure(mask: np.ndarray) -> dict[str, float]:
        hd95 = metrics.hd95(mask, truth, spacing=spacing)
        return {"dice": 100 * metrics.dice(mask, truth), "hd95": min(hd95, diagonal)}

    whole, piece = measure(mask), metrics.largest_component(mask)
    largest = whole if (piece == mask).all() else measure(piece)
    size = 100 * (mask.sum() / truth.sum() - 1)
    return whole | {f"largest {name}": value for name, value in largest.items()} | {"size": size}
