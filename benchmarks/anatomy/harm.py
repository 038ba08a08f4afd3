"""What `refine` does to correct predictions, and to walls with one gap."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from skimage.measure import euler_number
from torch import Tensor
from tqdm import tqdm

from benchmarks.accuracy.tasks import Task
from benchmarks.anatomy import data as readers
from benchmarks.anatomy.data import Case, cross_fitted, echo_parts, fitted, load
from benchmarks.anatomy.forms import FORMS, Forms
from benchmarks.tables import table
from shapeloss import ShapeModel
from shapeloss.geometry.components import bounding_box

# Each case takes the next size. It sets how soft the members of an average are.
SIZES = (2, 6, 15)
# A volume takes even logits, and this many of the other forms in turn.
_FORMS_PER_VOLUME = 3
Job = tuple[list[ShapeModel], list[Case], dict[str, Any]]


def run(data: Path, split: str) -> str:
    """The test split adds three data sets, and draws the forms of every case anew."""
    rows, sets, seeds = [], development_jobs(data, split), itertools.count()
    if split == "test":
        sets, seeds = itertools.chain(sets, held_out_jobs(data)), itertools.count(10_000)
    for name, jobs in sets:
        trials = [(models, case, options) for models, cases, options in jobs for case in cases]
        dice, others = defaultdict(list), itertools.cycle(list(FORMS)[1:])
        for models, case, options in tqdm(trials, name, leave=False, disable=None):
            seed, forms = next(seeds), list(FORMS)
            if case.labels.ndim == 3:
                forms[1:] = itertools.islice(others, _FORMS_PER_VOLUME)
            classes = max(int(case.labels.max()), *(max(m.summary.labels) for m in models), 2) + 1
            maker = Forms(case, classes, SIZES[seed % len(SIZES)], seed)
            for form in forms:
                dice[form].append(survival(models, case, FORMS[form](maker), options))
        rows.append([name, len(trials), *(_cell(np.array(dice[form])) for form in FORMS)])
    return "\n\n".join(
        [table(["Labels, and model", "Cases", *FORMS], rows), _walls(data), _tips(data)]
    )


def _cell(dice: np.ndarray) -> str:
    harmed = (dice < 98).sum()
    return f"{dice.min():.1f}" + f" ({harmed} of {len(dice)})" * bool(harmed)


def development_jobs(data: Path, split: str) -> Iterator[tuple[str, list[Job]]]:
    """The cases on which the rules of `refine` were developed. The last two sets follow `split`."""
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
    yield "Abdominal CT, 13 organs in turn", in_turn("organ", load(readers.abdomens, data), 13)
    for name in ("echo-10", "hippocampus-8"):
        task = Task(name, data)
        cases = [Case("", x[0].byte(), task.spacing) for x in getattr(task.parts, split).labels]
        yield f"The few masks of {name}", [([task.shape_model(0, "moments")], cases, {})]


def held_out_jobs(data: Path) -> Iterator[tuple[str, list[Job]]]:
    """Cases that had no part in that, but for the hippocampi of the validation patients."""
    echo = echo_parts(data)
    model = fitted("echo-moments", echo["masks"], structures=[1, 2, 3])
    yield "Held out: echo frames, the heart", [([model], echo["test"], {})]
    cases = load(readers.hippocampi, data)
    yield "Held out: hippocampi, both parts", _jointly("hippocampus", cases, [1, 2])
    cases = load(readers.mri_abdomens, data)
    yield "Held out: abdominal MRI, 4 organs in turn", in_turn("mri-organ", cases, 4)


def _jointly(name: str, cases: list[Case], structures: list[int]) -> list[Job]:
    return [([model], own, {}) for model, own in cross_fitted(name, cases, structures=structures)]


def in_turn(name: str, cases: list[Case], organs: int) -> list[Job]:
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
    models: list[ShapeModel], case: Case, prediction: Tensor, options: dict[str, Any]
) -> float:
    """The Dice of the worst label, once each model has refined a prediction `(C, *S)`."""
    for model in models:
        prediction = model.refine(prediction, spacing=case.spacing, **options)
    classes = len(prediction)
    pairs = classes * case.labels.flatten().int() + prediction.max(0).indices.flatten()
    confusion = pairs.bincount(minlength=classes**2).view(classes, classes)
    sizes = (confusion.sum(0) + confusion.sum(1))[1:]
    return (200 * confusion.diagonal()[1:] / sizes)[sizes > 0].min().item()


def cut_scans(data: Path) -> list[tuple[ShapeModel, Case]]:
    """Cut each kidney scan at a random place along each axis, and keep one side."""
    model = fitted("kidney", load(readers.healthy_kidneys, data))
    rng, crops = np.random.default_rng(1), []
    for case in map(_thinned, load(readers.kidney_scans, data)):
        for axis, span in enumerate(bounding_box(case.labels.numpy() == 1)):
            cut = int(span.start + rng.uniform(0.15, 0.85) * (span.stop - span.start))
            part = case.labels.tensor_split([cut], axis)[rng.integers(2)]
            crops.append((model, case._replace(labels=part)))
    return crops


def _tips(data: Path) -> str:
    dice = [
        survival([model], case, Forms(case, 3, 6, 0).even(), {"labels": 1})
        for model, case in cut_scans(data)
    ]
    return f"Kidney scans cut through their kidneys, {len(dice)} crops: {_cell(np.array(dice))}."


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
