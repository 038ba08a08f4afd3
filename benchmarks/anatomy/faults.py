"""How well `score` tells planted faults from clean labels."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage, stats

from benchmarks.anatomy import data as sets
from benchmarks.anatomy.data import Case, cross_fitted, echo_parts, fitted, load
from benchmarks.tables import table
from shapeloss import ShapeModel
from shapeloss.geometry.components import bounding_box, find_pieces

FAULTS = ("Missing", "Doubled", "Blob", "Skipped slice", "Swapped labels", "Wrong spacing")


def run(data: Path, split: str) -> str:
    """The validation split has the first half of the 3D scans, and the test split all of them."""
    parts, count = echo_parts(data), 1 if split == "validation" else 2
    kidneys = list(cross_fitted("kidney-pair", load(sets.kidney_scans, data), structures=[1]))
    echo = fitted("echo-moments", parts["masks"], structures=[1, 2, 3])
    rows = [_row("Kidney scans", kidneys[:count]), _row("Echo frames", [(echo, parts[split])])]
    header = ["Labels", "Cases", *FAULTS, "Clean, but over `threshold`"]
    return f"{table(header, rows)}\n\n{_sides(data, count)}"


def auroc(clean: Iterable[float], faulty: Iterable[float]) -> float:
    """The chance that a faulty case scores above a clean one."""
    clean, faulty = list(clean), list(faulty)
    return stats.mannwhitneyu(faulty, clean).statistic / (len(clean) * len(faulty))


def _row(name: str, folds: list[tuple[ShapeModel, list[Case]]]) -> list[object]:
    rng, rows, alarms = np.random.default_rng(0), [], 0
    for model, cases in folds:
        for case in cases:
            variants = _planted(case.labels.numpy(), np.array(case.spacing), rng)
            rows.append(
                [model.score(torch.as_tensor(v), spacing=steps).item() for v, steps in variants]
            )
            alarms += rows[-1][0] > model.threshold
    clean, *faulty = np.array(rows).T
    return [name, len(clean), *(f"{auroc(clean, scores):.3f}" for scores in faulty), alarms]


def _planted(labels: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> Iterator[tuple]:
    """The clean labels, then each of `FAULTS`. Slices are axial in 3D, and rows in 2D."""
    yield labels, spacing
    pieces, axis = find_pieces(labels > 0), 2 if labels.ndim == 3 else 0
    organ = pieces.mask([rng.choice(np.argsort(-pieces.sizes)[: labels.ndim - 1])])
    # One of two kidneys, or one of the heart's three structures.
    yield labels * ~(organ if labels.ndim == 3 else labels == rng.integers(1, 4)), spacing

    box = bounding_box(organ)
    copy = np.pad((labels * organ)[box[0]], [(5, 5)] + [(0, 0)] * (labels.ndim - 1))
    yield np.concatenate([labels, copy]), spacing

    # A ball of 2% to 10% of the organ's volume, anywhere that it touches nothing.
    volume = (
        rng.uniform(0.02, 0.1)
        * (organ & ((labels == 1) | (labels.ndim == 2))).sum()
        * spacing.prod()
    )
    radius = (volume / (np.pi if labels.ndim == 2 else 4 / 3 * np.pi)) ** (1 / labels.ndim)
    reach = (radius / spacing).astype(int) + 2
    offsets = np.moveaxis(np.indices(2 * reach + 1), 0, -1) - reach
    ball, blob = np.linalg.norm(offsets * spacing, axis=-1) < radius, labels.copy()
    while True:
        corner = rng.integers(0, np.array(labels.shape) - ball.shape)
        place = blob[tuple(map(slice, corner, corner + ball.shape))]
        if not place[ndimage.binary_dilation(ball, np.ones((3,) * ball.ndim))].any():
            place[ball] = 1
            break
    yield blob, spacing

    skipped, span = labels.copy(), bounding_box(organ & (labels == 1))[axis]
    np.moveaxis(skipped, axis, 0)[rng.integers(span.start + 1, span.stop - 1)] = 0
    yield skipped, spacing

    order = np.arange(max(labels.max(), 2) + 1, dtype=labels.dtype)
    pair = rng.choice(order[1:], 2, replace=False)
    order[pair] = pair[::-1]
    yield order[labels], spacing

    yield labels, spacing * np.where(np.arange(labels.ndim) == axis, rng.choice([0.5, 2]), 1)


def _sides(data: Path, count: int) -> str:
    """Swap the two kidneys of the abdominal CT, labels 2 and 3."""
    rows = []
    folds = cross_fitted("organ-2", load(sets.abdomens, data), structures=[2], keep_cut=True)
    for model, cases in list(folds)[:count]:
        for case in cases:
            options = {"spacing": case.spacing, "check_position": True}
            rows.append([model.score(case.labels, labels=k, **options).item() for k in (2, 3)])
    area = auroc(*zip(*rows, strict=True))
    return f"Left for right kidney in {len(rows)} CT scans, with `check_position`: {area:.3f}."
