"""Rotations as vectors: one angle in 2D, axis times angle in 3D."""

import torch
from torch import Tensor


def count_angles(dims: int) -> int:
    """The length of a rotation vector."""
    return dims * (dims - 1) // 2


def skew(vector: Tensor) -> Tensor:
    """The matrix `(..., D, D)` by which a rotation vector moves points, to first order."""
    zero = torch.zeros_like(vector[..., 0])
    if vector.shape[-1] == 1:
        angle = vector[..., 0]
        return torch.stack([zero, -angle, angle, zero], -1).unflatten(-1, (2, 2))
    x, y, z = vector.unbind(-1)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))


def rotation_matrix(vector: Tensor) -> Tensor:
    """Rodrigues' formula, from `(..., 1)` or `(..., 3)` radians to `(..., D, D)`."""
    generator = skew(vector)
    angle = _length(vector).unsqueeze(-1)
    identity = torch.eye(generator.shape[-1], dtype=vector.dtype, device=vector.device)
    # 2 sin²(a/2) stands for 1 - cos(a), which cancels to nothing at small angles.
    bend = 2 * (torch.sin(angle / 2) / angle).square()
    return identity + torch.sin(angle) / angle * generator + bend * (generator @ generator)


def rotation_vector(matrix: Tensor) -> Tensor:
    """The inverse of `rotation_matrix` for `(B, D, D)`, accurate up to half a turn."""
    if matrix.shape[-1] == 2:
        return torch.atan2(matrix[:, 1, 0], matrix[:, 0, 0]).unsqueeze(-1)
    trace = matrix.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
    twist = matrix - matrix.mT
    axis = torch.stack([twist[:, 2, 1], twist[:, 0, 2], twist[:, 1, 0]], 1)
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    block = matrix + matrix.mT + (1 - trace).unsqueeze(-1) * identity
    # Every row of 4qqᵀ is a multiple of the quaternion q; the largest is the most accurate.
    rows = torch.cat(
        [torch.cat([1 + trace, axis], 1).unsqueeze(1), torch.cat([axis.unsqueeze(2), block], 2)], 1
    )
    largest = rows.diagonal(dim1=1, dim2=2).argmax(1)
    quaternion = rows.gather(1, largest[:, None, None].expand(-1, 1, 4)).squeeze(1)
    quaternion = torch.where(quaternion[:, :1] < 0, -quaternion, quaternion)
    sine = _length(quaternion[:, 1:])
    return quaternion[:, 1:] * (2 * torch.atan2(sine, quaternion[:, :1]) / sine)


def _length(vector: Tensor) -> Tensor:
    """A norm that can be divided by, and differentiated, at zero."""
    return (vector.square().sum(-1, keepdim=True) + 1e-12).sqrt()
