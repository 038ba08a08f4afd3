"""Which labelled voxels belong to one organ."""

import numpy as np
import scipy

from shapeloss.geometry.components import Pieces

# More organs than a spine has vertebrae, or more pieces than anyone draws, are noise.
MOST_ORGANS, _MOST_PIECES = 32, 2000
# A gap parts two organs if fewer than this share of the fit's organs could bridge it. Where one
# more organ is expected, the widest gap parts them unless half could.
_LONGEST_SHARE = 0.05


def group_pieces(
    pieces: Pieces,
    spacing: np.ndarray,
    widths: np.ndarray,
    ellipsoids: np.ndarray,
    least: int,
    name: str,
) -> list[np.ndarray]:
    """Gather the pieces into groups that each span no more than one organ's `widths` `(D,)`.

    `ellipsoids` is from `ShapeSpace.ellipsoids`, and `least` is the expected number of organs.
    """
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
    chains = _chain(start, stop, ellipsoids, least)
    spans += chains[:, None] != chains
    tree = scipy.cluster.hierarchy.linkage(spans[np.triu_indices(len(spans), 1)], "complete")
    groups = scipy.cluster.hierarchy.fcluster(tree, 1, "distance")
    if groups.max() > MOST_ORGANS:
        raise ValueError(
            f"The labels of {name} lie so far apart that they need {groups.max()} organs, and "
            f"{MOST_ORGANS} is the limit. Check the units of spacing."
        )
    return [np.flatnonzero(groups == group) for group in np.unique(groups)]


def _chain(start: np.ndarray, stop: np.ndarray, ellipsoids: np.ndarray, least: int) -> np.ndarray:
    """Number the boxes `(P, D)` alike if they are linked by gaps that an organ could bridge."""
    ahead = (start - stop[:, None]).clip(min=0)
    gaps = ahead - ahead.swapaxes(0, 1)
    # To SciPy, a length of 0 is no link.
    links = scipy.sparse.csgraph.minimum_spanning_tree(1 + np.linalg.norm(gaps, axis=2)).tocoo()
    chords = np.linalg.norm(ellipsoids @ gaps[links.row, links.col].T, axis=1)
    longest, median = np.quantile(chords, [_LONGEST_SHARE, 0.5], axis=0)
    widest = median.argsort()[::-1][: least - 1]
    links.data[longest > 1] = 0
    links.data[widest[median[widest] > 1]] = 0
    links.eliminate_zeros()
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]
