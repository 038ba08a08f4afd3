"""Synthetic kidneys as batches, on grids that are not cubes and whose spacing is unequal."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import shapeloss as sl

SHAPE = {2: (66, 56), 3: (38, 32, 29)}
SPACING = {2: (2.0, 2.5), 3: (3.5, 4.0, 4.5)}


def kidney(dims, seed, **options):
    """A `KidneyShape`. The models of conftest.py have seen the seeds below 100."""
    grid = {"shape": SHAPE[dims], "spacing": SPACING[dims]}
    return sl.synthetic.kidney_shape(seed, **grid | options)


def kidney_masks(dims, seeds, device="cpu", **options):
    """Booleans `(B, 1, *S)`."""
    masks = np.stack([kidney(dims, seed, **options).mask for seed in seeds])
    return torch.as_tensor(masks, device=device).unsqueeze(1)


def distances(masks, **options):
    """The signed distance maps of masks on the grids above."""
    return sl.signed_distance(masks, **{"spacing": SPACING[masks.ndim - 2]} | options)


def fit_kidneys(dims, count, **options):
    """A quiet fit to the first `count` kidneys."""
    defaults = {"spacing": SPACING[dims], "progress": False}
    return sl.fit_shape_model(kidney_masks(dims, range(count)), **defaults | options)


def turn(dims, degrees, axis=(1, 2, 3)):
    """A rotation matrix; `axis` counts only in 3D."""
    axis = np.array((0, 0, 1) if dims == 2 else axis)
    vector = degrees * axis / np.linalg.norm(axis)
    return Rotation.from_rotvec(vector, degrees=True).as_matrix()[:dims, :dims]


def dice(first, second):
    """The Dice `(B,)` of two batches of booleans."""
    first, second = first.flatten(1), second.flatten(1)
    return 2 * (first & second).sum(1) / (first.sum(1) + second.sum(1))


def hearts(dims, seeds, device="cpu", **options):
    """Label maps `(B, 1, *S)` on the grids above. The models of conftest.py have seen 0 to 99."""
    grid = {"shape": SHAPE[dims], "spacing": SPACING[dims]}
    maps = np.stack([sl.synthetic.heart_labels(seed, **grid | options) for seed in seeds])
    return torch.as_tensor(maps, device=device).unsqueeze(1)


def kidney_pair(dims, seed, device="cpu", **second):
    """Booleans `(1, 1, *S)`: a kidney, and along the last axis the mirror image of another."""
    other = kidney_masks(dims, [seed + 1000], device, **second).flip(-1)
    return torch.cat([kidney_masks(dims, [seed], device), other], -1)
