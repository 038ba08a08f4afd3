"""What `refine` does to correct predictions, and to walls with one gap."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from skimage.measure import euler_number
from torch import Tensor

from benchmarks.anatomy import data as sets
from benchmarks.anatomy.data import Case, cross_fitted, fitted, load
from benchmarks.anatomy.tables import table
from shapeloss import ShapeModel, signed_distance

FORMS = ("Even", "Uneven", "Smooth")
# Each case takes the next size, since `refine` gives the same result at any.
SIZES = (2, 6, 15)
Job = tuple[list[ShapeModel], list[Case], dict[str, Any]]


def run(data: Path, split: str) -> str:
    """Nothing is trained, so every case is used whatever the split."""
    rows, sizes = [], itertools.cycle(SIZES)
    for name, jobs in _jobs(data):
        dice = np.array(
            [
                _survival(models, case, next(sizes), options)
                for models, cases, options in jobs
                for case in cases
            ]
        )
        rows.append(
            [name, len(dice), *(f"{low:.1f}" for low in dice.min(0)), (dice < 98).any(1).sum()]
        )
    header = ["Labels, and model", "Cases", *FORMS, "Cases under 98"]
    return f"{table(header, rows)}\n\n{_walls(data)}"


def _jobs(data: Path) -> Iterator[tuple[str, list[Job]]]:
    kidney, scans = (
        fitted("kidney", load(sets.healthy_kidneys, data)),
        list(map(_thinned, load(sets.kidney_scans, data))),
    )
    for labels in (1, (1, 2)):
        yield (
            f"Kidney scans, one healthy kidney, `labels={labels}`",
            [([kidney], scans, {"labels": labels})],
        )
    folds = cross_fitted("kidney-and-tumour", scans, structures=[1, 2])
    yield "Kidney scans, `structures=[1, 2]`", [([model], cases, {}) for model, cases in folds]
    for name, structures in (("wall", [2]), ("heart", [1, 2, 3])):
        folds = cross_fitted(name, load(sets.cine_slices, data), structures=structures)
        yield f"Cine slices, the {name}", [([model], cases, {}) for model, cases in folds]
    organs = [
        list(cross_fitted(f"organ-{k}", load(sets.abdomens, data), structures=[k], keep_cut=True))
        for k in range(1, 14)
    ]
    yield (
        "Abdominal CT, 13 organs in turn",
        [([m for m, _ in fold], fold[0][1], {}) for fold in zip(*organs, strict=True)],
    )


def _thinned(case: Case) -> Case:
    """Skip voxels until they are 1.2 mm wide or more, for speed."""
    strides = np.ceil(1.2 / np.array(case.spacing)).astype(int)
    labels = case.labels[tuple(slice(None, None, stride) for stride in strides)].contiguous()
    return Case(case.patient, labels, tuple((strides * case.spacing).tolist()))


def _survival(
    models: list[ShapeModel], case: Case, size: int, options: dict[str, Any]
) -> list[float]:
    """The Dice of the worst label, for each form of logits."""
    classes = max(int(case.labels.max()), *(max(model.summary.labels) for model in models), 2) + 1
    masks = torch.stack([case.labels == label for label in range(classes)])
    worst = []
    for form in FORMS:
        logits = _smooth(masks, case) if form == "Smooth" else (2.0 * masks - 1) * size
        if form == "Uneven":  # in a scan, the patient's left organs
            logits[:, : len(case.labels) // 2] *= 0.7
        for model in models:
            logits = model.refine(logits, spacing=case.spacing, **options)
        pairs = classes * case.labels.flatten().int() + logits.max(0).indices.flatten()
        confusion = pairs.bincount(minlength=classes**2).view(classes, classes)
        sizes = (confusion.sum(0) + confusion.sum(1))[1:]
        worst.append((200 * confusion.diagonal()[1:] / sizes)[sizes > 0].min().item())
    return worst


def _smooth(masks: Tensor, case: Case) -> Tensor:
    """Logits that rise over two voxels from each surface, and vary by 15% over 15 mm."""
    steps = [step / min(case.spacing) for step in case.spacing]
    logits = -6 * torch.tanh(signed_distance(masks[None], spacing=steps, truncate=8)[0] / 2)
    knots = [
        max(2, int(n * step / 15)) for n, step in zip(case.labels.shape, case.spacing, strict=True)
    ]
    noise = torch.randn(1, 1, *knots, generator=torch.Generator().manual_seed(0))
    noise = F.interpolate(
        noise, case.labels.shape, mode="bilinear" if len(knots) == 2 else "trilinear"
    )
    return logits * (0.15 * noise[0] / noise.std()).exp()


def _walls(data: Path) -> str:
    """Cut each closed wall by three pixels, at a random angle."""
    rng, counts = np.random.default_rng(0), np.zeros(3, int)
    for model, cases in cross_fitted("wall", load(sets.cine_slices, data), structures=[2]):
        for case in cases:
            wall = (case.labels == 2).numpy()
            if euler_number(wall, 2) != 0:
                continue
            angle = rng.uniform(0, 2 * np.pi)
            y, x = np.indices(wall.shape) - np.argwhere(wall).mean(0)[:, None, None]
            across, along = (
                y * np.cos(angle) - x * np.sin(angle),
                y * np.sin(angle) + x * np.cos(angle),
            )
            cut = case.labels * torch.as_tensor(~(wall & (abs(across) < 1.5) & (along > 0)))
            refined = model.refine(torch.stack([case.labels, cut]), spacing=case.spacing)
            counts += [1, *(euler_number(plane.numpy() == 2, 2) == 0 for plane in refined)]
    walls, kept, mended = counts
    return (
        f"Of {walls} closed walls, {kept} stay closed. Cut by 3 pixels, {mended} are closed again."
    )
