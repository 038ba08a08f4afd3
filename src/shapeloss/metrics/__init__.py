"""Scores for one case at a time, held as arrays or tensors without batch or channel axes.

A mask is boolean or holds whole numbers, and all that is not zero is foreground. Compare one
class by passing `labels == 2`. Lengths are in the units of `spacing`.
"""

from shapeloss.metrics.components import largest_component, stray_components
from shapeloss.metrics.masks import otsu_mask
from shapeloss.metrics.overlap import dice, etdrs_regions, regional_dice
from shapeloss.metrics.surface import (
    SurfaceDistances,
    hausdorff,
    hd95,
    mean_surface_distance,
    surface_distances,
)

__all__ = [
    "SurfaceDistances",
    "dice",
    "etdrs_regions",
    "hausdorff",
    "hd95",
    "largest_component",
    "mean_surface_distance",
    "otsu_mask",
    "regional_dice",
    "stray_components",
    "surface_distances",
]
