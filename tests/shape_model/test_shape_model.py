"""`encode`, `decode` and `standardize`: eq. 1, 3 and 4, and the recovery of known shapes."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, dice, distances, fit_kidneys, kidney, kidney_masks, turn
from scipy import ndimage
from scipy.stats import ortho_group

import shapeloss as sl

UNSEEN = range(100, 108)


def degrees_between(first, second):
    """From the distance between the matrices, which a wrong mirror image makes 90° at least."""
    gap = np.linalg.norm(np.asarray(first) - np.asarray(second), axis=(-2, -1))
    return np.degrees(2 * np.arcsin(np.minimum(gap / 8**0.5, 1)))


def on_host(pose):
    return sl.Pose(*(part.detach().cpu().numpy() for part in pose))


def read_at(image, spacing, points):
    index = points / spacing + (np.array(image.shape) - 1) / 2
    return ndimage.map_coordinates(image, np.moveaxis(index, -1, 0), order=1, mode="nearest")


def grid_points(shape, spacing):
    return (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing


def test_encode_is_equation_4(model, dims, device):
    sdm = distances(F.pad(kidney_masks(dims, [100], device), [6] * 2 * dims))
    code, frame = model.encode(sdm), model.frame
    rotation, translation, scale = (part[0] for part in on_host(code.pose))
    points = scale * grid_points(frame.shape, frame.step) @ rotation.T + translation
    aligned = read_at(sdm[0, 0].cpu().numpy(), SPACING[dims], points) / scale
    aligned = aligned.clip(-frame.truncation, frame.truncation)
    W, mean = model.basis.modes.flatten(1).cpu().numpy().T, model.basis.mean.cpu().numpy()
    np.testing.assert_allclose(
        code.coefficients[0].cpu(), W.T @ (aligned - mean).ravel(), atol=0.01
    )


def test_decode_is_equation_1(model, dims, device):
    rotation, translation, scale = turn(dims, 70), np.array([4, -3, 2][:dims]), 1.1
    b = np.linspace(-20, 20, model.num_modes)
    W, mean = model.basis.modes.flatten(1).cpu().numpy().T, model.basis.mean.cpu().numpy()
    aligned = mean + (W @ b).reshape(mean.shape)
    points = (grid_points(SHAPE[dims], SPACING[dims]) - translation) @ rotation / scale
    *pose, b = (torch.tensor(p).float().to(device)[None] for p in (rotation, translation, scale, b))
    decoded = model.decode(sl.ShapeCode(sl.Pose(*pose), b), SHAPE[dims])
    expected = scale * read_at(aligned, model.frame.step, points)
    np.testing.assert_allclose(decoded[0, 0].cpu(), expected, atol=1e-3)


def test_known_poses_are_recovered_in_any_rotation_and_mirror_image(model, dims, device):
    same = {"coefficients": np.zeros(4)}
    rest = {"rotation": np.eye(dims), "translation": np.zeros(dims), "scale": 1.0}
    home = on_host(model.encode(distances(kidney_masks(dims, [0], device, **same, **rest))).pose)
    rotations = ortho_group.rvs(dims, 12, random_state=0)
    assert set(np.linalg.det(rotations).round()) == {-1, 1}
    for seed, rotation in enumerate(rotations):
        truth = kidney(dims, seed, rotation=rotation, **same)
        sdm = distances(torch.tensor(truth.mask, device=device)[None, None])
        pose = on_host(model.encode(sdm).pose)
        centre = truth.scale * rotation @ home.translation[0] + truth.translation
        assert degrees_between(pose.rotation, rotation @ home.rotation) < 5
        assert np.linalg.norm(pose.translation - centre) < 1
        assert pose.scale / home.scale == pytest.approx(truth.scale, rel=0.025)


def test_known_modes_are_linear_in_the_coefficients(model_2d, device):
    seeds = range(100, 160)
    truth = np.stack([kidney(2, seed).coefficients for seed in seeds])
    code = model_2d.encode(distances(kidney_masks(2, seeds, device, max_angle=180)))
    found = np.c_[code.coefficients.cpu(), np.ones(len(truth))]
    residual = truth - found @ np.linalg.lstsq(found, truth)[0]
    assert (residual.var(0) / truth.var(0) < 0.2).all()


def test_unseen_shapes_are_rebuilt_better_than_by_the_mean(model, dims, device):
    masks = kidney_masks(dims, UNSEEN, device, max_angle=180)
    code = model.encode(distances(masks))
    rebuilt = dice(model.decode(code, SHAPE[dims]) < 0, masks)
    mean_only = model.decode(code._replace(coefficients=0 * code.coefficients), SHAPE[dims])
    assert rebuilt.min() > 0.95
    assert rebuilt.mean() > dice(mean_only < 0, masks).mean() + 0.01


def test_flips_and_axis_orders_leave_the_coefficients_alone(model, dims, device):
    sdm = distances(kidney_masks(dims, [100], device))
    expected = model.encode(sdm).coefficients
    for order in itertools.permutations(range(dims)):
        for flipped in ([], [2], [2, 3]):
            moved = sdm.permute(0, 1, *(2 + axis for axis in order)).flip(flipped)
            code = model.encode(moved, spacing=[SPACING[dims][axis] for axis in order])
            assert model.in_deviations(code.coefficients - expected).abs().max() < 0.02


def test_a_tight_and_a_loose_crop_give_one_code(model, dims, device):
    loose = kidney_masks(dims, [100], device)
    box = ndimage.find_objects(loose[0, 0].int().cpu().numpy())[0]
    tight = loose[(..., *(slice(part.start - 2, part.stop + 2) for part in box))]
    first, second = (model.encode(distances(mask)) for mask in (loose, tight))
    assert degrees_between(first.pose.rotation.cpu(), second.pose.rotation.cpu()) < 0.5
    assert model.in_deviations(first.coefficients - second.coefficients).abs().max() < 0.2


def test_another_spacing_and_size_give_the_same_shape(model_2d, device):
    grid = {"shape": (150, 200), "spacing": (1.3, 1.0)}
    sdm = distances(kidney_masks(2, UNSEEN, device, scale=1.4, **grid), spacing=grid["spacing"])
    large = model_2d.encode(sdm, spacing=grid["spacing"])
    usual = model_2d.encode(distances(kidney_masks(2, UNSEEN, device, scale=1.0)))
    np.testing.assert_allclose((large.pose.scale / usual.pose.scale).cpu(), 1.4, rtol=0.01)
    gap = model_2d.in_deviations(large.coefficients - usual.coefficients)
    assert gap[:, :2].abs().max() < 0.35


def test_the_standard_view_is_the_same_from_every_pose(model, dims, device):
    masks = kidney_masks(dims, UNSEEN, device, max_angle=180, coefficients=np.ones(4))
    pose = model.encode(distances(masks)).pose
    views = model.standardize(torch.cat([masks, ~masks], 1), pose, zoom=2)
    assert views.shape == (8, 2, *(2 * size - 1 for size in model.frame.shape))
    assert dice(views[1:, 0] > 0.5, views[:1, 0] > 0.5).min() > 0.92
    torch.testing.assert_close(views[:, 1], 1 - views[:, 0])


def test_the_network_corrects_a_wrong_pose(model_2d, device):
    sdm = distances(kidney_masks(2, UNSEEN, device))
    right = model_2d.encode(sdm).pose
    error = (turn(2, 10), np.array([3.0, -3.0]), 1.06)
    wrong = right.compose(sl.Pose(*(torch.tensor(part).to(sdm)[None] for part in error)))
    spacing = torch.tensor(SPACING[2], device=device).expand(8, 2)
    corrected = wrong.compose(model_2d.on(device).transformer.correction(sdm, spacing, wrong))
    assert degrees_between(corrected.rotation.cpu(), right.rotation.cpu()).max() < 4
    assert (corrected.translation - right.translation).norm(dim=1).max() < 1.7
    assert (corrected.scale / right.scale - 1).abs().max() < 0.03


def test_the_network_steadies_the_pose_of_a_bitten_map(model_2d, device):
    masks = kidney_masks(2, UNSEEN, device, max_angle=5, max_shift=2)
    bitten = masks.clone()
    bitten[..., 18:28, 24:31] = False

    def drift(model):
        clean, faulty = (model.encode(distances(mask)).pose for mask in (masks, bitten))
        return (clean.translation - faulty.translation).norm(dim=1).mean()

    assert drift(model_2d) < 0.7 * drift(fit_kidneys(2, 40, pose="moments", cells=1500))


def test_coefficients_in_deviations_stay_on_their_device(model_2d, device):
    steps = torch.tensor([[-2.0], [0.5]])
    found = model_2d.in_deviations((steps * model_2d.basis.deviations).to(device))
    torch.testing.assert_close(found, steps.expand(2, 6).to(device))
    elsewhere = torch.empty(2, 6, device="meta")
    assert copy.deepcopy(model_2d).in_deviations(elsewhere).device == elsewhere.device


def test_the_model_stays_frozen_inside_a_network_that_trains(model_2d, device):
    sdm = distances(kidney_masks(2, [100, 101], device))
    model = copy.deepcopy(model_2d).eval()
    expected, before = model.encode(sdm), copy.deepcopy(model.state_dict())
    assert any("network" in name for name in before)
    owner = torch.nn.ModuleList([torch.nn.Conv2d(1, 1, 1).to(device), model])
    owner.train().requires_grad_()
    optimizer = torch.optim.AdamW(owner.parameters(), lr=0.1, weight_decay=1)
    model.encode(owner[0](sdm)).coefficients.square().sum().backward()
    optimizer.step()
    assert not list(model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(model.encode(sdm), expected, rtol=0, atol=0)


def test_a_model_in_float64_still_takes_float32(model_2d):
    sdm, double = distances(kidney_masks(2, [100])), copy.deepcopy(model_2d).cpu().double()
    code = double.encode(sdm)
    assert code.coefficients.dtype == torch.float32
    expected = double.decode(double.encode(sdm.double()), SHAPE[2])
    torch.testing.assert_close(double.decode(code, SHAPE[2]), expected.float(), atol=1e-2, rtol=0)


def test_a_nan_in_a_pose_shows(model_2d, device):
    sdm = distances(kidney_masks(2, [100], device))
    code = model_2d.encode(sdm)
    code.pose.translation[0, 1] = torch.nan
    assert model_2d.decode(code, SHAPE[2]).isnan().all()
    assert model_2d.standardize(sdm, code.pose).isnan().all()


def test_a_mask_in_place_of_its_distance_map_is_refused(model_2d):
    with pytest.raises(ValueError, match="signed_distance"):
        model_2d.encode(kidney_masks(2, [100]))


def test_bad_arguments_are_named(model_2d, device):
    sdm = distances(kidney_masks(2, [100], device))
    code = model_2d.encode(sdm)
    for wrong in (sdm[0], sdm[None], sdm.repeat(1, 2, 1, 1)):
        with pytest.raises(ValueError, match=r"2D model.*\(B, 1, \*S\)"):
            model_2d.encode(wrong)
    with pytest.raises(TypeError, match="ndarray"):
        model_2d.encode(sdm.cpu().numpy())
    with pytest.raises(ValueError, match="2 numbers"):
        model_2d.encode(sdm, spacing=(1, 1, 1))
    with pytest.raises(ValueError, match=r"\(B, 6\)"):
        model_2d.decode(code._replace(coefficients=code.coefficients[:, :3]), SHAPE[2])
    with pytest.raises(ValueError, match="2 sizes"):
        model_2d.decode(code, SHAPE[3])
