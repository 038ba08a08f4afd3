"""What `refine` does to correct predictions, and to walls with one gap."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from skimage.measure import euler_number
from torch import Tensor
from tqdm import tqdm

from benchmarks.anatomy import data as readers
from benchmarks.anatomy.data import Case, cross_fitted, echo_parts, fitted, load
from benchmarks.anatomy.tables import table
from shapeloss import ShapeModel, signed_distance

FORMS = ("Even", "Uneven", "Smooth", "Blurred")
# Each case takes the next size, since `refine` gives the same result at any.
SIZES = (2, 6, 15)
Job = tuple[list[ShapeModel], list[Case], dict[str, Any]]


def run(data: Path, split: str) -> str:
    """The test split adds three data sets, and gives each case a random field of its own."""
    rows, sizes, sets = [], itertools.cycle(SIZES), development_jobs(data)
    seeds = itertools.repeat(0)
    if split == "test":
        sets, seeds = itertools.chain(sets, held_out_jobs(data)), itertools.count(10_000)
    for name, jobs in sets:
        trials = [(models, case, options) for models, cases, options in jobs for case in cases]
        dice = np.array(
            [
                survival(models, case, next(sizes), next(seeds), options)
                for models, case, options in tqdm(trials, name, leave=False, disable=None)
            ]
        )
        rows.append(
            [name, len(dice), *(f"{low:.1f}" for low in dice.min(0)), (dice < 98).any(1).sum()]
        )
    header = ["Labels, and model", "Cases", *FORMS, "Cases under 98"]
    return f"{table(header, rows)}\n\n{_walls(data)}"


def development_jobs(data: Path) -> Iterator[tuple[str, list[Job]]]:
    """The cases on which the rules of `refine` were developed."""
    kidney = fitted("kidney", load(readers.healthy_kidneys, data))
    scans = list(map(_thinned, load(readers.kidney_scans, data)))
    for labels in (1, (1, 2)):
        yield (
            f"Kidney scans, one healthy kidney, `labels={labels}`",
            [([kidney], scans, {"labels": labels})],
        )
    yield "Kidney scans, `structures=[1, 2]`", _jointly("kidney-and-tumour", scans, [1, 2])
    for name, structures in (("wall", [2]), ("heart", [1, 2, 3])):
        yield (
            f"Cine slices, the {name}",
            _jointly(name, load(readers.cine_slices, data), structures),
        )
    yield "Abdominal CT, 13 organs in turn", _in_turn("organ", load(readers.abdomens, data), 13)


def held_out_jobs(data: Path) -> Iterator[tuple[str, list[Job]]]:
    """Cases that had no part in that."""
    echo = echo_parts(data)
    model = fitted("echo-moments", echo["masks"], structures=[1, 2, 3])
    yield "Held out: echo frames, the heart", [([model], echo["test"], {})]
    cases = load(readers.hippocampi, data)
    yield "Held out: hippocampi, both parts", _jointly("hippocampus", cases, [1, 2])
    cases = load(readers.mri_abdomens, data)
    yield "Held out: abdominal MRI, 4 organs in turn", _in_turn("mri-organ", cases, 4)


def _jointly(name: str, cases: list[Case], structures: list[int]) -> list[Job]:
    return [([model], own, {}) for model, own in cross_fitted(name, cases, structures=structures)]


def _in_turn(name: str, cases: list[Case], organs: int) -> list[Job]:
    folds = [
        list(cross_fitted(f"{name}-{label}", cases, structures=[label], keep_cut=True))
        for label in range(1, organs + 1)
    ]
    return [([model for model, _ in fold], fold[0][1], {}) for fold in zip(*folds, strict=True)]


def _thinned(case: Case) -> Case:
    """Skip voxels until they are 1.2 mm wide or more, for speed."""
    strides = np.ceil(1.2 / np.array(case.spacing)).astype(int)
    labels = case.labels[tuple(slice(None, None, stride) for stride in strides)].contiguous()
    return Case(case.patient, labels, tuple((strides * case.spacing).tolist()))


def survival(
    models: list[ShapeModel], case: Case, size: int, seed: int, options: dict[str, Any]
) -> list[float]:
    """The Dice of the worst label, for each form of logits."""
    classes = max(int(case.labels.max()), *(max(model.summary.labels) for model in models), 2) + 1
    masks = torch.stack([case.labels == label for label in range(classes)])
    worst = []
    for logits in _forms(masks, case, size, seed):
        for model in models:
            logits = model.refine(logits, spacing=case.spacing, **options)
        pairs = classes * case.labels.flatten().int() + logits.max(0).indices.flatten()
        confusion = pairs.bincount(minlength=classes**2).view(classes, classes)
        sizes = (confusion.sum(0) + confusion.sum(1))[1:]
        worst.append((200 * confusion.diagonal()[1:] / sizes)[sizes > 0].min().item())
    return worst


def _forms(masks: Tensor, case: Case, size: int, seed: int) -> Iterator[Tensor]:
    """The logits of each of `FORMS`."""
    logits = (2.0 * masks - 1) * size
    yield logits
    logits[:, : len(case.labels) // 2] *= 0.7  # in a scan, the patient's left organs
    yield logits
    steps, field = np.divide(case.spacing, min(case.spacing)), _random_field(case, seed)
    yield -6 * torch.tanh(signed_distance(masks[None], spacing=steps, truncate=8)[0] / 2) * field
    blurred = torch.from_numpy(ndimage.gaussian_filter(masks.float(), [0, *1 / steps], truncate=3))
    # Where the blur would wipe out a thin part, the true label still wins, but barely.
    blurred = torch.where(masks, blurred.amax(0) + 0.01, blurred)
    yield size * (2 * blurred - 1) * field


def _random_field(case: Case, seed: int) -> Tensor:
    """Factors `(1, *S)` that vary by 15% over 15 mm."""
    knots = [
        max(2, int(n * step / 15)) for n, step in zip(case.labels.shape, case.spacing, strict=True)
    ]
    noise = torch.randn(1, 1, *knots, generator=torch.Generator().manual_seed(seed))
    noise = F.interpolate(
        noise, case.labels.shape, mode="bilinear" if len(knots) == 2 else "trilinear"
    )
    return (0.15 * noise[0] / noise.std()).exp()


def _walls(data: Path) -> str:
    """Cut each closed wall by three pixels, at a random angle."""
    rng, counts = np.random.default_rng(0), np.zeros(3, int)
    for model, cases in cross_fitted("wall", load(readers.cine_slices, data), structures=[2]):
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
