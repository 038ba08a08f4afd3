"""Similarity transforms, and the numbers by which two of them are compared."""

from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.tensors import matrix_product
from shapeloss.geometry.rotation import count_angles, rotation_matrix, rotation_vector


class Pose(NamedTuple):
    """A map from the model's frame to the image: `x = scale * rotation @ u + translation`.

    Both origins are at their grid's centre, lengths are physical, and axes are in array order.

    Attributes:
        rotation: `(B, D, D)`, orthogonal; the determinant is -1 for a mirror image.
        translation: `(B, D)`.
        scale: `(B,)`.

    Examples:
        >>> pose = Pose(torch.eye(2)[None], torch.tensor([[4.0, 6.0]]), torch.tensor([2.0]))
        >>> pose.inverse().translation
        tensor([[-2., -3.]])
    """

    rotation: Tensor
    translation: Tensor
    scale: Tensor

    def compose(self, inner: "Pose") -> "Pose":
        """The pose that applies `inner` first, then this one."""
        moved = (self.rotation * inner.translation.unsqueeze(-2)).sum(-1)
        return Pose(
            matrix_product(self.rotation, inner.rotation),
            self.scale.unsqueeze(-1) * moved + self.translation,
            self.scale * inner.scale,
        )

    def inverse(self) -> "Pose":
        """The map from the image to the model's frame."""
        back = (self.rotation.mT @ self.translation.unsqueeze(-1)).squeeze(-1)
        return Pose(self.rotation.mT, -back / self.scale.unsqueeze(-1), 1 / self.scale)

    def select(self, index: Tensor | slice) -> "Pose":
        """The poses of some samples."""
        return Pose(self.rotation[index], self.translation[index], self.scale[index])


def concatenate_poses(poses: list[Pose]) -> Pose:
    """Join batches of poses."""
    return Pose(*(torch.cat(parts) for parts in zip(*poses, strict=True)))


def rotated_by(rotation: Tensor) -> Pose:
    """The poses that only rotate, by `(B, D, D)`."""
    return Pose(rotation, torch.zeros_like(rotation[:, 0]), torch.ones_like(rotation[:, 0, 0]))


def shifted_by(translation: Tensor) -> Pose:
    """The poses that only translate, by `(B, D)`."""
    ones = torch.ones_like(translation)
    return Pose(ones.diag_embed(), translation, ones[:, 0].clone())


def parameter_names(dims: int) -> tuple[str, ...]:
    """The 4 or 7 pose parameters, in the order of eq. 3."""
    translations = [f"translation_{axis}" for axis in range(dims)]
    rotations = ["rotation"] if dims == 2 else [f"rotation_{axis}" for axis in range(dims)]
    return (*translations, *rotations, "scale")


def pose_from_parameters(parameters: Tensor, radius: Tensor | float) -> Pose:
    """Build poses from `(B, 4)` or `(B, 7)`: translation in radii, rotation vector, log scale."""
    dims = 2 if parameters.shape[1] == 4 else 3
    translation, rotation, log_scale = parameters.split([dims, count_angles(dims), 1], dim=1)
    return Pose(rotation_matrix(rotation), translation * radius, log_scale.squeeze(1).exp())


def pose_difference(pose: Pose, reference: Pose, radius: Tensor | float) -> Tensor:
    """How `pose` departs from `reference`, of equal handedness, in the units above.

    Unlike a difference of Euler angles, this has no wrap and no gimbal lock.
    """
    return torch.cat(
        [
            (pose.translation - reference.translation) / radius,
            rotation_vector(matrix_product(pose.rotation, reference.rotation.mT)),
            (pose.scale / reference.scale).log().unsqueeze(1),
        ],
        dim=1,
    )


def read_pose(pose: Pose, like: Tensor, dims: int) -> Pose:
    """Check that there is one pose for each sample of `like`, and convert them to its type."""
    expected = [(len(like), dims, dims), (len(like), dims), (len(like),)]
    if (found := [tuple(part.shape) for part in pose]) != expected:
        raise ValueError(f"The pose's parts must have the shapes {expected}, but have {found}.")
    return Pose(*(part.to(like) for part in pose))
