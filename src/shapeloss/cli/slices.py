"""Volumes as stacks of slices, for 2D models of scans whose slices lie far apart."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shapeloss.api import ShapeModel

SLICE = ", slice "
"""Stands between a file's name and a slice's number, in the names of a fit."""

_EQUAL_STEPS = 0.99  # resampling to cubes leaves their sides unequal by less
_USUAL_SHARE = 0.95  # as for `ShapeModel.threshold`


def slice_axis(
    spacing: Sequence[float] | None, *, oriented: bool
) -> tuple[int, tuple[float, ...] | None]:
    """The axis across the slices, and the spacing within one.

    It is the coarsest. Of equals it is the axial one, or in a file that is not `oriented` the
    first, as a TIFF's pages.
    """
    if spacing is None:
        return 0, None
    coarsest = [axis for axis in range(3) if spacing[axis] >= _EQUAL_STEPS * max(spacing)]
    axis = coarsest[-1 if oriented else 0]
    return axis, (*spacing[:axis], *spacing[axis + 1 :])


def volume_threshold(model: ShapeModel) -> float:
    """The threshold for the worst of a volume's slices, which often exceeds that for one slice."""
    scores = defaultdict(list)
    for name, score in zip(model.summary.names, model.summary.held_out_scores, strict=True):
        scores[name.rpartition(SLICE)[0]].append(score)
    return max(model.threshold, float(np.quantile(list(map(max, scores.values())), _USUAL_SHARE)))
