"""Moments and principal axes, against NumPy; and whether an organ is cut."""

import math

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, kidney_masks, turn

from shapeloss.geometry.moments import (
    measure_moments,
    moment_difference,
    principal_axes,
    quick_axes,
    rotation_between,
)
from shapeloss.organs.exposure import is_cut


def spacing_of(dims, device):
    return torch.tensor([SPACING[dims]], device=device)


def test_moments_are_those_of_the_voxels_as_boxes(dims, device):
    mask, spacing = kidney_masks(dims, [0], device), np.array(SPACING[dims])
    points = (np.argwhere(mask[0, 0].cpu().numpy()) - (np.array(SHAPE[dims]) - 1) / 2) * spacing
    moments = measure_moments(mask.float(), spacing_of(dims, device))
    assert moments.volume.item() == pytest.approx(len(points) * spacing.prod(), rel=1e-4)
    np.testing.assert_allclose(moments.centroid[0].cpu(), points.mean(0), atol=1e-3)
    covariance = np.cov(points.T, bias=True) + np.diag(spacing**2 / 12)
    np.testing.assert_allclose(moments.covariance[0].cpu(), covariance, atol=1e-2)


@pytest.mark.parametrize("lengths", [None, (1, 1, 1), (3, 1, 1), (1, 3, 3), (1, 1.001, 1.002)])
@pytest.mark.parametrize(("find", "tolerance"), [(principal_axes, 1e-3), (quick_axes, 0.02)])
def test_principal_axes_are_a_rotation_that_sorts_the_variances(
    find, tolerance, dims, lengths, device
):
    turns = np.linalg.qr(np.random.default_rng(0).normal(size=(300, dims, dims)))[0]
    turns[0] = np.eye(dims)
    variances = np.random.default_rng(1).uniform(0.1, 9, (300, 1, dims))
    variances = variances if lengths is None else np.array(lengths[:dims])
    covariance = (turns * variances) @ turns.transpose(0, 2, 1)
    axes = find(torch.tensor(covariance).float().to(device)).cpu().numpy()
    sorted_variances = np.linalg.eigvalsh(covariance)[:, None, ::-1] * np.eye(dims)
    diagonal = axes.transpose(0, 2, 1) @ covariance @ axes
    np.testing.assert_allclose(diagonal, sorted_variances, atol=tolerance)
    np.testing.assert_allclose(np.linalg.det(axes), 1, atol=1e-5)


def test_a_small_turn_is_read_from_the_covariance(dims, device):
    before, rotation = np.diag([9.0, 4.0, 1.0][:dims]), turn(dims, 3, (2, -1, 2))
    pair = torch.tensor(np.stack([before, 5 * rotation @ before @ rotation.T])).float().to(device)
    expected = math.radians(3) * np.array([1] if dims == 2 else [2 / 3, -1 / 3, 2 / 3])
    np.testing.assert_allclose(rotation_between(pair[:1], pair[1:])[0].cpu(), expected, atol=3e-3)


@pytest.mark.parametrize("fill", [0.0, 0.5, 1.0])
def test_a_flat_cube_has_finite_gradients(dims, fill, device):
    occupancy = torch.full((1, 1, *[6] * dims), fill, device=device, requires_grad=True)
    spacing = torch.ones(1, dims, device=device)
    reference = measure_moments(torch.ones_like(occupancy), spacing)
    difference = moment_difference(measure_moments(occupancy, spacing), reference, 3.0)
    difference.sum().backward()
    assert difference.isfinite().all()
    assert occupancy.grad.isfinite().all()
    assert difference[:, :-1].abs().max() < 1e-4


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(("shaved", "cut"), [(-0.2, False), (0.02, False), (0.2, True), (1, True)])
def test_a_graze_is_not_a_cut(dims, side, shaved, cut, device):
    spacing, radius = np.array([0.5, 1.0, 1.5][:dims]), 15
    shape = (50 / spacing).astype(int)
    points = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing
    for axis in range(dims):
        centre = np.eye(dims)[axis] * side * (points[..., axis].max() - radius * (1 - shaved))
        ball = torch.tensor(np.linalg.norm(points - centre, axis=-1) < radius, device=device)
        assert is_cut(ball[None, None], torch.tensor(spacing).float().to(device)[None]) == cut
