import itertools

import numpy as np
import pytest
from scipy import ndimage

from shapeloss.synthetic import KIDNEY_MODES, kidney_shape

GRIDS = [(40, 32), (40, 32, 32)]


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def plain(dims, **changes):
    options = {"shape": (48,) * dims, "spacing": (2.5,) * dims, "rotation": np.eye(dims)}
    options |= {"translation": np.zeros(dims), "scale": 1, "coefficients": np.zeros(4)}
    return kidney_shape(0, **options | changes)


@pytest.mark.parametrize("shape", GRIDS)
def test_every_default_draw_is_whole_and_in_one_piece(shape):
    for seed in range(40):
        mask = kidney_shape(seed, shape=shape, max_angle=180).mask
        assert mask[(slice(1, -1),) * len(shape)].sum() == mask.sum()
        assert ndimage.label(mask, np.ones((3,) * len(shape)))[1] == 1


def test_the_seed_fixes_each_part_whichever_others_are_given():
    first, second = kidney_shape(3), kidney_shape(3, rotation=np.eye(3))
    assert np.array_equal(first.mask, kidney_shape(3).mask)
    assert not np.array_equal(first.mask, kidney_shape(4).mask)
    assert np.array_equal(first.coefficients, second.coefficients)


@pytest.mark.parametrize("dims", [2, 3])
def test_the_pose_maps_the_moments(dims):
    def moments(kidney):
        points = (np.argwhere(kidney.mask) - (np.array(kidney.mask.shape) - 1) / 2) * kidney.spacing
        return points.mean(0), np.cov(points.T)

    grid = {"shape": (130, 90, 70)[:dims], "spacing": (1.0, 1.5, 2.0)[:dims]}
    posed = kidney_shape(5, max_angle=180, coefficients=np.zeros(4), **grid)
    (centre, spread), (posed_centre, posed_spread) = moments(plain(dims, **grid)), moments(posed)
    linear = posed.scale * posed.rotation
    assert np.allclose(posed_centre, linear @ centre + posed.translation, atol=0.3)
    assert np.allclose(posed_spread, linear @ spread @ linear.T, atol=6)


@pytest.mark.parametrize("dims", [2, 3])
def test_a_reflection_flips_the_mask_and_no_flip_is_a_symmetry(dims):
    mask = plain(dims).mask
    for signs in list(itertools.product((1, -1), repeat=dims))[1:]:
        flipped = plain(dims, rotation=np.diag(signs)).mask
        assert np.array_equal(flipped, np.flip(mask, np.flatnonzero(np.array(signs) < 0)))
        assert dice(flipped, mask) < 0.91


@pytest.mark.parametrize("mode", range(len(KIDNEY_MODES)))
def test_each_mode_changes_the_shape_a_little(mode):
    low, high = (plain(3, coefficients=sign * 2 * np.eye(4)[mode]).mask for sign in (-1, 1))
    assert 0.7 < dice(low, high) < 0.98


def test_max_angle_bounds_the_rotation():
    traces = [np.trace(kidney_shape(s, shape=(2, 2, 2), max_angle=20).rotation) for s in range(50)]
    assert 15 < np.degrees(np.arccos((min(traces) - 1) / 2)) <= 20


@pytest.mark.parametrize(
    "bad",
    [
        {"shape": (8,)},
        {"rotation": 2 * np.eye(3)},
        {"translation": (0, 0)},
        {"scale": -1},
        {"coefficients": [np.nan] * 4},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        kidney_shape(0, **bad)
