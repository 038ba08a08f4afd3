"""Batches of two patches with many classes, from real label maps or else from phantoms."""

import functools

import numpy as np
import torch
from torch import Tensor

from benchmarks.speed.measure import Setup, threads
from shapeloss import ShapeModel, fit_shape_model
from shapeloss.io import list_masks, read_mask
from shapeloss.synthetic import kidney_shape

ORGANS, ABDOMEN_SPACING, BRAIN_SPACING = 13, (2.5, 2.5, 3.0), (2.0, 2.0, 2.0)


@functools.cache
def abdomens(setup: Setup) -> list[np.ndarray]:
    """Label maps of 13 organs."""
    if setup.data is None:
        return [_phantom(seed) for seed in range(8)]
    return [read_mask(path)[0] for path in list_masks(setup.data / "abdomen_ct" / "labelsTr")]


def brains(setup: Setup, classes: int) -> list[np.ndarray]:
    """Two heads, whose labels are split along the first axis until there are about `classes`."""
    if setup.data is None:
        heads = np.stack(abdomens(setup)[:2])
    else:
        heads = [read_mask(path)[0] for path in list_masks(setup.data / "brains")[:2]]
        heads = patches(heads, 96).numpy()[:, 0]
    labels, heads = np.unique(heads, return_inverse=True)
    heads = heads.reshape(2, 96, 96, 96)
    slab = np.arange(96)[:, None, None] * -(-classes // len(labels)) // 96
    return list(np.where(heads > 0, (heads - 1 + slab * (len(labels) - 1)) % (classes - 1) + 1, 0))


def patches(scans: list[np.ndarray], side: int) -> Tensor:
    """A cube `(N, 1, *S)` from the middle of each scan's labels."""
    cubes = []
    for scan in scans:
        corner = np.argwhere(scan > 0).mean(0).astype(int) + side // 2
        cubes.append(np.pad(scan, side)[tuple(slice(start, start + side) for start in corner)])
    return torch.as_tensor(np.stack(cubes).astype(np.int64))[:, None]


def noisy(labels: Tensor, classes: int, setup: Setup) -> tuple[Tensor, Tensor]:
    """Logits that miss the labels by two voxels, and the labels, on the device."""
    logits = torch.randn(len(labels), classes, *labels.shape[2:])
    logits.scatter_(1, labels.roll(2, 2), 6.0)
    return logits.to(setup.device).requires_grad_(), labels.to(setup.device)


@functools.cache
@threads(2)
def organ_models(setup: Setup) -> dict[int, ShapeModel]:
    """A model of each organ, without the last two scans. A short STN training costs the same."""
    return {
        label: fit_shape_model(
            [scan == label for scan in abdomens(setup)[:-2] if (scan == label).any()],
            spacing=ABDOMEN_SPACING,
            stn_steps=5,
            keep_cut=True,
            progress=False,
        )
        for label in range(1, ORGANS + 1)
    }


def _phantom(seed: int) -> np.ndarray:
    scan = np.zeros((96,) * 3, np.uint8)
    for label, place in zip(range(1, ORGANS + 1), np.ndindex(3, 3, 3), strict=False):
        organ = kidney_shape(100 * seed + label, shape=(32,) * 3, spacing=(5, 5, 6)).mask
        scan[tuple(slice(32 * index, 32 * index + 32) for index in place)] = label * organ
    return scan
