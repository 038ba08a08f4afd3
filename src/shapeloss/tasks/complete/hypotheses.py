"""The ways in which an organ may lie, each as a Gaussian prior on its pose."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.pose import Pose
from shapeloss.geometry.rotation import count_angles, rotation_matrix
from shapeloss.shape_model.fitted import FittedModel


class Hypotheses(NamedTuple):
    """`H` priors.

    Attributes:
        rotation: The mean, `(H, D, D)`.
        centre: The mean of translation, rotation vector and log scale, `(H, 4 or 7)`.
        spread: Their standard deviations.
        log_weight: `(H,)`.
        usual: Whether the organ lies along the axes that it had in the fit, `(H,)`.
    """

    rotation: Tensor
    centre: Tensor
    spread: Tensor
    log_weight: Tensor
    usual: Tensor

    def select(self, rows: Tensor) -> "Hypotheses":
        """Some of them."""
        return Hypotheses(*(part[rows] for part in self))

    def decode(self, unknowns: Tensor) -> tuple[Pose, Tensor]:
        """The poses and the modes' coefficients, from both `(H, P)` in standard deviations."""
        dims, size = self.rotation.shape[1], self.centre.shape[1]
        values = self.centre + self.spread * unknowns[:, :size]
        rotation = rotation_matrix(values[:, dims:-1]) @ self.rotation
        return Pose(rotation, values[:, :dims], values[:, -1].exp()), unknowns[:, size:]

    def measure(self, places: Tensor, error: float, axes: Tensor, radius: float) -> "Hypotheses":
        """Bayes' rule for measured translations `(H, D)`, on the `axes` `(D,)` that are true.

        The weights gain the odds against a measurement that lies anywhere in the organ's diameter.
        """
        dims, centre, spread = len(axes), self.centre.clone(), self.spread.clone()
        miss, total = places - centre[:, :dims], spread[:, :dims].square() + error**2
        centre[:, :dims] += axes * miss * (1 - error**2 / total)
        spread[:, :dims] *= torch.where(axes, error / total.sqrt(), 1)
        log_odds = math.log(2 * radius) - (miss.square() / total + (2 * math.pi * total).log()) / 2
        log_weight = self.log_weight + (axes * log_odds).sum(1)
        return self._replace(centre=centre, spread=spread, log_weight=log_weight)


def list_hypotheses(
    model: FittedModel, extent: np.ndarray, to_array: np.ndarray, rare: float
) -> Hypotheses:
    """Each usual pose in its usual place or anywhere, and the commonest along any other axes.

    `extent` `(D,)` is the image's size, and `to_array` comes from `match_axes`.
    """
    dims, rows = model.frame.dims, []
    angles, anywhere = count_angles(dims), (np.zeros(dims), extent / 2)
    others = [
        np.eye(dims)[list(order)] * signs
        for order in itertools.permutations(range(dims))
        for signs in itertools.product([1, -1], repeat=dims)
    ][1:]
    # An image of another size may be cut anywhere from one of the usual size, or the reverse.
    along = np.abs(to_array)
    cut = (extent - along @ np.median(model.summary.extents, 0)) / 12**0.5
    total = sum(pose.share for pose in model.usual_poses)
    for rank, pose in enumerate(model.usual_poses):
        rotation, share = to_array @ pose.rotation, pose.share / total
        in_place = to_array @ pose.translation, np.hypot(along @ pose.translation_spread, cut)
        ways = [(rotation, in_place, share, True), (rotation, anywhere, share * rare, True)]
        if rank == 0:
            ways += [(other @ rotation, anywhere, rare / len(others), False) for other in others]
        for matrix, (middle, deviation), weight, usual in ways:
            centre = [*middle, *[0] * angles, math.log(pose.scale)]
            spread = [*deviation, *[pose.rotation_spread / angles**0.5] * angles, pose.scale_spread]
            rows.append((matrix, centre, spread, math.log(weight), usual))
    *numbers, usuals = (torch.as_tensor(np.array(column)) for column in zip(*rows, strict=True))
    return Hypotheses._make([*(column.float() for column in numbers), usuals])
