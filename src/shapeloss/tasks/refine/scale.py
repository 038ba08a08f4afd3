"""The scale of a network's logits, which may differ between the tiles or slices of one scan."""

import itertools

import numpy as np

from shapeloss.tasks.refine.certainty import SURE, usual_margin

# A network's margins leave no gap of this factor. Beyond one, a user has barred a class.
_GAP = 4
_LEAST_SCALE = 1e-3


def logit_scale(
    margins: np.ndarray, labels: np.ndarray, own: np.ndarray, classes: list[int]
) -> np.ndarray:
    """For each voxel of a crop: 1, but less in a part that is weak all over, and more if barred.

    Doubt about an outline has sure voxels all around it. Where even the background is weak, right
    up to the crop's border, the logits are only smaller.
    """
    high = np.sort(margins[(margins >= usual_margin(margins[own])) & (margins > 0)])
    ceiling = high[:-1][high[1:] > _GAP * high[:-1]].min(initial=np.inf)
    envelope = _envelope(margins.clip(max=ceiling))
    groups = (envelope[labels == label] for label in classes)
    sure = SURE * max(usual_margin(group) for group in groups if len(group))
    if sure == 0:
        return np.ones_like(margins)
    return np.maximum((envelope / sure).clip(_LEAST_SCALE, 1), margins / ceiling)


def _envelope(values: np.ndarray) -> np.ndarray:
    """The lowest maximum of any slice through each voxel, or any orthant with its corner there.

    That fills each dip, but keeps a step or a ramp in any direction exactly.
    """
    axes, lowest = range(values.ndim), np.full_like(values, np.inf)
    for steps in itertools.product((1, -1), repeat=values.ndim):
        turned = tuple(slice(None, None, step) for step in steps)
        highest = values[turned].copy()
        for axis in axes:
            np.maximum.accumulate(highest, axis, out=highest)
        np.minimum(lowest, highest[turned], out=lowest)
    for axis in axes:
        np.minimum(lowest, values.max(tuple(set(axes) - {axis}), keepdims=True), out=lowest)
    return lowest
