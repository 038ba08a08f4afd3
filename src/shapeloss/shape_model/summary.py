"""What a fit learnt about its masks, beyond the shapes themselves."""

from dataclasses import dataclass

import numpy as np

from shapeloss.shape_model.structures import Structures


@dataclass(frozen=True, eq=False)
class FitSummary:
    """One entry per fitted organ, `N` in all, and the spectrum of the PCA. `C` counts structures.

    "Held out" means under a PCA fitted without the organ's fifth of the data. The alignment is
    shared, and Dice is measured on the model's grid. Files of format 1 hold nothing after
    `held_out_scores`. Loading fills those attributes from the mean shape, or with zeros.

    Attributes:
        spacing: The masks' common spacing, or `None` if they differed.
        names: The masks' names. Organs of one mask end in " #1", " #2" and so on.
        variance_ratios: The share of the variance in each mode, those not kept included.
        rotations: `(N, D, D)`.
        translations: `(N, D)`.
        scales: `(N,)`.
        overlaps: The share of the reference that each organ covers when aligned by its moments.
        held_out_dice: The Dice of each organ's reconstruction, as a mean over its structures.
        held_out_scores: How unusual each organ's shape is, on the scale of `ShapeModel.score`.
        structures: The labels of each structure, or `None` for the whole foreground.
        labels: The positive labels that the structures held. Binary masks hold the label 1.
        neighbours: For each structure, the numbers of those that it usually touches.
        instances: How many organs an image usually has.
        axes: Where the arrays' axes point in the patient, such as `"RAS"`, if the fit was told.
        spacing_per_mask: Whether each mask came with a spacing of its own, as files do.
        left_out: The reason for each mask or organ that was not fitted, by name.
        notes: Any text that was given to the fit.
        sources: The place of each organ's mask among those given, `(N,)`.
        sides: Which of the usual instances each organ is, `(N,)`. They are numbered along the axis
            on which they lie furthest apart.
        organ_counts: The number of organs in each mask that had any, cut ones included.
        extents: The physical size of each organ's image, `(N, D)`.
        volumes: Of each structure, `(N, C)`.
        pieces: The number of pieces `(N, C + 1)` of each structure, and last of their union.
        holes: The same for holes. Neither counts those under 0.5% of the structure's volume.
        occupancy: The mean of the aligned masks on the model's grid, `(C, *G)`.
        structure_dice: The held-out Dice of each structure, `(N, C)`.
        unusual_rows: The organs with the highest scores, six at most.
        unusual_sections: Their aligned labels, in the central section across each axis (in 2D,
            the one plane). The shape is `(organs, sections, side, side)`, centred and padded.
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
    structures: Structures | None
    labels: tuple[int, ...]
    neighbours: tuple[tuple[int, ...], ...]
    instances: int
    axes: str | None
    spacing_per_mask: bool
    left_out: dict[str, str]
    notes: dict[str, str]
    sources: np.ndarray
    sides: np.ndarray
    organ_counts: np.ndarray
    extents: np.ndarray
    volumes: np.ndarray
    pieces: np.ndarray
    holes: np.ndarray
    occupancy: np.ndarray
    structure_dice: np.ndarray
    unusual_rows: np.ndarray
    unusual_sections: np.ndarray
