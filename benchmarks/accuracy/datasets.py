"""Each data set as scans on one grid. A scan is the tuple (patient, image, labels)."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.measure import block_reduce

from shapeloss.io import list_masks, read_image, read_mask
from shapeloss.synthetic import oct_volume, ultrasound_image
from shapeloss.synthetic.kidney import random_rotation, voxel_centres

Scan = tuple[str, np.ndarray, np.ndarray]

HIPPOCAMPUS_GRID = (32, 52, 40)
KIDNEY_GRID, KIDNEY_SPACING = (40, 32, 32), (4.0, 4.0, 4.0)
OCT_GRID, OCT_SPACING = (17, 64, 96), (6 / 17, 0.01, 0.0625)


def hippocampi(data: Path) -> Iterator[Scan]:
    """Real MRI at 1 mm, cropped or padded about the image's centre."""
    for path in list_masks(data / "hippocampus" / "labelsTr"):
        number = int(path.name.removesuffix(".nii.gz").rpartition("_")[2])
        image = _standardized(read_image(data / "hippocampus" / "imagesTr" / path.name)[0])
        labels = read_mask(path)[0]
        # Numbers 2k - 1 and 2k are one person's two sides.
        yield (
            f"hippocampus-{(number + 1) // 2}",
            _centred(image, HIPPOCAMPUS_GRID),
            _centred(labels, HIPPOCAMPUS_GRID),
        )


def kidneys(data: Path) -> Iterator[Scan]:
    """Real masks in simulated ultrasound: two scans of each kidney, in two poses.

    A kidney with a tumour is used, tumour included, if that is under a tenth of its volume.
    """
    for folder in ("healthy", "with_tumour"):
        for path in list_masks(data / "kidneys" / folder):
            labels, spacing = read_mask(path)
            if (labels == 2).sum() >= 0.1 * (labels > 0).sum():
                continue
            rng = np.random.default_rng(zlib.crc32(path.name.encode()))
            upright, steps = (labels > 0).transpose(2, 0, 1), np.roll(spacing, 1)
            # Averaged over a coarse voxel, the sinus's thin branches leave no pinholes.
            box = 2 * (np.divide(KIDNEY_SPACING, steps) // 2).astype(int) + 1
            occupancy = ndimage.uniform_filter(upright.astype(np.float32), box, mode="constant")
            masks = [_posed(occupancy, steps, rng) for _ in range(2)]
            if any(mask is None for mask in masks):
                continue
            for mask in masks:
                image = ultrasound_image(
                    mask,
                    spacing=KIDNEY_SPACING,
                    seed=rng.integers(2**32),
                    shadows=5,
                    look_alikes=10,
                )
                yield path.name.rpartition("_")[0], _standardized(image), mask


def fetal_heads(data: Path) -> Iterator[Scan]:
    """Real 2D ultrasound, at half the stored resolution."""
    for path in list_masks(data / "fetal_heads" / "masks"):
        image = block_reduce(read_image(data / "fetal_heads" / "images" / path.name)[0], 2, np.mean)
        mask = block_reduce(read_mask(path)[0], 2, np.mean) >= 0.5
        yield f"head-{path.stem.partition('_')[0]}", _standardized(image), mask


def retinas(data: Path) -> Iterator[Scan]:
    """Simulated OCT, one B-scan at a time. It reads nothing from `data`."""
    for seed in range(90):
        eye = oct_volume(seed, shape=OCT_GRID)
        for image, mask in zip(_standardized(eye.image), eye.mask, strict=True):
            yield f"eye-{seed}", image, mask


def _standardized(image: np.ndarray) -> np.ndarray:
    return (image - image.mean()) / image.std()


def _centred(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    padded = np.pad(array, [(length, length) for length in shape])
    starts = (np.array(padded.shape) - shape) // 2
    return padded[tuple(map(slice, starts, starts + shape))].copy()


def _posed(
    occupancy: np.ndarray, spacing: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Turn a kidney by up to 45° and shift it by up to 12 mm, keeping it whole in view."""
    points = voxel_centres(KIDNEY_GRID, KIDNEY_SPACING)
    centre = (np.array(occupancy.shape) - 1) / 2
    for _ in range(50):
        source = (points - rng.uniform(-12, 12, 3)) @ random_rotation(rng, 3, 45)
        indices = np.moveaxis(source / spacing + centre, -1, 0)
        posed = ndimage.map_coordinates(occupancy, indices, order=1) > 0.5
        if posed[1:-1, 1:-1, 1:-1].sum() == posed.sum():
            return posed
    return None
