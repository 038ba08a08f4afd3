"""A data set like the shape paper's: kidneys, in simulated ultrasound."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.augmentation import Augmentation
from benchmarks.datasets import Dataset, Scan
from shapeloss.io import list_masks, read_mask
from shapeloss.synthetic import ultrasound_image
from shapeloss.synthetic.kidney import random_rotation, voxel_centres

KIDNEY_GRID, KIDNEY_SPACING = (40, 32, 32), (4.0, 4.0, 4.0)


def ultrasound_kidneys(data: Path) -> Iterator[Scan]:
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
            for pose, mask in enumerate(masks):
                image = ultrasound_image(
                    mask,
                    spacing=KIDNEY_SPACING,
                    seed=rng.integers(2**32),
                    shadows=5,
                    look_alikes=10,
                )
                image = (image - image.mean()) / image.std()
                patient = path.name.rpartition("_")[0]
                yield Scan(patient, f"{path.name}_{pose}", image, mask)


ULTRASOUND_KIDNEYS = Dataset(
    ultrasound_kidneys,
    (80, 40, 80),
    KIDNEY_SPACING[0],
    augmentation=Augmentation((0, 1), 15, unwarped=0.5),
)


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
