"""What counts as a usual organ, drawn from the masks of the fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shapeloss.shape_model.summary import FitSummary

# An image is in the wrong units if it spans under a quarter of the smallest organ's radius, or if
# one voxel is as wide as the largest organ.
_LEAST_VIEW, _WIDEST_VOXEL = 0.25, 2.0

ABSURD_SIZE = 5.0
"""A length this many times off points to wrong units. The mildest, centimetres, give 10."""


def spread_of(scales: np.ndarray) -> float:
    """The standard deviation of their logarithms, with a floor since a few masks understate it."""
    return max(float(np.log(scales).std()), 0.05)


@dataclass(frozen=True)
class Limits:
    """Plain numbers, so that using them on a device costs no copy.

    Attributes:
        radius: The typical organ's.
        smallest_scale: Of the fitted masks.
        largest_scale: Of the fitted masks.
        scale_spread: The standard deviation of their scales' logarithms.
        least_overlap: Below this share of the reference, a mask is not one whole organ.
    """

    radius: float
    smallest_scale: float
    largest_scale: float
    scale_spread: float
    least_overlap: float

    @property
    def plausible_scales(self) -> tuple[float, float]:
        """The range of the fit, widened as far as nnU-Net's scaling augmentation goes."""
        return self.smallest_scale / 1.4, self.largest_scale * 1.4

    @classmethod
    def of(cls, summary: FitSummary, radius: float) -> "Limits":
        """The limits of a fit."""
        return cls(
            radius=radius,
            smallest_scale=float(summary.scales.min()),
            largest_scale=float(summary.scales.max()),
            scale_spread=spread_of(summary.scales),
            # A few masks understate the variety, hence the cap.
            least_overlap=min(0.8 * float(np.quantile(summary.overlaps, 0.05)), 0.6),
        )


def in_right_units(limits: Sequence[Limits], spacing: Tensor, size: Sequence[int]) -> Tensor:
    """Whether `(B,)` images of this size could show each organ. A NaN has a cause of its own."""
    least_view = max([one.radius * one.smallest_scale for one in limits]) * _LEAST_VIEW
    widest_step = min([one.radius * one.largest_scale for one in limits]) * _WIDEST_VOXEL
    view = torch.stack([spacing[:, axis] * n for axis, n in enumerate(size)]).amax(0)
    return ~((view <= least_view) | (spacing.amin(1) >= widest_step))
