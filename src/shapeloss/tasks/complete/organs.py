"""Which labelled voxels belong to one organ."""

import numpy as np
import scipy

from shapeloss.geometry.components import Pieces
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.settings import Settings

# More organs than a spine has vertebrae, or more pieces than anyone draws, are noise.
MOST_ORGANS, _MOST_PIECES = 32, 2000


class OrganSizes:
    """How far one organ extends: the envelope of the plausible shapes, in the poses of the fit.

    The mean shape would not do, since averaging wipes out thin branches.

    Attributes:
        widths: The most that an organ spans along each axis of the array, `(D,)`.
        ellipsoids: For each organ of the fit, the map `(N, D, D)` that makes its diameters 1.
    """

    def __init__(self, model: FittedModel, to_array: np.ndarray, settings: Settings) -> None:
        frame, summary, (mean, modes) = model.frame, model.summary, model.basis.scaled()
        excess = (mean - settings.envelope * modes.square().sum(0).sqrt()).amin(0)
        cells = (excess <= excess.min().clamp(min=0)).nonzero().numpy() * frame.step
        poses = to_array @ summary.rotations * summary.scales[:, None, None]
        self.widths = np.max([np.ptp(pose @ cells.T, axis=1) for pose in poses], 0) + frame.step
        variances, axes = np.linalg.eigh(np.cov(cells.T, bias=True))
        diameters = 2 * np.sqrt((frame.dims + 2) * variances.clip(min=0)) + frame.step
        self.ellipsoids = np.linalg.inv(poses @ axes * diameters)
        self.longest_mark = settings.longest_mark * self.widths.max()

    def group(self, pieces: Pieces, spacing: np.ndarray, name: str) -> list[np.ndarray]:
        """Gather the pieces into groups that one organ can span, with no gap that it cannot."""
        if len(pieces.sizes) > _MOST_PIECES:
            raise ValueError(
                f"{name} has {len(pieces.sizes)} separate marks, and {_MOST_PIECES} is the limit. "
                "To clean a noisy prediction, use refine."
            )
        start, stop = pieces.corners[:, 0] * spacing, (pieces.corners[:, 1] - 1) * spacing
        if (span := (stop - start).max()) > self.longest_mark:
            raise ValueError(
                f"{name} has a labelled region that is {span:.3g} long, but the model's organs "
                f"reach only {self.widths.max():.3g}. Check the units of the spacing and the order "
                "of its axes, and which label marks the unlabelled voxels."
            )
        if len(start) == 1:
            return [np.zeros(1, int)]
        spans = np.maximum(stop[:, None], stop) - np.minimum(start[:, None], start)
        chains = self._chain(start, stop)
        apart = (spans / self.widths).max(2) + (chains[:, None] != chains)
        tree = scipy.cluster.hierarchy.linkage(apart[np.triu_indices(len(apart), 1)], "complete")
        groups = scipy.cluster.hierarchy.fcluster(tree, 1, "distance")
        if groups.max() > MOST_ORGANS:
            raise ValueError(
                f"{name} has labels so far apart that they need {groups.max()} organs, and "
                f"{MOST_ORGANS} is the limit. Check the units of the spacing."
            )
        return [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def _chain(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Number the boxes `(P, D)` alike if gaps link them that the median organ can bridge."""
        ahead = (start - stop[:, None]).clip(min=0)
        gaps = ahead - ahead.swapaxes(0, 1)
        # To SciPy, a length of 0 is no link.
        links = scipy.sparse.csgraph.minimum_spanning_tree(1 + np.linalg.norm(gaps, axis=2)).tocoo()
        chords = np.linalg.norm(self.ellipsoids @ gaps[links.row, links.col].T, axis=1)
        links.data[np.median(chords, 0) > 1] = 0
        links.eliminate_zeros()
        return scipy.sparse.csgraph.connected_components(links, directed=False)[1]
