"""The masks that the items share."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from benchmarks.speed.measure import Setup
from shapeloss.io import list_masks, read_mask
from shapeloss.synthetic import kidney_shape

GRID = (192, 160, 80)
"""The size of the shape feature paper's volumes."""

Kidneys = list[tuple[np.ndarray, tuple[float, ...]]]


def kidneys(setup: Setup) -> Kidneys:
    """158 cropped masks, each with its spacing."""
    if setup.data is not None:
        return [read_mask(path) for path in list_masks(setup.data / "kidneys" / "healthy")]
    shapes = (kidney_shape(seed, shape=(64,) * 3, spacing=(2,) * 3) for seed in range(158))
    return [(shape.mask, shape.spacing) for shape in shapes]


def kidney(
    setup: Setup, shape: tuple[int, ...] = GRID, spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
) -> Tensor:
    """One kidney in the middle of a grid, as a bool `(1, 1, *shape)` on the device.

    With a data folder it is the first healthy KiTS kidney, head to foot along the first axis.
    """
    if setup.data is None:
        mask, steps = np.asarray(kidney_shape(0, shape=(80,) * 3, spacing=(2,) * 3).mask), (2,) * 3
    else:
        mask, steps = read_mask(min((setup.data / "kidneys" / "healthy").glob("*.nii.gz")))
        mask, steps = mask.T, steps[::-1]
    mask = mask[ndimage.find_objects((mask > 0).astype(np.uint8))[0]] > 0
    zoom = np.divide(spacing, steps)
    corner = (np.array(mask.shape) - 1) / 2 - zoom * (np.array(shape) - 1) / 2
    placed = ndimage.affine_transform(mask, zoom, corner, shape, order=0, mode="grid-constant")
    return torch.as_tensor(placed, device=setup.device)[None, None]
