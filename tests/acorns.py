"""A 2D anatomy of touching structures: a core (1) in a shell (2), under a lopsided cap (3)."""

import functools

import numpy as np
import torch

import shapeloss as sl

SIZE = (48, 40)


def acorn(seed, *, degrees=0.0, scale=1.0, shell=0.0, size=SIZE):
    """A label map. `shell` thickens the shell inwards, and `degrees` adds to the drawn angle."""
    rng = np.random.default_rng(seed)
    angle = np.radians(rng.normal(0, 8) + degrees)
    y, x = np.moveaxis(
        np.moveaxis(np.indices(size), 0, -1) - np.divide(size, 2) - rng.normal(0, 1.5, 2), -1, 0
    )
    scale *= np.exp(rng.normal(0, 0.06))
    u, v = (
        (y * np.cos(angle) + x * np.sin(angle)) / scale,
        (x * np.cos(angle) - y * np.sin(angle)) / scale,
    )
    length, width, cap = rng.normal([18, 10, 6], [1.2, 0.8, 0.6])
    wall, labels = 3.5 + shell, np.zeros(size, int)
    labels[np.hypot((u - 6) / (cap + 2), (v - 2) / cap) < 1] = 3
    labels[(np.hypot((u - 4) / length, v / width) < 1) & (u < 4)] = 2
    labels[(np.hypot((u - 4) / (length - wall), v / (width - wall)) < 1) & (u < 4)] = 1
    return labels


def acorns(seeds, **options):
    """Label maps `(B, *S)`. The models have seen the seeds below 100."""
    return torch.as_tensor(np.stack([acorn(seed, **options) for seed in seeds]))


@functools.cache
def acorn_model(structures=(1, 2, 3)):
    masks = acorns(range(40))
    return sl.fit_shape_model(
        masks, structures=structures, cells=2000, pose="moments", modes=8, progress=False
    )


def clicked(labels, count=2):
    """`count` voxels of each label of each sample; all others are -100."""
    rng, partial = np.random.default_rng(0), np.full(labels.shape, -100)
    for clicks, truth in zip(partial, labels.cpu().numpy(), strict=True):
        for label in np.unique(truth):
            clicks.flat[rng.choice(np.flatnonzero(truth == label), count)] = label
    return torch.as_tensor(partial, device=labels.device)


def mean_dice(predicted, labels):
    """Over the three structures, of the whole batch."""
    pairs = [(predicted == label, labels == label) for label in (1, 2, 3)]
    return np.mean([(2 * (a & b).sum() / (a.sum() + b.sum())).item() for a, b in pairs])
