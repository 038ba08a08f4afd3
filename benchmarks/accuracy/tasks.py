"""The tasks and their splits by patient, fixed before any arm was tuned."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy import datasets
from benchmarks.caching import CACHE, cached
from benchmarks.datasets import split


class Cases(NamedTuple):
    """Scans: float32 `images` and uint8 `labels`, both `(N, 1, *S)`, and whose each scan is."""

    patients: list[str]
    images: Tensor
    labels: Tensor

    def select(self, indices: Sequence[int]) -> "Cases":
        rows = list(indices)
        return Cases([self.patients[row] for row in rows], self.images[rows], self.labels[rows])


@dataclass(frozen=True)
class Dataset:
    """What the tasks on one data set share, the held-out patients included."""

    scans: Callable[[Path], Iterable[datasets.Scan]]
    description: str
    spacing: tuple[float, ...]
    test: int
    validation: int
    flips: tuple[int, ...]
    steps: int
    batch_size: int = 2
    classes: int = 2
    scans_per_organ: int = 1
    widths: tuple[int, ...] = (8, 16, 32, 64)
    volume_spacing: tuple[float, ...] | None = None  # given if a patient's slices form a volume


HIPPOCAMPUS = Dataset(
    datasets.hippocampi,
    "Real MRI (Medical Segmentation Decathlon), scored as the whole hippocampus; lengths in mm.",
    spacing=(1.0, 1.0, 1.0),
    test=44,
    validation=24,
    flips=(0,),
    steps=450,
    classes=3,
)
KIDNEYS = Dataset(
    datasets.kidneys,
    "Real masks (KiTS19) in simulated 3D ultrasound, two scans of each kidney; lengths in mm.",
    spacing=datasets.KIDNEY_SPACING,
    test=80,
    validation=40,
    flips=(0, 1),
    steps=700,
    scans_per_organ=2,
)
HEADS = Dataset(
    datasets.fetal_heads,
    "Real 2D ultrasound (HC18) at 68 × 100; lengths in pixels.",
    spacing=(1.0, 1.0),
    test=150,
    validation=80,
    flips=(0, 1),
    steps=700,
    batch_size=4,
    widths=(8, 16, 32, 64, 64),
)
RETINAS = Dataset(
    datasets.retinas,
    "Simulated OCT with central disruptions; one Otsu threshold for each volume.",
    spacing=datasets.OCT_SPACING[1:],
    test=40 * datasets.OCT_GRID[0],
    validation=20 * datasets.OCT_GRID[0],
    flips=(1,),
    steps=700,
    batch_size=4,
    volume_spacing=datasets.OCT_SPACING,
)

# The data set, then how many scans are labelled (None: all that are left) and unlabelled.
TASKS: dict[str, tuple[Dataset, int | None, int]] = {
    "hippocampus-8": (HIPPOCAMPUS, 8, 60),
    "hippocampus-all": (HIPPOCAMPUS, None, 0),
    "kidney-10": (KIDNEYS, 10, 120),
    "kidney-200": (KIDNEYS, 200, 0),
    "heads-20": (HEADS, 20, 200),
    "oct": (RETINAS, None, 0),
}


@dataclass(frozen=True)
class Task:
    """One task's data. No patient is in two of its five parts.

    Attributes:
        unlabelled: Images `(N, 1, *S)` whose labels are withheld.
        other_masks: Booleans `(N, *S)` whose images are withheld, one for each organ.
        steps: The length of a training.
        cache: A folder for whatever is worth keeping about this task.
    """

    name: str
    dataset: Dataset
    labelled: Cases
    unlabelled: Tensor
    other_masks: Tensor
    validation: Cases
    test: Cases
    steps: int
    device: str
    cache: Path

    @property
    def spacing(self) -> tuple[float, ...]:
        return self.dataset.spacing

    @property
    def labelled_masks(self) -> Tensor:
        """The labelled scans' whole foreground, as booleans `(N, *S)`."""
        return self.labelled.labels[:, 0] > 0


def load_task(
    name: str, data: str | Path, *, length: float = 1, device: str = "cpu", cache: Path = CACHE
) -> Task:
    """Prepare a task from the folder `data`, or fetch it from the cache.

    `length` multiplies the number of training steps.
    """
    dataset, labelled, unlabelled = TASKS[name]
    path = cache / f"{dataset.scans.__name__}.pt"
    scans = Cases(*cached(path, lambda: _stacked(dataset.scans(Path(data)))))
    sizes = [dataset.test, dataset.validation, labelled, unlabelled, None]
    test, validation, training, images, masks = map(scans.select, split(scans.patients, sizes))
    return Task(
        name,
        dataset,
        labelled=training,
        unlabelled=images.images,
        other_masks=masks.labels[:: dataset.scans_per_organ, 0] > 0,
        validation=validation,
        test=test,
        steps=max(round(dataset.steps * length), 1),
        device=device,
        cache=cache / name,
    )


def _stacked(scans: Iterable[datasets.Scan]) -> tuple[list[str], Tensor, Tensor]:
    patients, images, labels = zip(*scans, strict=True)
    return (
        list(patients),
        torch.as_tensor(np.stack(images)[:, None], dtype=torch.float32),
        torch.as_tensor(np.stack(labels)[:, None], dtype=torch.uint8),
    )
