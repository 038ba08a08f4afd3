"""What counts as a usual organ, drawn from the masks of the fit."""

from dataclasses import dataclass

import numpy as np

from shapeloss.shape_model.summary import FitSummary

# Pieces and holes below this share of a structure's volume are label noise: most of KiTS's scans
# have some, and the largest reaches 0.4%.
NEGLIGIBLE_SHARE = 0.005


def spread_of(scales: np.ndarray) -> float:
    """The standard deviation of their logarithms, with a floor since a few masks understate it."""
    return max(float(np.log(scales).std()), 0.05)


@dataclass(frozen=True)
class Limits:
    """Plain numbers, so that using them on a device costs no copy.

    Attributes:
        smallest_scale: Of the fitted masks.
        largest_scale: Of the fitted masks.
        scale_spread: The standard deviation of their scales' logarithms.
        least_overlap: Below this share of the reference, a mask is not one whole organ.
    """

    smallest_scale: float
    largest_scale: float
    scale_spread: float
    least_overlap: float

    @property
    def plausible_scales(self) -> tuple[float, float]:
        """The range of the fit, widened as far as nnU-Net's scaling augmentation goes."""
        return self.smallest_scale / 1.4, self.largest_scale * 1.4

    @classmethod
    def of(cls, summary: FitSummary) -> "Limits":
        """The limits of a fit."""
        return cls(
            smallest_scale=float(summary.scales.min()),
            largest_scale=float(summary.scales.max()),
            scale_spread=spread_of(summary.scales),
            # A few masks understate the variety, hence the cap.
            least_overlap=min(0.8 * float(np.quantile(summary.overlaps, 0.05)), 0.6),
        )
