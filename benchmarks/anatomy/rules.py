"""What each rule of `refine` buys: turn it off, and measure the gain and the harm again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy.tasks import Task
from benchmarks.anatomy import data as readers
from benchmarks.anatomy import parted
from benchmarks.anatomy.data import Case, cine_slices, cross_fitted, load
from benchmarks.anatomy.forms import FORMS, Forms
from benchmarks.anatomy.gains import CLEAR, SEEDS, largest_pieces, load_trial
from benchmarks.anatomy.harm import SIZES, cut_scans, in_turn
from benchmarks.tables import table
from shapeloss import ShapeModel, metrics
from shapeloss.geometry.components import count_topology
from shapeloss.organs.measures import knows_outline
from shapeloss.tasks.refine.pipeline import refine_batch
from shapeloss.tasks.refine.settings import Refining

NETWORKS = ("echo-10", "echo-10-residual")
DEFAULT = Refining()
WITHOUT = {
    "Nothing": {},
    "The outline's move": {"gain": 0},
    "`growth`": {"growth": 0},
    "`agreement`": {"matching": replace(DEFAULT.matching, agreement=0)},
    "`least_doubt`": {"least_doubt": -1},
    "`fall`": {"fall": math.inf},
    "`rise`": {"rise": math.inf},
    "`unevenness`": {"unevenness": math.inf},
    "`least_blur`": {"least_blur": 0},
    "`leak`": {"leak": math.inf},
    "`speck`": {"speck": 0},
    "`widest_gap`": {"widest_gap": 0},
    "`rare_hole`": {"rare_hole": math.inf},
    "`spares_neighbours`": {"spares_neighbours": False},
    "`spares_border`": {"spares_border": False},
}


class Check(NamedTuple):
    """A prediction, and how to tell from its refined labels that `refine` failed."""

    model: ShapeModel
    prediction: Tensor
    spacing: tuple[float, ...]
    failed: Callable[[Tensor], bool]
    labels: int | None = None

    def fails(self, settings: Refining) -> bool:
        refined = _refine(self.model, self.prediction, self.spacing, settings, self.labels)
        labels = refined.max(0).indices if refined.is_floating_point() else refined
        return bool(self.failed(labels))


def run(data: Path, split: str) -> str:
    """Always on validation patients, where the rules were chosen."""
    trials = [[load_trial(Task(n, data), "validation", seed) for seed in SEEDS] for n in NETWORKS]
    before = [[_dice(t.logits.max(1).indices.numpy(), t.truth) for t in row] for row in trials]
    largest = [[_dice(largest_pieces(t, 0), t.truth) for t in row] for row in trials]
    checks, rows = {name: list(cases) for name, cases in _checks(data)}, []
    for name, changes in WITHOUT.items():
        settings = replace(DEFAULT, **changes)
        after = np.array([[_refined_dice(trial, settings) for trial in row] for row in trials])
        gains = (f"{gain:+.2f}" for gain in (after - largest).mean((1, 2)))
        failures = (sum(check.fails(settings) for check in own) for own in checks.values())
        rows.append(
            [
                name,
                *gains,
                f"{np.mean(after - before < -CLEAR):.1%}",
                f"{(after - before).min():.1f}",
                *failures,
            ]
        )
    counted = (f"{name}, of {len(own)}" for name, own in checks.items())
    return table(["Without", *NETWORKS, "Clearly worse", "Worst", *counted], rows)


def _refine(model, prediction, spacing, settings, labels=None) -> Tensor:
    return refine_batch(model, prediction, spacing, labels, 1.0, settings)[0]


def _refined_dice(trial, settings: Refining) -> np.ndarray:
    refined = _refine(trial.model, trial.logits, trial.spacing, settings)
    return _dice(refined.max(1).indices.numpy(), trial.truth)


def _dice(labels: np.ndarray, truth: np.ndarray) -> np.ndarray:
    pairs = [(labels == k, truth == k) for k in np.unique(truth)[1:]]
    return 100 * np.mean([list(map(metrics.dice, *pair)) for pair in pairs], 0)


def _harmed(truth: Tensor) -> Callable[[Tensor], bool]:
    return lambda ours: min(metrics.dice(ours == k, truth == k) for k in truth.unique()[1:]) < 0.98


def _checks(data: Path) -> Iterator[tuple[str, Iterator[Check]]]:
    task = Task("echo-10", data)
    model, spacing = task.shape_model(0, "moments"), task.spacing
    frames = [Case("", x[0].byte(), spacing) for x in task.parts.validation.labels[::3]]
    yield "Correct logits harmed", (
        Check(model, form(Forms(case, 4, SIZES[seed % 3], seed)), spacing, _harmed(case.labels))
        for seed, case in enumerate(frames)
        for form in FORMS.values()
    )  # fmt: skip
    abdomens, scans, _ = in_turn("organ", load(readers.abdomens, data), 13)[0]
    yield "Blurred organs harmed", (
        Check(organ, logits, case.spacing, _harmed(case.labels))
        for seed, case in enumerate(scans[:2])
        for logits in [Forms(case, 14, 6, seed).blurred()]
        for organ in filter(knows_outline, abdomens)
    )  # fmt: skip
    yield "Faint leaks left", (_leaking(model, case) for case in frames)
    yield "Swapped labels redrawn", (_swapped(model, case) for case in frames)
    yield "Pinholes left", (_holed(model, case, 1, 0.5) for case in frames)
    hearts, slices = next(cross_fitted("heart", load(cine_slices, data), structures=[1, 2, 3]))
    large = [case for case in slices[::6] if (case.labels == 3).sum() > 300]
    yield "Holes left", (_holed(hearts, case, 3, 3) for case in large)
    organs = dict(parted.organs(data))
    yield "Ends lost", (_gapped(*pair) for pair in organs["Aorta"] + organs["Caudate"])
    kidneys = parted.with_tumours(data) + cut_scans(data)
    yield "Kidneys harmed", (
        Check(model, case.labels, case.spacing, _harmed(case.labels), 1)
        for model, case in kidneys
        if count_topology(case.labels.numpy() == 1, 0.01)[0] > 1
    )  # fmt: skip


def _leaking(model: ShapeModel, case: Case) -> Check:
    """A strip of faint wall that runs out of the heart's side."""
    row, column = np.argwhere(case.labels.numpy() == 2).mean(0).astype(int)
    leak = torch.zeros_like(case.labels, dtype=torch.bool)
    leak[row - 2 : row + 3, column : column + 22] = True
    leak &= case.labels == 0
    logits = Forms(case, 4, 6, 0).even()
    logits[0][leak], logits[2][leak] = 0, 1
    return Check(model, logits, case.spacing, lambda ours: (ours[leak] > 0).float().mean() > 0.5)


def _swapped(model: ShapeModel, case: Case) -> Check:
    """Blurred logits whose cavity and wall have each other's numbers, so that no shape matches."""
    logits = Forms(case, 4, 6, 0).noisy()[[0, 2, 1, 3]]
    logits[:, : logits.shape[1] // 2] *= 0.6
    return Check(model, logits, case.spacing, _harmed(logits.argmax(0)))


def _holed(model: ShapeModel, case: Case, label: int, radius: float) -> Check:
    """A hole in the middle of the left ventricle, which is `label`."""
    centre = np.argwhere(case.labels.numpy() == label).mean(0).round()
    offsets = np.moveaxis(np.indices(case.labels.shape), 0, -1) - centre
    hole = torch.from_numpy(np.linalg.norm(offsets, axis=-1) <= radius)
    return Check(model, case.labels * ~hole, case.spacing, lambda ours: not ours[hole].all())


def _gapped(model: ShapeModel, case: Case) -> Check:
    gapped, end = parted.with_gap(case.labels.bool())
    return Check(model, gapped, case.spacing, lambda ours: parted.is_lost(end, ours))
