"""The scores of `shapeloss evaluate` beside MONAI's metrics, on label maps of many organs.

The predictions are simulated: the labels, bent by a smooth field, with one stray blob each.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from monai import metrics as monai
from monai.networks import one_hot
from scipy import ndimage

from benchmarks.speed.measure import Comparison, Setup, Target, seconds
from shapeloss.io import list_masks, read_mask
from shapeloss.metrics import by_label
from shapeloss.synthetic import kidney_shape

OURS, PEER = "by_label, with topology", "MONAI's four metrics"
ORGANS, TOLERANCE = 13, 3.0
BEND = 1.0  # the field's standard deviation, in voxels

Case = tuple[np.ndarray, tuple[float, ...]]


def run(setup: Setup) -> Iterator[Comparison]:
    """Each case is scored once by both, in turns, whatever the repeats."""
    cases, generator = _cases(setup), np.random.default_rng(0)
    by_label(*[cases[0][0]] * 2)  # imports SciPy's parts
    result = Comparison(f"Scoring {len(cases)} label maps of {ORGANS} organs", {OURS: 0, PEER: 0})
    difference = 0.0
    for truth, spacing in cases:
        scores = _time_both(result, _predict(truth, generator), truth, spacing)
        held = np.unique(truth)[1:] - 1  # of an absent organ MONAI gives NaN
        ours, theirs = scores[OURS][held], scores[PEER][held]
        apart = ours != theirs  # both give infinity for a missed organ
        difference = np.max(np.abs(ours[apart] - theirs[apart]), initial=difference)
    result.targets = [
        Target("times as fast", result.seconds[PEER] / result.seconds[OURS], at_least=5),
        Target("largest difference in any score, in thousandths", 1000 * difference, at_most=1),
    ]
    yield result


def _time_both(result: Comparison, *case: object) -> dict[str, np.ndarray]:
    scores: dict[str, np.ndarray] = {}
    for name, scorer in ((OURS, _ours), (PEER, _monais)):
        result.seconds[name] += seconds(
            lambda name=name, scorer=scorer: scores.update({name: scorer(*case)}),
            torch.device("cpu"),
        )
    return scores


def _ours(prediction: np.ndarray, truth: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    labels = range(1, ORGANS + 1)
    scores = by_label(prediction, truth, spacing=spacing, labels=labels, tolerance=TOLERANCE)
    return np.array([each[:4] for each in scores.values()])


def _monais(prediction: np.ndarray, truth: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    pair = [
        one_hot(torch.from_numpy(each)[None, None], ORGANS + 1, torch.bool)
        for each in (prediction, truth)
    ]
    with warnings.catch_warnings(action="ignore"):  # of absent organs
        columns = [
            monai.compute_dice(*pair, include_background=False),
            monai.compute_hausdorff_distance(*pair, percentile=95, spacing=spacing),
            monai.compute_average_surface_distance(*pair, symmetric=True, spacing=spacing),
            monai.compute_surface_dice(*pair, [TOLERANCE] * ORGANS, spacing=spacing),
        ]
    return torch.cat(columns).T.numpy()


def _cases(setup: Setup) -> list[Case]:
    if setup.data is not None:
        return list(map(read_mask, list_masks(setup.data / "abdomen_ct" / "labelsTr")))
    labels = np.zeros((160, 160, 120), np.uint8)
    for organ in range(ORGANS):
        row, column = 40 * np.array(divmod(organ, 4))
        mask = kidney_shape(organ, shape=(40, 40, 40)).mask
        labels[row : row + 40, column : column + 40, 40:80] = (organ + 1) * mask
    return [(labels, (2.5, 2.5, 3.0))]


def _predict(truth: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    knots = torch.tensor(generator.normal(0, BEND, (1, 3, 12, 12, 12)), dtype=torch.float32)
    field = torch.nn.functional.interpolate(knots, truth.shape, mode="trilinear")[0].numpy()
    prediction = ndimage.map_coordinates(truth, np.indices(truth.shape) + field, order=0)
    corner = generator.integers(np.array(truth.shape) - 4)
    prediction[tuple(map(slice, corner, corner + 4))] = generator.integers(1, ORGANS + 1)
    return prediction
