"""The ways in which an organ may lie, each as a Gaussian prior on its pose."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.rotation import rotation_vector
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.observations import Observations

# The prior probabilities that an image is framed unlike those of the fit, and that the organ lies
# along other axes. The second is small, since a few labels fit many poses by chance.
_OTHER_FRAMING, _OTHER_AXES = 0.1, 0.01
# Fits that start apart, for each usual pose and framing. The best few count.
_STARTS = 8
# How far from an organ's middle, in radii, lie the centre of some clicks and a slice aimed at it.
_CLICK_ERROR, _SLICE_ERROR = 0.5, 0.1
_OPPOSITE = dict(zip("RLAPSI", "LRPAIS", strict=True))


class Hypotheses(NamedTuple):
    """`H` priors.

    Attributes:
        rotation: The mean, `(H, D, D)`.
        centre: The mean of translation, rotation vector and log scale, `(H, 4 or 7)`.
        spread: Their standard deviations.
        hinges: The axes of the rotation vector, as columns, `(H, 1 or 3, 1 or 3)`.
        log_weight: `(H,)`.
        usual: Whether the organ lies as in the images of the fit, `(H,)`.
    """

    rotation: Tensor
    centre: Tensor
    spread: Tensor
    hinges: Tensor
    log_weight: Tensor
    usual: Tensor


def list_hypotheses(model: FittedModel, extent: np.ndarray, to_array: np.ndarray) -> Hypotheses:
    """The priors for an image of the size `extent`. `to_array` comes from `match_axes`."""
    dims, fitted, along = model.frame.dims, model.summary.extents, np.abs(to_array)
    # An image of another size may be cut anywhere from one of the usual size, or the reverse.
    excess = extent - along @ np.median(fitted, 0)
    total, anywhere, rows = sum(pose.share for pose in model.usual_poses), np.zeros(dims), []
    for rank, pose in enumerate(model.usual_poses):
        rotation, weight = to_array @ pose.rotation, pose.share / total / _STARTS
        place = to_array @ pose.translation
        play = np.hypot(along @ pose.translation_spread, excess / 12**0.5)
        ways = _STARTS * [
            (rotation, place, play, weight, True),
            (rotation, anywhere, extent / 2, weight * _OTHER_FRAMING, True),
        ]
        if rank == 0:
            others = _signed_permutations(dims)[1:]
            rare = _OTHER_AXES / len(others)
            ways += [(other @ rotation, anywhere, extent / 2, rare, False) for other in others]
        angles, hinges = _angle_spreads(
            to_array @ model.summary.rotations @ rotation.T, pose.rotation_spread
        )
        for matrix, middle, spread, share, usual in ways:
            centre = [*middle, *0 * angles, math.log(pose.scale)]
            spreads = [*spread, *angles, pose.scale_spread]
            rows.append((matrix, centre, spreads, hinges, math.log(share), usual))
    *numbers, usuals = (torch.as_tensor(np.array(column)) for column in zip(*rows, strict=True))
    return Hypotheses._make([*(column.float() for column in numbers), usuals])


def centre_on(priors: Hypotheses, seen: Observations, middles: Tensor, radius: float) -> Hypotheses:
    """Take the marks' centre for a measurement of their structures' `middles` `(C, D)`.

    Clicks say little else, and a fit to them alone would wander. An outline says much, but hardly
    where along the organ it was cut: half of the starts take a single slice for the middle one.
    """
    marks, dims = seen.marks, middles.shape[1]
    error, told = _CLICK_ERROR * radius, torch.tensor([[True]])
    if seen.on_outline.any():
        error = _SLICE_ERROR * radius
        chosen = priors.usual & (torch.arange(len(priors.usual)) // 2 % 2 == 0)
        told = chosen[:, None] & (marks.amax(0) - marks.amin(0) < error)
    middle = seen.inside.sum(0) @ middles / seen.inside.sum()
    centre, spread = priors.centre.clone(), priors.spread.clone()
    miss = marks.mean(0) - priors.rotation @ middle - centre[:, :dims]
    total = spread[:, :dims].square() + error**2
    # Against marks that may lie anywhere in the organ's two radii.
    log_odds = math.log(2 * radius) - (miss.square() / total + (2 * math.pi * total).log()) / 2
    centre[:, :dims] += told * miss * (1 - error**2 / total)
    spread[:, :dims] *= torch.where(told, error / total.sqrt(), 1)
    log_weight = priors.log_weight + (told * log_odds).sum(1)
    return priors._replace(centre=centre, spread=spread, log_weight=log_weight)


def match_axes(fitted: str | None, given: str | None, dims: int) -> np.ndarray:
    """The matrix `(D, D)` from the axes of the fit to those of an array, both such as `"RAS"`."""
    if fitted is None and given is not None:
        raise ValueError(
            f"axes={given!r} cannot be followed, since this model does not know the axes of its "
            "own masks. Fit it with axes=, or give the labels the order and direction of axes that "
            "its masks had and leave axes out."
        )
    if fitted is None:
        return np.eye(dims)
    if given is None:
        raise ValueError(
            f"A completion leans on how the organ lies, and this model's masks had the axes "
            f"{fitted!r}. Say where your array's axes point: axes='RAS' from shapeloss.io."
            "read_mask, nibabel.aff2axcodes(affine) from nibabel, and usually 'SPL' from SimpleITK."
        )
    given = "".join(given).upper()
    matrix = np.array(
        [[(new == old) - (_OPPOSITE.get(new) == old) for old in fitted] for new in given]
    )
    if matrix.shape != (dims, dims) or (matrix @ matrix.T != np.eye(dims)).any():
        raise ValueError(
            f"axes must be the model's {fitted!r}, with one letter of R/L, A/P or S/I for each "
            f"axis, in any order, but is {given!r}."
        )
    return matrix.astype(float)


def _angle_spreads(departures: np.ndarray, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Share a usual pose's `spread` out among its own axes: a kidney spins more than it tilts."""
    vectors = rotation_vector(torch.as_tensor(departures[np.linalg.det(departures) > 0])).numpy()
    near = vectors[np.linalg.norm(vectors, axis=1) < 3 * spread]
    squares, hinges = np.linalg.eigh(near.T @ near)
    squares += spread**2 / len(squares)  # as if one more organ had departed equally about each
    return spread * np.sqrt(squares / squares.sum()), hinges


def _signed_permutations(dims: int) -> list[np.ndarray]:
    """Every order and direction of the axes, the usual one first."""
    return [
        np.eye(dims)[list(order)] * signs
        for order in itertools.permutations(range(dims))
        for signs in itertools.product([1, -1], repeat=dims)
    ]
