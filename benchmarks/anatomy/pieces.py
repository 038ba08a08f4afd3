"""Stray pieces in cine slices whose labels are disturbed by simulated noise."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.anatomy.data import cine_slices, cross_fitted, load
from benchmarks.tables import table
from shapeloss import metrics, signed_distance
from shapeloss.geometry.components import count_topology

STRUCTURES = [1, 2, 3]
METHODS = ("The noisy labels", "Largest pieces", "`refine`")


def run(data: Path, split: str) -> str:
    """Each split takes every fourth slice of its own half of the patients."""
    folds = list(cross_fitted("heart", load(cine_slices, data), structures=STRUCTURES))
    (model, cases), rows = folds[split == "test"], []
    generator = torch.Generator().manual_seed(0)
    for case in cases[::4]:
        masks = torch.stack([case.labels == label for label in range(4)])[None]
        noise = torch.randn(1, 4, *(n // 5 for n in case.labels.shape), generator=generator)
        logits = -3 * torch.tanh(signed_distance(masks, truncate=8) / 2)
        logits += 1.5 * F.interpolate(noise, case.labels.shape, mode="bicubic")
        noisy, truth = logits[0].argmax(0).numpy(), case.labels.numpy()
        largest = sum(label * metrics.largest_component(noisy == label) for label in STRUCTURES)
        refined = model.refine(logits, spacing=case.spacing)[0].argmax(0).numpy()
        rows.append([_measure(labels, truth) for labels in (noisy, largest, refined)])
    strays, dice = np.sum(rows, 0).T
    cells = zip(METHODS, strays.astype(int), (f"{d / len(rows):.1f}" for d in dice), strict=True)
    return table([f"{len(rows)} slices", "Stray pieces", "Dice"], cells)


def _measure(labels: np.ndarray, truth: np.ndarray) -> tuple[int, float]:
    """The pieces beyond the true number, and the mean Dice of the structures that are there."""
    pairs = [(labels == label, truth == label) for label in STRUCTURES]
    strays = sum(max(count_topology(a)[0] - count_topology(b)[0], 0) for a, b in pairs)
    return strays, 100 * np.mean([metrics.dice(a, b) for a, b in pairs if b.any()])
