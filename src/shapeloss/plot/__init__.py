"""Pictures, on matplotlib. Needs the extra `[plot]`.

Each function draws on the axes that it is given, or on a new figure, and returns them. Images are
arrays or tensors of one case, without batch or channel axes.
"""

from shapeloss._utils.extras import needs_extra

with needs_extra("plot"):
    from shapeloss.plot.images import prediction, standard_view, weight_map
    from shapeloss.plot.modes import mean_shape, mode_contours, variance_curve
    from shapeloss.plot.surfaces import mode_surfaces
    from shapeloss.plot.training import term_weights, terms

__all__ = [
    "mean_shape",
    "mode_contours",
    "mode_surfaces",
    "prediction",
    "standard_view",
    "term_weights",
    "terms",
    "variance_curve",
    "weight_map",
]
