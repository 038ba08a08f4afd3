"""Each data set as small scans with cubic voxels, and its split by patient."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from benchmarks.augmentation import UNLABELLED, Augmentation
from benchmarks.caching import CACHE, cached
from shapeloss.io import list_masks, read_image, read_mask
from shapeloss.metrics import largest_component


class Scan(NamedTuple):
    """One image. Slices of one volume share a `name`, and `drawn` holds real partial labels."""

    patient: str
    name: str
    image: np.ndarray
    labels: np.ndarray
    drawn: np.ndarray | None = None


class Cases(NamedTuple):
    """Scans: float32 `images`, and int8 `labels` and `drawn`, all `(N, 1, *S)`."""

    patients: list[str]
    names: list[str]
    images: Tensor
    labels: Tensor
    drawn: Tensor

    def select(self, rows: Iterable[int]) -> "Cases":
        rows = list(rows)
        lists = ([column[row] for row in rows] for column in self[:2])
        return Cases(*lists, *(tensor[rows] for tensor in self[2:]))


class Parts(NamedTuple):
    """No patient is in two parts. Only the labels of `masks` are used, to fit the shape model."""

    test: Cases
    validation: Cases
    training: Cases
    masks: Cases


class Dataset(NamedTuple):
    """Scans, and how a network is trained on them.

    Attributes:
        sizes: The scans in the test, validation and training parts. The rest lend their masks.
        spacing: The side of a voxel, in `unit`.
        slice_spacing: Given if the scans are slices, which are scored as volumes.
    """

    scans: Callable[[Path], Iterable[Scan]]
    sizes: tuple[int, int, int]
    spacing: float
    unit: str = "mm"
    classes: int = 2
    augmentation: Augmentation = Augmentation(flips=(0,), degrees=15)
    steps: int = 400
    batch_size: int = 2
    slice_spacing: float | None = None

    def load(self, data: Path, cache: Path = CACHE) -> Parts:
        """Prepare the scans from the folder `data`, or fetch them from the cache."""
        path = cache / "partial" / f"{self.scans.__name__}.pt"
        cases = Cases(*cached(path, lambda: _stacked(self.scans(Path(data)))))
        return Parts(*map(cases.select, split(cases.patients, [*self.sizes, None])))


def split(patients: Sequence[str], sizes: Sequence[int | None]) -> list[list[int]]:
    """Deal scans into parts of these sizes, where `None` takes all that are left.

    Patients come in the order of their names' hashes. Scans of a patient that overflow a part are
    dropped, so that nobody is in two parts.
    """
    queue = sorted(set(patients), key=lambda name: hashlib.sha256(name.encode()).digest())
    parts = []
    for size in sizes:
        part: list[int] = []
        while queue and (size is None or len(part) < size):
            patient = queue.pop(0)
            part += [index for index, name in enumerate(patients) if name == patient]
        if size is not None and len(part) < size:
            raise ValueError(f"{len(patients)} scans are too few for parts of {sizes}.")
        parts.append(part[:size])
    return parts


def echo(data: Path) -> Iterator[Scan]:
    """Cardiac ultrasound (CAMUS) at 64×64: the left ventricle, its wall and the left atrium."""
    for path in list_masks(data / "echo" / "masks"):
        image, labels = read_image(data / "echo" / "images" / path.name)[0], read_mask(path)[0]
        view = _View((64, 64), np.divide(labels.shape, 64), _middle(labels))
        yield Scan(path.stem.partition("_")[0], path.stem, view.image(image), view.labels(labels))


def cine(data: Path) -> Iterator[Scan]:
    """Slices of cardiac MRI (ACDC) at 2.5 mm, with the scribbles of Valvano et al."""
    for path in list_masks(data / "cine" / "labelsTr"):
        labels, spacing = read_mask(path)
        image = read_image(data / "cine" / "imagesTr" / path.name)[0]
        scribbles = read_mask(data / "cine" / "scribbles" / path.name)[0]
        view = _View((64, 64), 2.5 / np.array(spacing[:2]), _middle(labels[..., 0]))
        name = path.name.partition(".")[0]
        for k in range(labels.shape[2]):
            drawn = view.strokes(scribbles[..., k], blank=4)
            pair = view.image(image[..., k]), view.labels(labels[..., k])
            yield Scan(name.partition("_")[0], name, *pair, drawn)


def hippocampi(data: Path) -> Iterator[Scan]:
    """MRI (Medical Segmentation Decathlon) at 4/3 mm, with the hippocampus as one structure."""
    for index, path in enumerate(list_masks(data / "hippocampus" / "labelsTr")):
        number = int(path.name.removesuffix(".nii.gz").rpartition("_")[2])
        patient = f"hippocampus-{(number + 1) // 2}"  # 2k - 1 and 2k are one person's two sides
        image = read_image(data / "hippocampus" / "imagesTr" / path.name)[0]
        image = _centred((image - image.mean()) / image.std(), (32, 52, 40))
        labels = _centred(read_mask(path)[0], image.shape)
        view = _View((24, 40, 32), np.full(3, 4 / 3), _middle(labels))
        yield Scan(patient, f"{patient}_{index}", view.image(image), view.labels(labels > 0))


def mri_kidneys(data: Path) -> Iterator[Scan]:
    """Crops of T2 MRI (CHAOS) at 4 mm, centred on a left or right kidney within 10 mm."""
    for path in list_masks(data / "abdomen_mri" / "labelsTr"):
        labels, spacing = read_mask(path)
        image = read_image(data / "abdomen_mri" / "imagesTr" / path.name)[0]
        patient = path.name.partition(".")[0]
        for label, side in ((2, "right"), (3, "left")):
            # A few files hold stray voxels on the other side of the body.
            kidney, name = largest_component(labels == label), f"{patient}_{side}"
            view = _around(kidney, spacing, name, (28, 28, 40), 4.0)
            yield Scan(patient, name, view.image(image), view.labels(kidney))


def ct_kidneys(data: Path) -> Iterator[Scan]:
    """Masks of healthy kidneys (KiTS19) at 2 mm, framed as `mri_kidneys`. There are no images."""
    for path in list_masks(data / "kidneys" / "healthy"):
        labels, spacing = read_mask(path)
        name = path.name.partition(".")[0]
        kidney = _around(labels > 0, spacing, name, (56, 56, 80), 2.0).labels(labels > 0)
        yield Scan(name.rpartition("_")[0], name, np.zeros((1, 1, 1)), kidney)


def oct_lesions(data: Path) -> Iterator[Scan]:
    """Retinal OCT (Kermany et al.) at 64×128, with all kinds of lesion as one class."""
    for path in list_masks(data / "oct_lesions" / "masks"):
        image, labels = (
            read_image(data / "oct_lesions" / "images" / path.name)[0],
            read_mask(path)[0],
        )
        view = _View((64, 128), np.divide(labels.shape, (64, 128)), _middle(labels))
        yield Scan(
            path.stem.partition("_")[0], path.stem, view.image(image), view.labels(labels > 0)
        )


_PLANAR = {"classes": 4, "steps": 800, "batch_size": 8}
ECHO = Dataset(
    echo, (240, 160, 200), 1.0, "pixels", augmentation=Augmentation((), 15, 1.15), **_PLANAR
)
CINE = Dataset(
    cine, (220, 120, 200), 2.5, augmentation=Augmentation((0, 1), 30), slice_spacing=10, **_PLANAR
)
HIPPOCAMPI = Dataset(hippocampi, (44, 24, 30), 4 / 3)
MRI_KIDNEYS = Dataset(mri_kidneys, (12, 8, 20), 4.0)
OCT_LESIONS = Dataset(
    oct_lesions,
    (90, 50, 100),
    1.0,
    "pixels",
    augmentation=Augmentation((1,), 5, 1.1, 0.03),
    steps=10_000,
    batch_size=4,
)
CT_KIDNEYS = Dataset(ct_kidneys, (40, 20, 0), 2.0)


class _View(NamedTuple):
    """A grid of `shape`, whose `step` and `centre` are in the voxels of the source."""

    shape: tuple[int, ...]
    step: np.ndarray
    centre: np.ndarray

    def image(self, image: np.ndarray) -> np.ndarray:
        values = self._sample(image, "nearest")
        return (values - values.mean()) / values.std()

    def labels(self, labels: np.ndarray) -> np.ndarray:
        shares = [self._sample(labels == k, "constant") for k in range(1, int(labels.max()) + 1)]
        return np.argmax([1 - sum(shares, np.zeros(self.shape)), *shares], 0)

    def strokes(self, strokes: np.ndarray, blank: int) -> np.ndarray:
        """Move each drawn voxel to its nearest cell, so that thin lines stay whole."""
        source = np.argwhere(strokes != blank)
        target = np.rint((source - self._corner) / self.step).astype(int)
        in_view = ((target >= 0) & (target < self.shape)).all(1)
        drawn = np.full(self.shape, UNLABELLED)
        drawn[tuple(target[in_view].T)] = strokes[tuple(source[in_view].T)]
        return drawn

    @property
    def _corner(self) -> np.ndarray:
        return self.centre - self.step * (np.array(self.shape) - 1) / 2

    def _sample(self, array: np.ndarray, mode: str) -> np.ndarray:
        blur = np.maximum(self.step - 1, 0) / 2  # against aliasing
        smooth = ndimage.gaussian_filter(array.astype(np.float32), blur, mode="nearest")
        return ndimage.affine_transform(
            smooth, self.step, self._corner, self.shape, order=1, mode=mode
        )


def _centred(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    padded = np.pad(array, [(length, length) for length in shape])
    starts = (np.array(padded.shape) - shape) // 2
    return padded[tuple(map(slice, starts, starts + shape))].copy()


def _middle(array: np.ndarray) -> np.ndarray:
    return (np.array(array.shape) - 1) / 2


def _around(
    organ: np.ndarray, spacing: Sequence[float], name: str, shape: tuple[int, ...], step: float
) -> _View:
    jitter = np.random.default_rng(zlib.crc32(name.encode())).uniform(-10, 10, 3)
    centre = np.argwhere(organ).mean(0) + jitter / spacing
    return _View(shape, step / np.array(spacing), centre)


def _stacked(scans: Iterable[Scan]) -> tuple:
    patients, names, images, labels, drawn = zip(*scans, strict=True)
    labels = torch.as_tensor(np.stack(labels)[:, None], dtype=torch.int8)
    if drawn[0] is None:
        drawn = np.full((len(labels), *[1] * (labels.ndim - 2)), UNLABELLED)
    drawn = torch.as_tensor(np.stack(drawn)[:, None], dtype=torch.int8)
    images = torch.as_tensor(np.stack(images)[:, None], dtype=torch.float32)
    return list(patients), list(names), images, labels, drawn
