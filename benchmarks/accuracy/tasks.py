"""The tasks: a data set, which of its scans are labelled and how, and the network."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.accuracy import annotators
from benchmarks.caching import CACHE, lock
from benchmarks.datasets import (
    CINE,
    CT_KIDNEYS,
    ECHO,
    HIPPOCAMPI,
    MRI_KIDNEYS,
    OCT_LESIONS,
    Cases,
    Dataset,
    Parts,
    split,
)
from benchmarks.training import build_unet, residual_unet
from shapeloss import ShapeModel, fit_shape_model

_SAGITTAL, _AXIAL = 0, 2


class Setup(NamedTuple):
    """What defines a task.

    A dense task learns about shapes from its own labels. A partial one cannot, so other patients
    lend it their masks.

    Attributes:
        annotate: Gives one scan's training labels; `None` takes those that people drew.
        labelled: Each seed draws this many patients, and one scan of each. `None` takes every scan
            that is neither held out nor lent.
        second_test: Takes the test patients from those that lend their masks. The data set's own
            were seen when the weights of `ShapeLoss` were chosen.
        masks_from: The data set that lends the masks, if it is another.
        endings: Keeps only the scans, and the lent masks, whose names end like this.
        lesions: Scores as the amplified-target paper does, and not structure by structure.
    """

    dataset: Dataset
    annotate: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None = annotators.everything
    labelled: int | None = None
    second_test: bool = False
    masks_from: Dataset | None = None
    endings: tuple[str, str] = ("", "")
    network: Literal["demo", "residual"] = "demo"
    lesions: bool = False

    @property
    def dense(self) -> bool:
        return self.annotate is annotators.everything


def _kidneys(annotate: Callable, dataset: Dataset = MRI_KIDNEYS) -> Setup:
    return Setup(dataset, partial(annotate, axis=_AXIAL), masks_from=CT_KIDNEYS)


SETUPS = {
    "echo-10": Setup(ECHO, labelled=10),
    "echo-10-residual": Setup(ECHO, labelled=10, network="residual"),
    "echo-400": Setup(ECHO),
    "hippocampus-8": Setup(HIPPOCAMPI, labelled=8, second_test=True),
    "hippocampus-8-residual": Setup(HIPPOCAMPI, labelled=8, second_test=True, network="residual"),
    "oct-lesions": Setup(OCT_LESIONS, lesions=True),
    "echo-clicks": Setup(ECHO, annotators.clicks),
    "echo-other-phase": Setup(ECHO, annotators.clicks, endings=("ED", "ES")),
    "cine-scribbles": Setup(CINE, None),
    "hippocampus-central": Setup(HIPPOCAMPI, partial(annotators.central_slice, axis=_SAGITTAL)),
    "hippocampus-random": Setup(HIPPOCAMPI, partial(annotators.random_slice, axis=_SAGITTAL)),
    "kidney-central": _kidneys(annotators.central_slice),
    "kidney-random": _kidneys(annotators.random_slice),
    "kidney-three": _kidneys(annotators.three_slices),
    "kidney-extremes": Setup(MRI_KIDNEYS, annotators.extreme_points, masks_from=CT_KIDNEYS),
    "ct-kidney-three": _kidneys(annotators.three_slices, CT_KIDNEYS),
}
KINDS = ("dense", "partial")


def task_names(chosen: Iterable[str]) -> list[str]:
    """The chosen tasks, where each of `KINDS` stands for all tasks of that kind."""
    kinds = {name: "dense" if setup.dense else "partial" for name, setup in SETUPS.items()}
    return [name for word in chosen for name, kind in kinds.items() if word in (name, kind)]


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
        test, validation, training, masks = self.dataset.load(self.data, self.cache)
        if self.setup.masks_from:
            masks = self.setup.masks_from.load(self.data, self.cache).masks
        if self.setup.second_test:
            test, masks = map(masks.select, split(masks.patients, [self.dataset.sizes[0], None]))
        scans, lent = self.setup.endings
        return Parts(
            *(_ending(p, scans) for p in (test, validation, training)), _ending(masks, lent)
        )

    def labelled(self, seed: int) -> Cases:
        """The scans to train on. With few labels, the choice matters more than the loss does."""
        training = self.parts.training
        if self.setup.labelled:
            rng, patients = np.random.default_rng(seed), np.array(training.patients)
            chosen = rng.choice(np.unique(patients), self.setup.labelled, replace=False)
            return training.select(rng.choice(np.flatnonzero(patients == name)) for name in chosen)
        if not self.setup.dense:
            return training
        pairs = list(zip(training, self.parts.masks, strict=True))
        return Cases(*(a + b for a, b in pairs[:2]), *map(torch.cat, pairs[2:]))

    def annotated(self, seed: int, cases: Cases | None = None) -> Tensor:
        """The annotator's labels `(N, 1, *S)`, by default of the scans to train on."""
        cases = cases or self.labelled(seed)
        if self.setup.annotate is None:
            return cases.drawn
        rng = np.random.default_rng(seed)
        maps = [self.setup.annotate(labels, rng) for labels in cases.labels[:, 0].numpy()]
        return torch.as_tensor(np.stack(maps)[:, None])

    def class_shares(self, seed: int) -> Tensor:
        """The share `(C,)` of an image that each class fills, going by the task's masks."""
        if self.setup.dense:
            counts = self.labelled(seed).labels.flatten().bincount(minlength=self.dataset.classes)
            return (counts + 1) / (counts + 1).sum()
        masks, source = self.parts.masks.labels, self.setup.masks_from or self.dataset
        voxel = (source.spacing / self.dataset.spacing) ** len(self.spacing)
        counts = masks.flatten().bincount()[1:] * voxel / len(masks)
        shares = counts / self.parts.test.labels[0].numel()
        return torch.cat([1 - shares.sum(0, keepdim=True), shares])

    def network(self, seed: int) -> nn.Module:
        """The untrained network."""
        torch.manual_seed(seed)
        if self.setup.network == "residual":
            return residual_unet(len(self.spacing), self.dataset.classes)
        return build_unet(len(self.spacing), self.class_shares(seed))

    def shape_model(self, seed: int = 0, pose: str = "stn", count: int | None = None) -> ShapeModel:
        """A fit on the task's masks that show every structure, or on the first `count` of them."""
        source = self.setup.masks_from or self.dataset
        if self.setup.dense:
            cases = self.labelled(seed)
            draw = f"{self.setup.labelled}_seed-{seed}" if self.setup.labelled else "all"
            name = f"accuracy/{source.scans.__name__}_{draw}_{pose}" + f"_{count}" * bool(count)
        else:
            cases, lent = self.parts.masks, source.scans.__name__ + self.setup.endings[1]
            name = f"partial/{lent}_{count or 'all'}" + f"_{pose}" * (pose != "stn")
        path = self.cache / f"{name}.safetensors"
        with lock(path):
            if not path.exists():
                masks = [m for m in cases.labels[:, 0] if len(m.unique()) == source.classes]
                fit_shape_model(
                    masks[:count],
                    structures=range(1, source.classes),
                    spacing=(source.spacing,) * len(self.spacing),
                    pose=pose,
                    progress=False,
                ).save(path)
        return ShapeModel.load(path)


def _ending(cases: Cases, ending: str) -> Cases:
    return cases.select(row for row, name in enumerate(cases.names) if name.endswith(ending))
