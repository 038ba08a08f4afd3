"""Which labelled voxels belong to one organ."""

import numpy as np
import scipy

from shapeloss.geometry.components import Pieces

# More organs than a spine has vertebrae, or more pieces than anyone draws, are noise.
_MOST_ORGANS, _MOST_PIECES = 32, 2000


def group_pieces(
    pieces: Pieces, spacing: np.ndarray, widths: np.ndarray, name: str
) -> list[np.ndarray]:
    """Gather the pieces into groups that each span no more than one organ's `widths` `(D,)`."""
    if len(pieces.sizes) > _MOST_PIECES:
        raise ValueError(
            f"{name} has {len(pieces.sizes)} separate marks, and {_MOST_PIECES} is the limit. "
            "To clean a noisy prediction, use refine."
        )
    start, stop = pieces.corners[:, 0] * spacing, (pieces.corners[:, 1] - 1) * spacing
    spans = ((np.maximum(stop[:, None], stop) - np.minimum(start[:, None], start)) / widths).max(2)
    if (span := (stop - start).max()) > 1.5 * widths.max():
        raise ValueError(
            f"{name} has a labelled region that is {span:.3g} long, but the model's organs reach "
            f"only {widths.max():.3g}. Check the units of spacing and the order of its axes, "
            "and that unlabelled voxels hold ignore_index."
        )
    if len(spans) == 1:
        return [np.zeros(1, int)]
    tree = scipy.cluster.hierarchy.linkage(spans[np.triu_indices(len(spans), 1)], "complete")
    groups = scipy.cluster.hierarchy.fcluster(tree, 1, "distance")
    if groups.max() > _MOST_ORGANS:
        raise ValueError(
            f"The labels of {name} lie so far apart that they need {groups.max()} organs, and "
            f"{_MOST_ORGANS} is the limit. Check the units of spacing."
        )
    return [np.flatnonzero(groups == group) for group in np.unique(groups)]
