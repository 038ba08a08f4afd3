"""How sure a network is of each voxel, against how sure it usually is in the same case.

So the logits' scale does not matter. Nor does their smoothness: every network is less sure near a
surface, and a voxel is compared only with others as deep in its structure. One weak voxel proves
little, so doubt takes a neighbourhood of them, in which the network wavers between two labels.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.structures import Structures

# A margin is weak under this share of the usual one. Those of a correct prediction vary too, but
# seldom by so much.
WEAK = 0.5
# From this share of its label's usual margin, a voxel is never in doubt.
SURE = 0.8
# A margin lies on a slope if a neighbour's is under the first share of it, and it is itself under
# the second share of one within two voxels.
_FALL, _RISE = 0.3, 0.4
# A neighbourhood reaches this many radii of the organ each way. Doubt begins at this mean weakness
# of wavering voxels in it, where a margin of 0 counts 1, and is full at three times as much.
# The figures are for 2D and 3D. Blurring fills the clefts of a volume, which looks like wavering.
_REACH, _LEAST_WAVERING = {2: 0.8, 3: 0.4}, {2: 0.0005, 3: 0.002}
# But it reaches this many voxels at least, or one voxel would be enough for doubt in a small organ.
_LEAST_REACH = 4
# Within two voxels of a surface, a network's margins grow 3 to 8 times, and those of a resampled
# mask 13 times or more. A network's then have up to 0.85 of their size two voxels further on, and
# resampled ones have levelled off.
_STEEPEST, _LEVEL = 9.0, 0.93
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

    def depths(self, sdm: Tensor) -> Tensor:
        """How deep in each class these distance maps put a voxel: from `(C, ...)` to `(K, ...)`."""
        signs = 1 - 2 * self.members.view(*self.members.shape, *[1] * (sdm.ndim - 1))
        return torch.stack([(sdm * sign).amin(0) for sign in signs])

    def of_labels(self, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Of `values` `(K, ...)`, those of each voxel's own label, or 0 if the model lacks it."""
        return np.select([labels == label for label in self.labels], values)


def pool(logits: Tensor, rows: list[int]) -> Tensor:
    """The highest of some classes' logits."""
    return logits[rows[0]] if len(rows) == 1 else logits[rows].amax(0)


class Certainty(NamedTuple):
    """Of the voxels around one organ.

    Attributes:
        shortfall: By how much each margin falls short of a sure one.
        doubt: The same, but only where the network wavers nearby.
        weak: Voxels whose margin is weak for their label and depth.
        deep: Voxels that do not lie on a surface.
        sure: Voxels whose margin is neither weak, nor less than its doubt.
        inside: The usual margin of the organ's voxels.
        outside: That of the background.
    """

    shortfall: np.ndarray
    doubt: np.ndarray
    weak: np.ndarray
    deep: np.ndarray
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
    weakness, shortfall = np.zeros((2, *margins.shape), margins.dtype)
    free, deep, outside = own | (labels == 0), np.zeros_like(own), math.inf
    for rows in classes.kinds:
        members = np.take(classes.labels, rows)
        kind, levels = select_labels(labels, members) & free, None
        # A surface may pass through any voxel beside it, and a thin structure has no others.
        deep |= scipy.ndimage.binary_erosion(kind, border_value=1)
        for label in members:  # a network may be less sure of a tumour than of its kidney
            mask = kind & (labels == label)
            values = margins[mask]
            if len(values) == 0:
                continue
            usual = usual_margin(values)
            outside = usual if label == 0 else outside
            shortfall[mask] = (SURE * usual - values).clip(min=0)
            if values.min() < WEAK * usual:
                levels = _depth_levels(kind, spacing) if levels is None else levels
                local = _usual_by_depth(values, levels[mask[kind]], deep[mask]).clip(1e-30, usual)
                weakness[mask] = (1 - values / (WEAK * local)).clip(min=0)
    weak, doubt = weakness > 0, np.zeros_like(shortfall)
    wavering = _wavering(margins, labels, weak & deep, free & ~deep)
    if wavering.any():
        reach, least = _REACH[own.ndim] * radius, _LEAST_WAVERING[own.ndim]
        window = [2 * max(round(reach / step), _LEAST_REACH) + 1 for step in spacing]
        around = scipy.ndimage.uniform_filter(weakness * wavering, window)
        doubt = shortfall * ((around - least) / (2 * least)).clip(0, 1)
    sure = ~weak & (doubt <= margins)
    return Certainty(shortfall, doubt, weak, deep, sure, float(np.median(margins[own])), outside)


def _wavering(
    margins: np.ndarray, labels: np.ndarray, candidates: np.ndarray, surface: np.ndarray
) -> np.ndarray:
    """Those `candidates` that lie on a long slope of the margin towards 0.

    An average of sharp predictions has weak margins too, but in flat steps. A resampled one has
    slopes, but they are short, and end in certainty.
    """
    if not (candidates.any() and surface.any()):
        return np.zeros_like(candidates)
    filters = scipy.ndimage
    highest = filters.maximum_filter(margins, 5)
    edge, near = usual_margin(margins[surface]), usual_margin(highest[surface])
    if near > _STEEPEST * edge:
        return np.zeros_like(candidates)
    wavering = candidates & (margins < edge) & (margins < _RISE * highest)
    if wavering.any():
        wavering &= filters.minimum_filter(margins, 3) < _FALL * margins
    if margins.ndim == 3 and wavering.any():
        further = usual_margin(filters.maximum_filter(highest, 5)[surface])
        if near > _LEVEL * further:  # a short slope still reaches past an edge of a surface voxel
            edges = filters.generate_binary_structure(3, 2)
            wavering &= filters.morphological_gradient(labels.astype("i4"), footprint=edges) == 0
    return wavering


def usual_margin(values: np.ndarray) -> float:
    """The one that is typical of these margins."""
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


def _usual_by_depth(values: np.ndarray, levels: np.ndarray, deep: np.ndarray) -> np.ndarray:
    """The usual margin at each voxel's depth. Inside, it is at least that of the surface."""
    order, counts = np.argsort(levels, kind="stable"), np.bincount(levels)
    groups = np.split(values[order], counts.cumsum()[:-1])
    usual = np.array([usual_margin(g) if len(g) else 0 for g in groups], values.dtype)[levels]
    return usual if deep.all() else np.maximum(usual, deep * usual_margin(values[~deep]))
