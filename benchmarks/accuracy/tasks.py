"""The tasks: a data set, how many of its scans are labelled, and the size of the network."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.accuracy.simulated import RETINAS, ULTRASOUND_KIDNEYS
from benchmarks.caching import CACHE, lock
from benchmarks.datasets import (
    ECHO,
    HIPPOCAMPI,
    MRI_KIDNEYS,
    OCT_LESIONS,
    Cases,
    Dataset,
    Parts,
    split,
)
from benchmarks.training import WIDTHS
from shapeloss import ShapeModel, fit_shape_model


class Setup(NamedTuple):
    """What defines a task.

    Attributes:
        labelled: Each seed draws this many patients, and one scan of each. `None` takes every scan
            that is not held out.
        second_test: Takes the test patients from those that lend their masks. The data set's own
            were seen when the weights of `ShapeLoss` were chosen.
    """

    dataset: Dataset
    labelled: int | None = None
    second_test: bool = False
    widths: tuple[int, ...] = WIDTHS


SETUPS = {
    "echo-10": Setup(ECHO, 10),
    "echo-400": Setup(ECHO),
    "hippocampus-8": Setup(HIPPOCAMPI, 8, second_test=True),
    "mri-kidney-20": Setup(MRI_KIDNEYS),
    "kidney-10": Setup(ULTRASOUND_KIDNEYS, 10, second_test=True),
    "echo-10-large": Setup(ECHO._replace(steps=1200), 10, widths=(16, 32, 64, 128)),
    "oct": Setup(RETINAS),
    "oct-lesions": Setup(OCT_LESIONS),
}


@dataclass(frozen=True)
class Task:
    """A setup, with the folders that hold its data and whatever is worth keeping."""

    name: str
    data: Path
    cache: Path = CACHE
    device: str = "cpu"

    @property
    def setup(self) -> Setup:
        return SETUPS[self.name]

    @property
    def dataset(self) -> Dataset:
        return self.setup.dataset

    @property
    def spacing(self) -> tuple[float, ...]:
        return (self.dataset.spacing,) * (self.parts.test.labels.ndim - 2)

    @cached_property
    def parts(self) -> Parts:
        parts = self.dataset.load(self.data, self.cache)
        if not self.setup.second_test:
            return parts
        rows = split(parts.masks.patients, [self.dataset.sizes[0], None])
        test, masks = map(parts.masks.select, rows)
        return parts._replace(test=test, masks=masks)

    def labelled(self, seed: int) -> Cases:
        """The scans to train on. With few labels, the choice matters more than the loss does."""
        training, count = self.parts.training, self.setup.labelled
        if count is None:
            pairs = list(zip(training, self.parts.masks, strict=True))
            return Cases(*(a + b for a, b in pairs[:2]), *map(torch.cat, pairs[2:]))
        rng, patients = np.random.default_rng(seed), np.array(training.patients)
        chosen = rng.choice(np.unique(patients), count, replace=False)
        return training.select(rng.choice(np.flatnonzero(patients == name)) for name in chosen)

    def shape_model(self, seed: int, pose: str = "stn") -> ShapeModel:
        """One model of all structures, fitted on the labelled scans' own masks."""
        masks = f"{self.setup.labelled}_seed-{seed}" if self.setup.labelled else "all"
        path = self.cache / "accuracy" / f"{self.dataset.scans.__name__}_{masks}_{pose}.safetensors"
        with lock(path):
            if not path.exists():
                fit_shape_model(
                    self.labelled(seed).labels[:, 0],
                    structures=range(1, self.dataset.classes),
                    spacing=self.spacing,
                    pose=pose,
                    progress=False,
                ).save(path)
        return ShapeModel.load(path)
