"""Rotations and poses, against SciPy and homogeneous matrices."""

import math

import numpy as np
import pytest
import torch
from phantoms import turn
from scipy.spatial.transform import Rotation
from scipy.stats import ortho_group

from shapeloss import Pose
from shapeloss.geometry.pose import parameter_names, pose_difference, pose_from_parameters
from shapeloss.geometry.rotation import rotation_matrix, rotation_vector


def random_poses(dims, device, seed):
    rotation = torch.tensor(ortho_group.rvs(dims, 5, random_state=seed)).float()
    return Pose(*(p.to(device) for p in (rotation, 9 * torch.randn(5, dims), 0.5 + torch.rand(5))))


def homogeneous(pose):
    rotation, translation, scale = (part.cpu().numpy() for part in pose)
    matrix = np.tile(np.eye(translation.shape[1] + 1), (len(scale), 1, 1))
    matrix[:, :-1, :-1], matrix[:, :-1, -1] = scale[:, None, None] * rotation, translation
    return matrix


@pytest.mark.parametrize("angle", [0, 1e-5, 0.3, math.pi / 2, 3, math.pi - 1e-3])
def test_rotations_agree_with_scipy_from_rest_to_half_a_turn(angle, device):
    axes = torch.cat([torch.eye(3), torch.nn.functional.normalize(torch.randn(20, 3))])
    vectors = (angle * axes).to(device)
    matrices = torch.tensor(Rotation.from_rotvec(angle * axes.numpy()).as_matrix()).to(vectors)
    torch.testing.assert_close(rotation_matrix(vectors), matrices)
    torch.testing.assert_close(rotation_vector(matrices), vectors)


def test_half_a_turn_keeps_its_axis(device):
    matrix = torch.tensor(turn(3, 180, (2, -1, 2))).float().to(device)[None]
    expected = torch.tensor([[2.0, 1, 2]], device=device) * math.pi / 3
    torch.testing.assert_close(rotation_vector(matrix).abs(), expected)


@pytest.mark.parametrize("degrees", [-179, -30, 0, 90])
def test_a_rotation_in_the_plane_is_one_angle(degrees, device):
    angle = torch.tensor([[math.radians(degrees)]], device=device)
    matrix = torch.tensor(turn(2, degrees)).to(angle)[None]
    torch.testing.assert_close(rotation_matrix(angle), matrix)
    torch.testing.assert_close(rotation_vector(matrix), angle)


@pytest.mark.parametrize("angles", [1, 3])
@pytest.mark.parametrize("size", [0.0, 1.0])
def test_the_round_trip_has_the_identity_as_its_derivative(angles, size, device):
    vector = torch.full((1, angles), size, device=device)
    slope = torch.autograd.functional.jacobian(
        lambda v: rotation_vector(rotation_matrix(v)), vector
    )
    torch.testing.assert_close(slope[0, :, 0], torch.eye(angles, device=device))


def test_poses_compose_and_invert_like_matrices(dims, device):
    outer, inner = random_poses(dims, device, 0), random_poses(dims, device, 1)
    product = homogeneous(outer) @ homogeneous(inner)
    np.testing.assert_allclose(homogeneous(outer.compose(inner)), product, atol=1e-5)
    inverse = np.linalg.inv(homogeneous(outer))
    np.testing.assert_allclose(homogeneous(outer.inverse()), inverse, atol=1e-5)


def test_the_difference_recovers_a_step_from_any_pose_or_mirror_image(dims, device):
    start = random_poses(dims, device, 0)
    parameters = 0.3 * torch.randn(5, len(parameter_names(dims))).to(device)
    step = pose_from_parameters(parameters, 20.0)
    moved = Pose(
        step.rotation @ start.rotation,
        step.translation + start.translation,
        step.scale * start.scale,
    )
    torch.testing.assert_close(pose_difference(moved, start, 20.0), parameters)


@pytest.mark.parametrize("degrees", [180, 90], ids=["wrap", "gimbal lock"])
def test_the_difference_is_small_where_euler_angles_jump(dims, degrees, device):
    rotations = np.stack([turn(dims, degrees + side, (0, 1, 0)) for side in (-1, 1)])
    poses = Pose(torch.tensor(rotations).float(), torch.zeros(2, dims), torch.ones(2))
    poses = Pose(*(part.to(device) for part in poses))
    difference = pose_difference(poses.select(slice(1)), poses.select(slice(1, 2)), 1.0)
    assert difference.norm().item() == pytest.approx(math.radians(2), abs=1e-5)
