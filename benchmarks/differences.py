"""Paired differences that vary both with the seed and with the patient."""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Difference(NamedTuple):
    """A mean, its 95% interval's half-width (NaN with one seed), and Wilcoxon's p."""

    mean: float
    margin: float
    p: float


def paired_difference(differences: np.ndarray) -> Difference:
    """Summarise a `(seeds, patients)` table of an arm's scores minus its baseline's.

    Seeds and patients are crossed random effects: the mean's variance comes from a two-way analysis
    of variance, and its degrees of freedom from Satterthwaite's formula. The Wilcoxon test is the
    papers': over patients, here averaged over seeds, so it is blind to the luck of a training.
    """
    seeds, patients = differences.shape
    mean, by_seed, by_patient = differences.mean(), differences.mean(1), differences.mean(0)
    p = stats.wilcoxon(by_patient).pvalue if by_patient.any() else 1.0
    if seeds < 2:
        return Difference(mean, np.nan, p)

    freedoms = np.array([seeds - 1, patients - 1, (seeds - 1) * (patients - 1)])
    noise = ((differences - by_seed[:, None] - by_patient + mean) ** 2).sum() / freedoms[2]
    # Each of the first two mean squares includes the noise, so neither can truly be below it.
    squares = np.maximum([patients * by_seed.var(ddof=1), seeds * by_patient.var(ddof=1)], noise)
    parts = np.append(squares, -noise) / differences.size
    if parts.sum() == 0:
        return Difference(mean, 0.0, p)
    freedom = max(parts.sum() ** 2 / (parts**2 / freedoms).sum(), freedoms.min())
    return Difference(mean, stats.t.ppf(0.975, freedom) * np.sqrt(parts.sum()), p)
