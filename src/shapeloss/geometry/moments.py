"""Size, position and orientation of a soft mask, in closed form and without `eigh`.

`eigh` has NaN gradients on a ball, and makes a GPU wait for the host.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss.geometry.rotation import count_angles, skew
from shapeloss.geometry.sampling import centred_positions

_JACOBI_SWEEPS = 4
# Axes whose variances differ by less than about this share of the total give no direction.
_ROUNDNESS = 0.03

UNIT_BALL = {2: math.pi, 3: 4 / 3 * math.pi}
"""The volume at radius 1, by the number of axes."""


class Moments(NamedTuple):
    """The volume `(B,)`, centroid `(B, D)` and covariance `(B, D, D)` of a mask, physically."""

    volume: Tensor
    centroid: Tensor
    covariance: Tensor

    @property
    def radius(self) -> Tensor:
        """The radius `(B,)` of the disc or ball with the same volume."""
        dims = self.centroid.shape[1]
        return (self.volume / UNIT_BALL[dims]) ** (1 / dims)


def measure_moments(occupancy: Tensor, spacing: Tensor) -> Moments:
    """The moments of `occupancy` `(B, 1, *S)`. An empty mask counts as a speck at the centre."""
    dims = occupancy.ndim - 2
    # One pass over the image gives every Σ occupancy · xⁱ yʲ zᵏ with i, j, k ≤ 2.
    sums = occupancy.squeeze(1)
    for size in reversed(occupancy.shape[2:]):
        position = centred_positions(size, occupancy)
        powers = torch.stack([torch.ones_like(position), position, position.square()], 1)
        sums = (sums @ powers).movedim(-1, 1)
    sums = sums.flatten(1)
    strides = [3 ** (dims - 1 - axis) for axis in range(dims)]

    count = sums[:, 0] + 1e-3
    mean = torch.stack([sums[:, i] for i in strides], 1) / count[:, None]
    second = torch.stack([sums[:, i + j] for i in strides for j in strides], 1) / count[:, None]
    within_voxel = torch.eye(dims, dtype=sums.dtype, device=sums.device) / 12
    covariance = second.unflatten(1, (dims, dims)) - _outer(mean) + within_voxel
    voxel = spacing.log().sum(1).exp()  # the backward of prod looks for zeros on the host
    return Moments(count * voxel, mean * spacing, covariance * _outer(spacing))


@torch.no_grad()
def principal_axes(covariance: Tensor) -> Tensor:
    """Rotations `(B, D, D)` whose columns are the principal axes, longest first."""
    dims = covariance.shape[1]
    identity = torch.eye(dims, dtype=covariance.dtype, device=covariance.device)
    planes = [
        (p, q, _outer(identity[p]) + _outer(identity[q]), torch.outer(identity[q], identity[p]))
        for p, q in itertools.combinations(range(dims), 2)
    ]
    axes = identity.expand_as(covariance)
    for p, q, plane, swap in planes * (1 if dims == 2 else _JACOBI_SWEEPS):
        # Of the two angles that clear this entry, atan2 gives the one that also sorts the axes.
        angle = torch.atan2(2 * covariance[:, p, q], covariance[:, p, p] - covariance[:, q, q]) / 2
        angle = angle[:, None, None]
        turn = identity + (angle.cos() - 1) * plane + angle.sin() * (swap - swap.mT)
        covariance = turn.mT @ covariance @ turn
        axes = axes @ turn
    return axes


def rotation_between(reference: Tensor, covariance: Tensor) -> Tensor:
    """The small rotation vector that best carries the covariance `reference` to `covariance`.

    It is linear in the change, so it stays smooth, and fades to zero about an axis of symmetry.
    """
    reference, covariance = _unit_trace(reference), _unit_trace(covariance)
    angles = count_angles(reference.shape[1])
    identity = torch.eye(angles, dtype=reference.dtype, device=reference.device)
    change = skew(identity) @ reference.unsqueeze(1)
    effects = (change + change.mT).flatten(2)
    stiffness = effects @ effects.mT + 2 * _ROUNDNESS**2 * identity
    torque = effects @ (covariance - reference).flatten(1).unsqueeze(2)
    return (torch.linalg.inv_ex(stiffness).inverse @ torque).squeeze(2)


def moment_difference(moments: Moments, reference: Moments, radius: float) -> Tensor:
    """The pose parameters `(B, 4)` or `(B, 7)` by which two masks' moments differ."""
    return torch.cat(
        [
            (moments.centroid - reference.centroid) / radius,
            rotation_between(reference.covariance, moments.covariance),
            (moments.radius / reference.radius).log().unsqueeze(1),
        ],
        dim=1,
    )


def _outer(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-1) * vector.unsqueeze(-2)


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
