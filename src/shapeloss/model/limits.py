"""What counts as a usual organ, drawn from the masks of the fit."""

from dataclasses import dataclass

import numpy as np

from shapeloss.model.summary import FitSummary


@dataclass(frozen=True)
class Limits:
    """Plain numbers, so that using them on a device costs no copy.

    Attributes:
        smallest_scale: Of the fitted masks.
        largest_scale: Of the fitted masks.
        least_overlap: Below this share of the reference, a mask is not one whole organ.
    """

    smallest_scale: float
    largest_scale: float
    least_overlap: float

    @classmethod
    def of(cls, summary: FitSummary) -> "Limits":
        """The limits of a fit."""
        return cls(
            smallest_scale=float(summary.scales.min()),
            largest_scale=float(summary.scales.max()),
            # A few masks understate the variety, hence the cap.
            least_overlap=min(0.8 * float(np.quantile(summary.overlaps, 0.05)), 0.6),
        )
