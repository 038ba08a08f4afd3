"""The tasks: a data set, a way to label it in part, and the masks for its shape model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.caching import lock
from benchmarks.datasets import (
    CINE,
    CT_KIDNEYS,
    ECHO,
    HIPPOCAMPI,
    MRI_KIDNEYS,
    Cases,
    Dataset,
    Parts,
)
from benchmarks.partial import annotators
from shapeloss import ShapeModel, fit_shape_model

_SAGITTAL, _AXIAL = 0, 2


class Setup(NamedTuple):
    """What defines a task.

    Attributes:
        annotate: Simulates one scan's partial labels; `None` takes those that people drew.
        masks_from: The data set that lends the masks, if it is another.
        endings: Keeps only the scans, and the masks, whose names end like this.
    """

    dataset: Dataset
    annotate: Callable[[np.ndarray, np.random.Generator], np.ndarray] | None
    masks_from: Dataset | None = None
    endings: tuple[str, str] = ("", "")


def _kidneys(annotate: Callable, dataset: Dataset = MRI_KIDNEYS) -> Setup:
    return Setup(dataset, partial(annotate, axis=_AXIAL), CT_KIDNEYS)


SETUPS = {
    "echo-clicks": Setup(ECHO, annotators.clicks),
    "echo-other-phase": Setup(ECHO, annotators.clicks, endings=("ED", "ES")),
    "cine-scribbles": Setup(CINE, None),
    "hippocampus-central": Setup(HIPPOCAMPI, partial(annotators.central_slice, axis=_SAGITTAL)),
    "hippocampus-random": Setup(HIPPOCAMPI, partial(annotators.random_slice, axis=_SAGITTAL)),
    "kidney-central": _kidneys(annotators.central_slice),
    "kidney-random": _kidneys(annotators.random_slice),
    "kidney-three": _kidneys(annotators.three_slices),
    "kidney-extremes": Setup(MRI_KIDNEYS, annotators.extreme_points, CT_KIDNEYS),
    "ct-kidney-three": _kidneys(annotators.three_slices, CT_KIDNEYS),
}


@dataclass(frozen=True)
class Task:
    """A setup, with the folders that hold its data and whatever is worth keeping."""

    name: str
    data: Path
    cache: Path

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
        masks = (self.setup.masks_from or self.dataset).load(self.data, self.cache).masks
        scans, lent = self.setup.endings
        return Parts(*(_ending(part, scans) for part in parts[:3]), _ending(masks, lent))

    def annotated(self, cases: Cases, seed: int) -> Tensor:
        """The partial labels `(N, 1, *S)` of `cases`. Each seed simulates them anew."""
        if self.setup.annotate is None:
            return cases.drawn
        rng = np.random.default_rng(seed)
        maps = [self.setup.annotate(labels, rng) for labels in cases.labels[:, 0].numpy()]
        return torch.as_tensor(np.stack(maps)[:, None])

    def class_shares(self) -> Tensor:
        """The share `(C,)` of an image that each class fills, going by the lent masks."""
        masks, source = self.parts.masks.labels, self.setup.masks_from or self.dataset
        voxel = (source.spacing / self.dataset.spacing) ** len(self.spacing)
        counts = masks.flatten().bincount()[1:] * voxel / len(masks)
        shares = counts / self.parts.test.labels[0].numel()
        return torch.cat([1 - shares.sum(0, keepdim=True), shares])

    def shape_model(self, count: int | None = None) -> ShapeModel:
        """A default fit on the first `count` lent masks that show every structure."""
        source = self.setup.masks_from or self.dataset
        name = f"{source.scans.__name__}{self.setup.endings[1]}_{count or 'all'}.safetensors"
        path = self.cache / "partial" / name
        with lock(path):
            if not path.exists():
                masks = [
                    m for m in self.parts.masks.labels[:, 0] if len(m.unique()) == source.classes
                ]
                structures = range(1, source.classes)
                spacing = (source.spacing,) * len(self.spacing)
                fit_shape_model(
                    masks[:count], structures=structures, spacing=spacing, progress=False
                ).save(path)
        return ShapeModel.load(path)


def _ending(cases: Cases, ending: str) -> Cases:
    return cases.select(row for row, name in enumerate(cases.names) if name.endswith(ending))
