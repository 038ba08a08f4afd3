"""Scores with one value for each patient, since a patient's scans are not independent."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from benchmarks.accuracy.simulated import OCT_SPACING
from benchmarks.datasets import Cases
from shapeloss import metrics

Scores = dict[str, list[float]]


def score_structures(logits: Tensor, cases: Cases, spacing: Sequence[float]) -> Scores:
    """The structures' mean Dice and HD95, the same of their largest pieces, and each one's Dice."""
    rows, structures = [], range(1, logits.shape[1])
    for labels, truth in zip(
        logits.max(1).indices.numpy(), cases.labels[:, 0].numpy(), strict=True
    ):
        each = np.array([_compare(labels == k, truth == k, spacing) for k in structures])
        row = dict(zip(("dice", "hd95", "largest dice", "largest hd95"), each.mean(0), strict=True))
        rows.append(row | {f"dice {k}": each[k - 1, 0] for k in structures if len(structures) > 1})
    return _by_patient(rows, cases.patients)


def score_regions(logits: Tensor, cases: Cases) -> Scores:
    """As the amplified-target paper does: one Otsu threshold for each eye, and Dice by region."""
    rows, patients = [], list(dict.fromkeys(cases.patients))
    for patient in patients:
        slices = np.array(cases.patients) == patient
        mask = metrics.otsu_mask(logits[slices].softmax(1)[:, 1])
        regions = metrics.etdrs_regions(mask.shape, spacing=OCT_SPACING)
        dice = metrics.regional_dice(mask, cases.labels[slices, 0], regions)
        rows.append({region: 100 * value for region, value in dice.items()})
    return _by_patient(rows, patients)


def score_lesions(logits: Tensor, cases: Cases) -> Scores:
    """Likewise for single B-scans of unknown width: the central sixth, and the whole scan."""
    rows, patients, width = [], list(dict.fromkeys(cases.patients)), logits.shape[-1]
    for patient in patients:
        scans = np.array(cases.patients) == patient
        mask, truth = metrics.otsu_mask(logits[scans].softmax(1)[:, 1]), cases.labels[scans, 0]
        centre = (..., slice(round(5 / 12 * width), round(7 / 12 * width)))
        dice = {
            "centre": metrics.dice(mask[centre], truth[centre]),
            "whole": metrics.dice(mask, truth),
        }
        rows.append({region: 100 * value for region, value in dice.items()})
    return _by_patient(rows, patients)


def _compare(mask: np.ndarray, truth: np.ndarray, spacing: Sequence[float]) -> list[float]:
    # An empty prediction is as far off as the image allows; leaving it out would reward it.
    diagonal = math.hypot(*np.multiply(mask.shape, spacing))

    def measure(mask: np.ndarray) -> list[float]:
        hd95 = metrics.hd95(mask, truth, spacing=spacing)
        return [100 * metrics.dice(mask, truth), min(hd95, diagonal)]

    whole, largest = measure(mask), metrics.largest_component(mask)
    return whole + (whole if (largest == mask).all() else measure(largest))


def _by_patient(rows: list[dict[str, float]], patients: list[str]) -> Scores:
    _, owners = np.unique(patients, return_inverse=True)
    sums = {name: np.bincount(owners, [row[name] for row in rows]) for name in rows[0]}
    return {name: (total / np.bincount(owners)).round(2).tolist() for name, total in sums.items()}
