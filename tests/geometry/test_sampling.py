"""Resampling in physical units, against SciPy."""

import numpy as np
import pytest
import torch
from phantoms import turn
from scipy import ndimage

from shapeloss import Pose
from shapeloss.geometry.sampling import Grid, nearest_cells, resample, resample_distances


@pytest.fixture(params=[False, True], ids=["grid_sample", "deterministic"])
def _each_route(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


def batch_of(value, device):
    return torch.tensor(np.array(value)).float().to(device)[None]


def pose_of(rotation, translation, scale, device):
    return Pose(*(batch_of(part, device) for part in (rotation, translation, scale)))


def points(shape, spacing):
    return (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing


@pytest.mark.usefixtures("_each_route")
@pytest.mark.parametrize("hand", [1, -1])
@pytest.mark.parametrize("size", [(9, 14, 6), (1, 7, 5)])
def test_resampling_agrees_with_scipy(dims, hand, size, device):
    size, shape = size[:dims], (7, 5, 8)[:dims]
    spacing, steps, shift = (1.5, 0.7, 3.0)[:dims], (2.0, 1.1, 0.9)[:dims], (1, -2, 0.5)[:dims]
    rotation = turn(dims, 40) * [hand, 1, 1][:dims]
    image = torch.randn(1, 2, *size)
    landed = (1.2 * points(shape, steps) @ rotation.T + shift) / spacing + (np.array(size) - 1) / 2
    expected = [
        ndimage.map_coordinates(channel, np.moveaxis(landed, -1, 0), order=1, mode="nearest")
        for channel in image[0].numpy()
    ]
    pose, grid = pose_of(rotation, shift, 1.2, device), Grid(shape, batch_of(steps, device))
    result = resample(image.to(device), batch_of(spacing, device), pose, grid)
    np.testing.assert_allclose(result[0].cpu(), expected, atol=2e-5)


def test_a_disc_on_an_oblong_grid_turned_by_45_degrees_is_still_a_disc(device):
    disc = batch_of(np.linalg.norm(points((40, 80), 1), axis=-1) - 12, device)[None]
    turned = resample(disc, 1.0, pose_of(turn(2, 45), (0, 0), 1, device), Grid((40, 80), 1.0))
    assert (turned - disc)[disc.abs() < 5].abs().max() < 0.05


def test_distances_shrink_with_the_scale_and_keep_growing_past_the_border(device):
    ball = batch_of(np.linalg.norm(points((21, 21, 21), 1), axis=-1) - 8, device)[None]
    pose = pose_of(np.eye(3), (0, 0, 0), 2, device)
    line = resample_distances(ball, 1.0, pose, Grid((1, 1, 31), 1.0)).flatten()
    torch.testing.assert_close(line, torch.arange(-15.0, 16, device=device).abs() - 4)


@pytest.mark.usefixtures("_each_route")
@pytest.mark.parametrize("sample", [resample, resample_distances])
@pytest.mark.parametrize("part", Pose._fields)
def test_a_nan_in_a_pose_is_not_hidden(sample, part, device):
    pose = pose_of(np.eye(2), (0, 0), 1, device)
    getattr(pose, part).view(-1)[-1] = torch.nan
    assert sample(torch.ones(1, 1, 4, 5, device=device), 1.0, pose, Grid((3, 3), 1.0)).isnan().all()


@pytest.mark.usefixtures("_each_route")
def test_gradients_reach_the_image_and_the_pose():
    def sample(image, *pose):
        return resample_distances(image, 1.3, Pose(*pose), Grid((3, 4), 2.1))

    inputs = (torch.randn(1, 1, 5, 4), *pose_of(turn(2, 25), (0.3, -0.2), 1.1, "cpu"))
    assert torch.autograd.gradcheck(sample, [part.double().requires_grad_() for part in inputs])


def test_each_voxel_finds_its_nearest_cell(dims, device):
    size, shape, spacing = (12, 9, 7)[:dims], (5, 3, 4)[:dims], (1.0, 1.5, 2.0)[:dims]
    rotation, shift = turn(dims, 33), (0.7, -1.1, 0.4)[:dims]
    cells = (points(size, spacing) - shift) @ rotation / 2.4 + (np.array(shape) - 1) / 2
    expected = np.ravel_multi_index(np.moveaxis(cells.round().astype(int), -1, 0), shape, "clip")
    pose = pose_of(rotation, shift, 2.4, device)
    result = nearest_cells(size, batch_of(spacing, device), pose, batch_of(shape, device))
    np.testing.assert_array_equal(result[0].cpu(), expected)
