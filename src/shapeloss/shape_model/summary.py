"""What a fit learnt about its masks, beyond the shapes themselves."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class FitSummary:
    """One entry per fitted mask, `N` in all, and the spectrum of the PCA.

    "Held out" means under a PCA fitted without the mask's fifth of the data. The alignment is
    shared, and Dice is measured on the model's grid.

    Attributes:
        spacing: The masks' common spacing, or `None` if they differed.
        names: The masks' names.
        variance_ratios: The share of the variance in each mode, those not kept included.
        rotations: `(N, D, D)`.
        translations: `(N, D)`.
        scales: `(N,)`.
        overlaps: The share of the reference that each mask covers when aligned by its moments.
        held_out_dice: The Dice of each mask's reconstruction.
        held_out_scores: Each mask's `ShapeModel.score`.
    """

    spacing: tuple[float, ...] | None
    names: tuple[str, ...]
    variance_ratios: np.ndarray
    rotations: np.ndarray
    translations: np.ndarray
    scales: np.ndarray
    overlaps: np.ndarray
    held_out_dice: np.ndarray
    held_out_scores: np.ndarray
