"""Scores for one case at a time, held as arrays or tensors without batch or channel axes.

`by_label` scores label maps. The other functions take masks: booleans, or whole numbers of which
the positive ones are foreground. Where a target is negative, as -100 is, the prediction does not
count. Lengths are in the units of `spacing`.
"""

from shapeloss.metrics.components import Topology, largest_component, stray_components, topology
from shapeloss.metrics.label_maps import LabelScores, by_label
from shapeloss.metrics.masks import otsu_mask
from shapeloss.metrics.overlap import dice, etdrs_regions, regional_dice
from shapeloss.metrics.surface import (
    SurfaceDistances,
    hausdorff,
    hd95,
    mean_surface_distance,
    surface_dice,
    surface_distances,
)

__all__ = [
    "LabelScores",
    "SurfaceDistances",
    "Topology",
    "by_label",
    "dice",
    "etdrs_regions",
    "hausdorff",
    "hd95",
    "largest_component",
    "mean_surface_distance",
    "otsu_mask",
    "regional_dice",
    "stray_components",
    "surface_dice",
    "surface_distances",
    "topology",
]
