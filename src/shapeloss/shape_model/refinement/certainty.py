"""How sure a network is of each voxel, against how sure it usually is in the same case.

So the logits' scale does not matter. Nor does their smoothness: every network is less sure near a
surface, and a voxel is compared only with others as deep in its structure. One weak voxel proves
little, so doubt takes a neighbourhood of them.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.shape_model.structures import Structures, select_labels

# A margin is weak under this share of the usual one. Those of a correct prediction vary too, but
# seldom by so much.
WEAK = 0.5
# From this share of the usual margin deep in its structure, a voxel never changes. So the surest
# quarter of every structure stays.
_SURE = 0.8
# A neighbourhood reaches this many radii of the organ each way. Doubt begins and is full at these
# mean weaknesses in it, where a margin of 0 counts 1. Networks trained on 10 scans average 0.02.
_REACH, _LEAST_WEAKNESS, _FULL_WEAKNESS = 0.4, 0.002, 0.02
# The usual margin is this quantile, since in a poor prediction the median voxel is unsure itself.
_QUANTILE = 0.75
# Logits level off within this many voxels of a surface. Depths count as equal to a quarter voxel.
_DEPTH, _LEVELS_PER_VOXEL = 6, 4
# Plenty for a quantile, and quick to sort.
_SAMPLES = 100_000


class Classes:
    """The background and the labels of a model's structures.

    Attributes:
        labels: `K` of them, in order.
        members: Whether each is in each structure, `(K, C)`.
        kinds: The rows of labels that are in the same structures. The background's come first.
    """

    def __init__(self, structures: Structures) -> None:
        self.structures = structures
        self.labels = sorted({0}.union(*structures))
        self.members = torch.tensor([[label in s for s in structures] for label in self.labels])
        patterns = self.members.unique(dim=0)
        self.kinds = [(self.members == row).all(1).nonzero()[:, 0].tolist() for row in patterns]

    def margins(self, logits: Tensor) -> np.ndarray:
        """By how much the likeliest kind beats the next, given `Prediction.logits`."""
        best, second = logits[-1], torch.full_like(logits[0], -math.inf)
        for rows in self.kinds:
            own = pool(logits, rows)
            best, second = torch.maximum(best, own), torch.maximum(second, torch.minimum(best, own))
        return (best - second).numpy()

    def log_odds(self, logits: Tensor) -> Tensor:
        """By how much each structure beats the other labels: from `(K, ...)` to `(C, ...)`."""
        return torch.stack([logits[own].amax(0) - logits[~own].amax(0) for own in self.members.T])


def pool(logits: Tensor, rows: list[int]) -> Tensor:
    """The highest of some classes' logits."""
    return logits[rows[0]] if len(rows) == 1 else logits[rows].amax(0)


class Certainty(NamedTuple):
    """Of the voxels around one organ.

    Attributes:
        doubt: By how much each margin falls short of a sure one, where its neighbourhood is weak.
        sure: Voxels whose margin is neither weak, nor less than its doubt.
        inside: The usual margin of the organ's voxels.
        outside: That of the background.
    """

    doubt: Tensor
    sure: np.ndarray
    inside: float
    outside: float


def measure_certainty(
    margins: np.ndarray,
    labels: np.ndarray,
    own: np.ndarray,
    classes: Classes,
    spacing: tuple[float, ...],
    radius: float,
) -> Certainty:
    """The certainty in a crop, where the organ's voxels are `own`, and its usual size `radius`."""
    weakness, doubt = np.zeros((2, *margins.shape), margins.dtype)
    deep, outside = np.zeros_like(own), math.inf
    for rows in classes.kinds:
        mask = select_labels(labels, np.take(classes.labels, rows)) & (own | (labels == 0))
        values = margins[mask]
        if len(values) == 0:
            continue
        usual = _usual(values)
        outside = usual if rows == [0] else outside
        doubt[mask] = (_SURE * usual - values).clip(min=0)
        if values.min() < WEAK * usual:
            local = _usual_by_level(values, _depth_levels(mask, spacing)).clip(1e-30, usual)
            weakness[mask] = (1 - values / (WEAK * local)).clip(min=0)
            # A surface may pass through any voxel beside it, and a thin structure has no others.
            deep |= scipy.ndimage.binary_erosion(mask, border_value=1)
    window = [2 * round(_REACH * radius / step) + 1 for step in spacing]
    around = scipy.ndimage.uniform_filter(weakness * deep, window) if deep.any() else 0
    doubt *= np.clip((around - _LEAST_WEAKNESS) / (_FULL_WEAKNESS - _LEAST_WEAKNESS), 0, 1)
    sure = (weakness == 0) & (doubt <= margins)
    return Certainty(torch.from_numpy(doubt), sure, float(np.median(margins[own])), outside)


def _usual(values: np.ndarray) -> float:
    sample = values[:: len(values) // _SAMPLES + 1]
    rank = int(_QUANTILE * len(sample))
    return float(np.partition(sample, rank)[rank])


def _depth_levels(mask: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """A number for each voxel's depth. Logits may follow the depth in voxels, or in millimetres."""
    inside, levels = torch.from_numpy(mask)[None, None], 0
    for steps in {(1.0,) * mask.ndim, tuple(step / min(spacing) for step in spacing)}:
        depth = -distance_map(inside, torch.tensor([steps]), float(_DEPTH))[0, 0].numpy()[mask]
        level = (depth * _LEVELS_PER_VOXEL).round().astype(np.int16)
        levels = levels * (_DEPTH * _LEVELS_PER_VOXEL + 1) + level
    return np.asarray(levels)


def _usual_by_level(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order, counts = np.argsort(levels, kind="stable"), np.bincount(levels)
    groups = np.split(values[order], counts.cumsum()[:-1])
    return np.array([_usual(group) if len(group) else 0 for group in groups], values.dtype)[levels]
