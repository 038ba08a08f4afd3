"""How a model's organs usually lie in the image."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from shapeloss.shape_model.limits import spread_of
from shapeloss.shape_model.summary import FitSummary

# Rotations within this angle are one way of lying. Flips are twice as far apart, or more.
_SAME_ROTATION = math.radians(60)
# A rarer way of lying is an accident of the choice between flips.
_LEAST_SHARE = 0.1
# A few masks understate the spread: no less than this many radii, and radians.
_LEAST_SHIFT, _LEAST_ANGLE = 0.1, math.radians(5)


class UsualPose(NamedTuple):
    """One way in which an organ lies in the images of the fit, and how much that varies.

    An instance may have several, since the model chooses between flips and mirror images by shape
    alone, and since one folder may hold crops of left and right organs.

    Attributes:
        instance: Which organ of the image, from 0 to `ShapeModel.instances - 1`.
        share: Of that instance's organs. Rare ways are not listed, so shares may sum to under 1.
        rotation: The mean, `(D, D)`. Its determinant is -1 for a mirror image.
        translation: The mean, `(D,)`, from the image's centre.
        scale: The geometric mean.
        rotation_spread: The root mean square of the angle from `rotation`, in radians.
        translation_spread: The standard deviation along each axis, `(D,)`.
        scale_spread: The standard deviation of the scale's logarithm.
    """

    instance: int
    share: float
    rotation: np.ndarray
    translation: np.ndarray
    scale: float
    rotation_spread: float
    translation_spread: np.ndarray
    scale_spread: float


def find_usual_poses(summary: FitSummary, radius: float) -> tuple[UsualPose, ...]:
    """Group the fitted poses by instance, then by rotation, commonest first."""
    poses = []
    for instance in np.unique(summary.sides).tolist():
        rows = np.flatnonzero(summary.sides == instance)
        alike = _angles(summary.rotations[rows], summary.rotations[rows]) < _SAME_ROTATION
        for rank in itertools.count():
            members = alike[alike.sum(1).argmax()].copy()
            if rank and members.mean() < _LEAST_SHARE:
                break
            alike[members], alike[:, members] = False, False
            poses.append(_describe(summary, rows[members], instance, float(members.mean()), radius))
    return tuple(poses)


def _describe(
    summary: FitSummary, rows: np.ndarray, instance: int, share: float, radius: float
) -> UsualPose:
    rotations, translations = summary.rotations[rows], summary.translations[rows]
    left, _, right = np.linalg.svd(rotations.mean(0))
    rotation = left @ right  # the orthogonal matrix nearest to their mean
    angle = math.sqrt(np.square(_angles(rotations, rotation[None])).mean())
    return UsualPose(
        instance,
        share,
        rotation,
        translations.mean(0),
        float(np.exp(np.log(summary.scales[rows]).mean())),
        max(angle, _LEAST_ANGLE),
        translations.std(0).clip(min=_LEAST_SHIFT * radius),
        spread_of(summary.scales[rows]),
    )


def _angles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The angle between each pair. Between mirror images, it comes out at 90° or more."""
    traces = first.reshape(len(first), -1) @ second.reshape(len(second), -1).T
    return np.arccos(((traces - first.shape[1] + 2) / 2).clip(-1, 1))
