"""What `refine` does to true organs that lie in pieces, on anatomy of many kinds."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.anatomy import data as readers
from benchmarks.anatomy.data import Case, cross_fitted, fitted, load
from benchmarks.anatomy.forms import Forms
from benchmarks.tables import table
from shapeloss import ShapeModel, metrics
from shapeloss.geometry.components import bounding_box, grow_box
from shapeloss.organs.measures import knows_outline

ABDOMEN = {"Stomach": 7, "Aorta": 8, "Portal vein": 10, "Pancreas": 11, "Adrenal gland": 12}
BRAIN = {"Ventricle": 4, "Caudate": 11, "Hippocampus": 17, "Amygdala": 18, "Accumbens": 26}


def run(data: Path, split: str) -> str:
    """Each organ is alone in its image, so that no other label shields a piece of it."""
    rows = []
    for name, trials in organs(data):
        dice, ends = [], []
        for seed, (model, case) in enumerate(trials):
            mask, options = case.labels.bool(), {"spacing": case.spacing}
            logits = [form(Forms(case, 2, 6, seed)) for form in (Forms.noisy, Forms.blurred)]
            refined = [model.refine(mask, **options)]
            refined += [model.refine(own, **options).argmax(0) for own in logits]
            dice.append([100 * metrics.dice(own, mask) for own in refined])
            gapped, end = with_gap(mask)
            ends.append(is_lost(end, model.refine(gapped, **options)))
        poor = sum(not knows_outline(model) for model, _ in trials)
        lowest = (f"{value:.1f}" for value in np.min(dice, 0))
        rows.append([name, len(ends), poor, *lowest, sum(ends)])
    header = ["Organ", "Cases", "Poor model", "Lowest Dice", "If noisy", "If blurred", "Ends lost"]
    lost = [_millilitres_lost(*pair) for pair in with_tumours(data)]
    most = f"Of {len(lost)} kidneys with a tumour, none loses more than {max(lost):.2f} ml."
    return f"{table(header, rows)}\n\n{most}"


def organs(data: Path) -> Iterator[tuple[str, list[tuple[ShapeModel, Case]]]]:
    """Each kind of organ as masks, each with a model of other patients."""
    sources = {readers.abdomens: ABDOMEN, readers.brains: BRAIN, readers.cine_slices: {"Wall": 2}}
    for reader, labels in sources.items():
        for name, label in labels.items():
            cases = [_alone(c, label) for c in load(reader, data) if (c.labels == label).any()]
            folds = cross_fitted(f"alone-{name}", cases, keep_cut=True)
            yield name, [(model, case) for model, own in folds for case in own]


def with_tumours(data: Path) -> list[tuple[ShapeModel, Case]]:
    """Kidneys with their tumours as another label, and a model of healthy ones."""
    model = fitted("kidney", load(readers.healthy_kidneys, data))
    return [(model, case) for case in load(readers.tumour_kidneys, data)]


def with_gap(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Clear one slice, an eighth of the way along the organ. Also return the end beyond it."""
    box = bounding_box(mask.numpy())
    axis = int(np.argmax([part.stop - part.start for part in box]))
    place = box[axis].start + max((box[axis].stop - box[axis].start) // 8, 1)
    gapped = mask.index_fill(axis, torch.tensor(place), False)
    return gapped, gapped.index_fill(axis, torch.arange(place, mask.shape[axis]), False)


def is_lost(part: Tensor, refined: Tensor) -> bool:
    return bool(refined[part].float().mean() < 0.5)


def _millilitres_lost(model: ShapeModel, case: Case) -> float:
    refined = model.refine(case.labels, spacing=case.spacing, labels=1)
    return int(((case.labels == 1) & (refined != 1)).sum()) * np.prod(case.spacing) / 1000


def _alone(case: Case, label: int) -> Case:
    mask = case.labels == label
    box = grow_box(bounding_box(mask.numpy()), 8, mask.shape)
    return case._replace(labels=mask[box].byte())
