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

# Three sweeps nearly always converge in float32.
_JACOBI_SWEEPS = 4
# The largest eigenvalue is 1.41 to 1.82 times _SHRINK, whose 256th power then still has a square in
# float32. That power parts eigenvalues that differ by a fiftieth.
_SQUARINGS, _SHRINK = 8, 0.625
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
        """`ball_radius`, for code that is never compiled: torch 2.6 cannot trace this property."""
        return ball_radius(self)


def ball_radius(moments: Moments) -> Tensor:
    """The radius `(B,)` of the disc or ball with the same volume."""
    dims = moments.centroid.shape[1]
    return (moments.volume / UNIT_BALL[dims]) ** (1 / dims)


def measure_moments(occupancy: Tensor, spacing: Tensor) -> Moments:
    """The moments of `occupancy` `(B, 1, *S)`. An empty mask counts as a speck at the centre."""
    positions = [centred_positions(size, occupancy) for size in occupancy.shape[2:]]
    return central_moments(raw_moments(occupancy.squeeze(1), positions), spacing)


def raw_moments(mass: Tensor, positions: list[Tensor]) -> Tensor:
    """`Σ mass · u uᵀ` over the last 2 or 3 axes, at whose `positions` `u = (1, *position)`."""
    # Sums along the axes hold all second moments. A matmul would too, but TF32 ruins it.
    dims, planes = len(positions), {(1, 2): mass}
    if dims == 3:
        planes = {(1, 2): mass.sum(-1), (1, 3): mass.sum(-2), (2, 3): mass.sum(-3)}
    lines = [planes[1, 2].sum(-1), *(planes[1, axis].sum(-2) for axis in range(2, dims + 1))]
    sums = {(0, 0): lines[0].sum(-1)}
    for a, (line, position) in enumerate(zip(lines, positions, strict=True), 1):
        first = line * position
        sums[0, a], sums[a, a] = first.sum(-1), (first * position).sum(-1)
    for (a, b), plane in planes.items():
        sums[a, b] = (plane * torch.outer(positions[a - 1], positions[b - 1])).sum((-2, -1))
    entries = [sums[min(a, b), max(a, b)] for a in range(dims + 1) for b in range(dims + 1)]
    return torch.stack(entries, -1).unflatten(-1, (dims + 1, dims + 1))


def central_moments(raw: Tensor, spacing: Tensor) -> Moments:
    """From `raw_moments` `(B, 1 + D, 1 + D)` in voxels to physical units."""
    count = raw[:, 0, 0] + 1e-3
    mean, second = (raw[:, 1:] / count[:, None, None]).split([1, spacing.shape[1]], 2)
    within_voxel = torch.eye(spacing.shape[1], dtype=raw.dtype, device=raw.device)
    covariance = (second - mean * mean.mT).add(within_voxel, alpha=1 / 12)
    volume = count * spacing.detach().prod(1)
    return Moments(volume, mean.squeeze(2) * spacing, covariance * _outer(spacing))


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


@torch.no_grad()
def quick_axes(covariance: Tensor) -> Tensor:
    """`principal_axes` up to their signs, in a sixth of the operations, for each training step."""
    if covariance.shape[1] == 2:
        return principal_axes(covariance)
    order = torch.linspace(1, -1, 3, dtype=covariance.dtype, device=covariance.device)
    identity = torch.eye(3, dtype=order.dtype, device=order.device)
    # The faint order gives a ball its axes.
    spread = torch.addcmul(_unit_trace(covariance), identity, order.mul(1e-5).sub(1 / 3))
    spread = spread / torch.linalg.matrix_norm(spread, keepdim=True)
    # High powers of these two leave only the longest axis, and the shortest.
    power = torch.addcmul(identity * _SHRINK, order[::2, None, None, None], spread, value=_SHRINK)
    for _ in range(_SQUARINGS):
        power = power @ power
    column = power.diagonal(dim1=2, dim2=3).argmax(2)[..., None, None].expand(-1, -1, 1, 3)
    longest, shortest = _unit_length(power.gather(2, column).squeeze(2))
    middle = _unit_length(torch.linalg.cross(shortest, longest))
    return torch.stack([longest, middle, torch.linalg.cross(longest, middle)], 2)


def rotation_between(reference: Tensor, covariance: Tensor) -> Tensor:
    """The small rotation vector that best carries the covariance `reference` to `covariance`.

    It is linear in the change, so it stays smooth, and fades to zero about an axis of symmetry.
    """
    reference, covariance = _unit_trace(reference), _unit_trace(covariance)
    angles = count_angles(reference.shape[1])
    identity = torch.eye(angles, dtype=reference.dtype, device=reference.device)
    change = skew(identity) @ reference.unsqueeze(1)
    effects = (change + change.mT).flatten(2)
    stiffness = torch.baddbmm(identity, effects, effects.mT, beta=2 * _ROUNDNESS**2)
    solver = torch.linalg.inv_ex(stiffness).inverse @ effects
    return (solver @ (covariance - reference).flatten(1).unsqueeze(2)).squeeze(2)


def moment_difference(moments: Moments, reference: Moments, radius: Tensor | float) -> Tensor:
    """The pose parameters `(B, 4)` or `(B, 7)` by which two masks' moments differ."""
    return torch.cat(
        [
            (moments.centroid - reference.centroid) / radius,
            rotation_between(reference.covariance, moments.covariance),
            (moments.volume / reference.volume).log().unsqueeze(1) / moments.centroid.shape[1],
        ],
        dim=1,
    )


def _outer(vector: Tensor) -> Tensor:
    return vector.unsqueeze(-1) * vector.unsqueeze(-2)


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
