"""The real label files, and shape models that have not seen the patients they are tried on."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.caching import CACHE, cached, lock
from benchmarks.datasets import ECHO, split
from shapeloss import LabelMap, ShapeModel, fit_shape_model
from shapeloss.geometry.components import bounding_box, grow_box
from shapeloss.io import list_masks, read_mask

# Whole scans are cropped to their labels with this margin in millimetres, to spare memory.
_MARGIN = 25.0


class Case(NamedTuple):
    """One label map `(*S)` of uint8."""

    patient: str
    labels: Tensor
    spacing: tuple[float, ...]


Reader = Callable[[Path], Iterator[tuple[str, np.ndarray, Any]]]


def kidney_scans(data: Path) -> Iterator:
    """KiTS19: both kidneys as 1, and tumours as 2."""
    for path in sorted((data / "kidney_scans").glob("*/segmentation.nii.gz")):
        yield path.parent.name, *_cropped(*read_mask(path))


def healthy_kidneys(data: Path) -> Iterator:
    """KiTS19: one kidney in each crop, of patients that are not among `kidney_scans`."""
    for path in list_masks(data / "kidneys" / "healthy"):
        patient = path.name.rpartition("_")[0]
        if not (data / "kidney_scans" / patient).exists():
            yield patient, *read_mask(path)


def tumour_kidneys(data: Path) -> Iterator:
    """KiTS19: one kidney in each crop, as 1, with its tumour as 2."""
    for path in list_masks(data / "kidneys" / "with_tumour"):
        yield path.name.rpartition("_")[0], *read_mask(path)


def brains(data: Path) -> Iterator:
    """SynthSeg's heads, with FreeSurfer's labels. Those outside the brain are dropped."""
    for path in list_masks(data / "brains"):
        labels, spacing = read_mask(path)
        yield path.name, *_cropped(labels * (labels < 100), spacing)


def abdomens(data: Path) -> Iterator:
    """BTCV: 13 organs."""
    for path in list_masks(data / "abdomen_ct" / "labelsTr"):
        yield path.name, *_cropped(*read_mask(path))


def mri_abdomens(data: Path) -> Iterator:
    """CHAOS: the liver, the two kidneys and the spleen."""
    for path in list_masks(data / "abdomen_mri" / "labelsTr"):
        yield path.name, *_cropped(*read_mask(path))


def hippocampi(data: Path) -> Iterator:
    """Medical Segmentation Decathlon: the two parts. Scans 2k-1 and 2k are of one person."""
    for path in list_masks(data / "hippocampus" / "labelsTr"):
        number = int(path.name.partition(".")[0].rpartition("_")[2])
        yield str((number + 1) // 2), *read_mask(path)


def cine_slices(data: Path) -> Iterator:
    """ACDC: the slices that show the wall, label 2."""
    for path in list_masks(data / "cine" / "labelsTr"):
        labels, spacing = read_mask(path)
        for plane in np.moveaxis(labels, 2, 0):
            if (plane == 2).any():
                yield path.name.partition("_")[0], plane, spacing[:2]


def echo_frames(data: Path) -> Iterator:
    """CAMUS, at the stored 112×112."""
    for path in list_masks(data / "echo" / "masks"):
        yield path.stem.partition("_")[0], read_mask(path)[0], (1.0, 1.0)


@cache
def load(reader: Reader, data: Path) -> list[Case]:
    """The cases of one data set."""

    def read() -> list[tuple]:
        rows = reader(data)
        return [
            (name, torch.tensor(labels.astype(np.uint8)), tuple(steps))
            for name, labels, steps in rows
        ]

    return [Case(*row) for row in cached(CACHE / "anatomy" / f"{reader.__name__}.pt", read)]


def halves(cases: list[Case]) -> list[list[Case]]:
    """Two parts that share no patient."""
    rows = split([case.patient for case in cases], [len(cases) // 2, None])
    first = {cases[row].patient for row in rows[0]}
    return [[case for case in cases if (case.patient in first) == side] for side in (True, False)]


def fitted(name: str, cases: Iterable[Case], **options: Any) -> ShapeModel:
    """A model without the pose network, which `refine` does not use. It is fitted once."""
    path = CACHE / "anatomy" / f"{name}.safetensors"
    with lock(path), warnings.catch_warnings(action="ignore"):
        if not path.exists():
            maps = (LabelMap(case.labels, case.spacing) for case in cases)
            fit_shape_model(maps, **{"pose": "moments", "progress": False} | options).save(path)
    return ShapeModel.load(path)


def cross_fitted(
    name: str, cases: list[Case], **options: Any
) -> Iterator[tuple[ShapeModel, list[Case]]]:
    """Each half of the cases, with a model of the other half."""
    parts = halves(cases)
    for fold in (0, 1):
        yield fitted(f"{name}_{fold}", parts[1 - fold], **options), parts[fold]


def echo_parts(data: Path) -> dict[str, list[Case]]:
    """The full-size frames, split by patient as those that the networks see."""
    cases, parts = load(echo_frames, data), ECHO.load(data)._asdict()
    return {name: [c for c in cases if c.patient in part.patients] for name, part in parts.items()}


def _cropped(labels: np.ndarray, spacing: Any) -> tuple[np.ndarray, Any]:
    margins = np.ceil(_MARGIN / np.array(spacing)).astype(int)
    return labels[grow_box(bounding_box(labels > 0), margins, labels.shape)], spacing
