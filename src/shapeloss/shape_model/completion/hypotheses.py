"""The ways in which an organ may lie, each as a Gaussian prior on its pose."""

import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.rotation import count_angles

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel

# The prior probabilities that an image is framed unlike those of the fit, and that the organ lies
# along other axes. The second is small, since a few labels fit many poses by chance.
_OTHER_FRAMING, _OTHER_AXES = 0.1, 0.01
# Fits that start apart, for each usual pose. The best few count.
_STARTS = 24
_OPPOSITES = ("RL", "AP", "SI")


class Hypotheses(NamedTuple):
    """`H` priors.

    Attributes:
        rotation: The mean, `(H, D, D)`.
        centre: The mean of translation, rotation vector and log scale, `(H, 4 or 7)`.
        spread: Their standard deviations.
        log_weight: `(H,)`.
        usual: Whether the organ lies as in the images of the fit, `(H,)`.
    """

    rotation: Tensor
    centre: Tensor
    spread: Tensor
    log_weight: Tensor
    usual: Tensor


def list_hypotheses(model: "ShapeModel", extent: np.ndarray, to_array: np.ndarray) -> Hypotheses:
    """The priors for an image of the size `extent`. `to_array` comes from `match_axes`."""
    dims, rows = model.frame.dims, []
    angles, total = count_angles(dims), sum(pose.share for pose in model.usual_poses)
    fitted = model.summary.extents
    # An image of another size may be cut anywhere from one of the usual size, or the reverse.
    excess = extent if fitted is None else extent - np.abs(to_array) @ np.median(fitted, 0)

    def add(pose, rotation, place, play, weight, usual):  # type: ignore[no-untyped-def]
        centre = [*place, *[0.0] * angles, math.log(pose.scale)]
        spread = [*play, *[pose.rotation_spread / angles**0.5] * angles, pose.scale_spread]
        rows.append((rotation, centre, spread, math.log(weight), usual))

    for pose in model.usual_poses:
        rotation, weight = to_array @ pose.rotation, pose.share / total / _STARTS
        play = np.hypot(np.abs(to_array) @ pose.translation_spread, excess / 12**0.5)
        for _ in range(_STARTS // 2):
            add(pose, rotation, to_array @ pose.translation, play, weight, True)
            add(pose, rotation, np.zeros(dims), extent / 2, weight * _OTHER_FRAMING, True)
    others, pose = _signed_permutations(dims)[1:], model.usual_poses[0]
    for other in others:
        weight = _OTHER_AXES / len(others)
        add(pose, other @ to_array @ pose.rotation, np.zeros(dims), extent / 2, weight, False)
    *numbers, usual = (torch.as_tensor(np.array(column)) for column in zip(*rows, strict=True))
    return Hypotheses(*(column.float() for column in numbers), usual)


def match_axes(fitted: str | None, given: str | None, dims: int) -> np.ndarray:
    """The matrix `(D, D)` from the axes of the fit to those of an array, both such as `"RAS"`."""
    if fitted is None:
        return np.eye(dims)
    if given is None:
        raise ValueError(
            f"A completion leans on how the organ lies, and this model's masks had the axes "
            f"{fitted!r}. Say where your array's axes point: axes='RAS' from shapeloss.io."
            "read_mask, nibabel.aff2axcodes(affine) from nibabel, and usually 'SPL' from SimpleITK."
        )
    given = "".join(given).upper()
    opposite = dict(pair for letters in _OPPOSITES for pair in (letters, letters[::-1]))
    matrix = np.array(
        [[(new == old) - (opposite.get(new) == old) for old in fitted] for new in given]
    )
    if matrix.shape != (dims, dims) or (matrix @ matrix.T != np.eye(dims)).any():
        raise ValueError(
            f"axes must be {fitted!r}, with its letters in any order or replaced by their "
            f"opposites, but is {given!r}."
        )
    return matrix.astype(float)


def _signed_permutations(dims: int) -> list[np.ndarray]:
    """Every order and direction of the axes, the usual one first."""
    return [
        np.eye(dims)[list(order)] * signs
        for order in itertools.permutations(range(dims))
        for signs in itertools.product([1, -1], repeat=dims)
    ]
