"""`φ(prediction) - φ(target)` of eq. 2, from a predicted distance map or from probabilities.

Translations are in radii, rotations in radians, the scale is a logarithm, and each coefficient is
in its mode's standard deviations.
"""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shapeloss.geometry.moments import measure_moments, moment_difference
from shapeloss.geometry.pose import parameter_names, pose_difference
from shapeloss.geometry.sampling import per_sample, splat
from shapeloss.losses.sighting import Sighting
from shapeloss.shape_model.model import ShapeModel

Norm: TypeAlias = Literal["l1", "l2"]


class Measured(NamedTuple):
    """Values `(B, N)`, and whether `(B,)` each sample's count."""

    values: Tensor
    used: Tensor


def feature_names(model: ShapeModel) -> dict[str, tuple[str, ...]]:
    """The names of the `"pose"` terms, of which aligned data has none, and of the `"modes"`."""
    posed = model.transformer.method != "none"
    return {
        "pose": parameter_names(model.frame.dims) if posed else (),
        "modes": tuple(f"mode_{index}" for index in range(model.num_modes)),
    }


def check_norm(norm: str) -> None:
    """Refuse an unknown norm."""
    if norm not in ("l1", "l2"):
        raise ValueError(f"norm must be 'l1' or 'l2', but is {norm!r}.")


def magnitude(difference: Tensor, norm: Norm) -> Tensor:
    """The absolute value or the square."""
    return difference.abs() if norm == "l1" else difference.square()


def map_differences(
    model: ShapeModel, sdm: Tensor, target_sdm: Tensor, spacing: Tensor, target: Sighting
) -> dict[str, Measured]:
    """The paper's route: both maps go through the STN and the PCA."""
    frame, wanted = model.frame, target.placement.pose
    pose = model.transformer(sdm, spacing, like=target.placement).pose
    change = frame.align(sdm, spacing, pose, frame.grid)
    change = change - frame.align(target_sdm, spacing, wanted, frame.grid)
    return {
        "pose": Measured(pose_difference(pose, wanted, frame.radius), target.whole),
        "modes": Measured(
            model.basis.project_change(change) / model.basis.deviations, target.whole
        ),
    }


def probability_differences(
    model: ShapeModel, probability: Tensor, error: Tensor, spacing: Tensor, target: Sighting
) -> dict[str, Measured]:
    """The route for a network with one head, given `p` and `error = p - y`.

    The pose comes from the moments of all that is in view, so it answers to stray blobs, and it
    holds for a cut organ too: both sides of the comparison are cut alike.
    """
    frame, placement = model.frame, target.placement
    pose = moment_difference(measure_moments(probability, spacing), placement.moments, frame.radius)
    # A cell's worth of excess probability pushes the surface out by one cell, which lowers the
    # aligned map by one step, all the way across the band.
    cells_per_voxel = spacing.prod(1) / (frame.step * placement.pose.scale) ** frame.dims
    excess = splat(error, spacing, placement.pose, frame.grid)
    change = excess * per_sample(-2 * frame.truncation * cells_per_voxel, excess)
    modes = model.basis.project_change(change) / model.basis.deviations
    # The pose of an empty target is arbitrary, and its values may be huge.
    return {
        "pose": Measured(pose, target.sizeable),
        "modes": Measured(torch.where(target.whole[:, None], modes, 0.0), target.whole),
    }
