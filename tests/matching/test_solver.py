"""The solver and its Jacobian, against finite differences and closed forms."""

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, dice, kidney_masks
from scipy.spatial.transform import Rotation

from shapeloss.geometry.pose import rotated_by
from shapeloss.geometry.sampling import Grid
from shapeloss.matching.matcher import Matcher
from shapeloss.matching.settings import Matching
from shapeloss.matching.solver import Solver
from shapeloss.matching.space import Shape, ShapeSpace, pose_jacobian


def capsule(points):
    """The exact SDM of a tilted capsule that lies off the centre."""
    axis = np.array([3.0, 2.0, 1.0][: points.shape[-1]])
    offset = points - 1.5
    along = (offset @ axis / (axis @ axis)).clip(-1.5, 1.5)
    return np.linalg.norm(offset - along[..., None] * axis, axis=-1) - 6


def test_the_pose_jacobian_is_the_finite_difference_of_a_moved_map(dims):
    step, radius, size = 0.5, 7.0, 4 if dims == 2 else 7
    points = (np.moveaxis(np.indices((61,) * dims), 0, -1) - 30) * step

    def aligned(parameters):
        turn = parameters[dims:-1] if dims == 3 else [0, 0, parameters[2]]
        rotation, scale = (
            Rotation.from_rotvec(turn).as_matrix()[:dims, :dims],
            np.exp(parameters[-1]),
        )
        return capsule(scale * points @ rotation.T + radius * parameters[:dims]) / scale

    maps = aligned(np.zeros(size))
    found, near = pose_jacobian(torch.tensor(maps)[None], step, radius)[0].numpy(), abs(maps) < 2
    for column, change in zip(found, 1e-4 * np.eye(size), strict=True):
        expected = (aligned(change) - aligned(-change)) / 2e-4
        np.testing.assert_allclose(column[near], expected[near], atol=0.03 * abs(expected).max())


@pytest.mark.parametrize("preconditioned", [True, False])
def test_a_quadratic_cost_reaches_the_least_squares_solution(model_2d, preconditioned):
    space = ShapeSpace.of(model_2d, coarse=True)
    jacobian = space.jacobian.double().numpy()
    curvature, noise = jacobian @ jacobian.T, np.random.default_rng(0).normal(size=len(space.mean))
    precision = np.diag(np.diag(curvature))
    wanted = space.mean + torch.tensor(noise + jacobian[-1]).float()
    expected = np.linalg.solve(curvature + precision, jacobian @ (noise + jacobian[-1]))

    solver = Solver(space, torch.tensor(precision), torch.tensor(curvature) * preconditioned)
    start = Shape(rotated_by(torch.eye(2)[None]), torch.zeros(1, space.num_modes))
    found = solver(
        lambda _: lambda sdm: (sdm - wanted, torch.ones_like(sdm)),
        start,
        steps=1 if preconditioned else 30,
    )
    np.testing.assert_allclose(found.coefficients[0], expected[4:], atol=1e-3)
    np.testing.assert_allclose(
        found.pose.translation[0], expected[:2] * space.frame.radius, atol=1e-2
    )


def matched(model, masks, spacing, **settings):
    matcher = Matcher(model, Matching(**settings)).to(masks.device)
    steps = torch.tensor([spacing] * len(masks), device=masks.device)
    shape, _ = matcher(masks.float(), steps)
    return matcher.space.render(shape, Grid(tuple(masks.shape[2:]), steps)) < 0


def test_the_steps_improve_on_the_first_guess(model, dims, device):
    masks = kidney_masks(dims, range(100, 106), device)
    first, last = (dice(matched(model, masks, SPACING[dims], alignments=n), masks) for n in (0, 6))
    assert (last > first).all()
    assert last.min() > 0.88


def test_the_match_follows_a_flip_and_an_exchange_of_axes(model, dims, device):
    masks, spacing = kidney_masks(dims, range(100, 104), device), SPACING[dims]
    turned = matched(model, masks.flip(2).transpose(2, 3), (spacing[1], spacing[0], *spacing[2:]))
    assert turned.shape[2] == SHAPE[dims][1]
    assert dice(turned.transpose(2, 3).flip(2), matched(model, masks, spacing)).min() > 0.98
