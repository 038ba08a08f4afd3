"""`fit_shape_model`: what it takes, what it refuses, and its PCA against NumPy's SVD."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, dice, distances, fit_kidneys, kidney, kidney_masks, turn

import shapeloss as sl
from shapeloss.fit import stn_training
from shapeloss.fit.pca import PrincipalComponents
from shapeloss.fit.registration import register_to
from shapeloss.shape_model.frame import Frame

MASKS = [kidney(2, seed).mask for seed in range(6)]


def fit(masks=MASKS, **options):
    quick = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    return sl.fit_shape_model(masks, **quick | options)


def assert_same(first, second, tolerance=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def rebuilt_dice(model, masks):
    return dice(model.decode(model.encode(distances(masks)), masks.shape[2:]) < 0, masks)


def test_the_pca_is_the_svd_of_the_centred_maps(device):
    maps = torch.randn(9, 1, 5, 7) * torch.linspace(1, 9, 7)
    flat = maps.flatten(1).double().numpy()
    _, singular, directions = np.linalg.svd(flat - flat.mean(0), full_matrices=False)
    components = PrincipalComponents(maps.to(device), Frame((5, 7), 1.0, 1.0, 1.0))
    basis = components.basis(4).cpu()
    np.testing.assert_allclose(basis.mean.flatten(), flat.mean(0), atol=1e-5)
    cosines = basis.modes.flatten(1).numpy() @ directions[:4].T
    np.testing.assert_allclose(np.abs(cosines), np.eye(4), atol=1e-4)
    np.testing.assert_allclose(basis.deviations, singular[:4] / 8**0.5, rtol=1e-4)
    shares = singular[:8] ** 2 / (singular**2).sum()
    np.testing.assert_allclose(components.variance_ratios, shares, atol=1e-5)


def test_the_fitted_masks_have_white_coefficients_as_the_model_encodes_them(model_2d, device):
    code = model_2d.encode(distances(kidney_masks(2, range(40), device)))
    white = model_2d.in_deviations(code.coefficients).cpu().numpy()
    np.testing.assert_allclose(white.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(np.cov(white.T), np.eye(6), atol=0.15)
    np.testing.assert_allclose(model_2d.summary.translations, code.pose.translation.cpu(), atol=0.2)
    np.testing.assert_allclose(model_2d.summary.rotations, code.pose.rotation.cpu(), atol=0.02)


def test_registration_undoes_a_known_pose(model, dims, device):
    frame, reference = model.frame, model.transformer.reference.to(device)
    wrong = (turn(dims, 12), np.array([3.0, -2.0, 2.0][:dims]), 1.08)
    start = sl.Pose(*(torch.tensor(part).to(reference)[None] for part in wrong))
    spacing = torch.full((1, dims), frame.step, device=device)
    pose = register_to(reference, frame, reference[None, None], spacing, start)
    np.testing.assert_allclose(pose.rotation[0].cpu(), np.eye(dims), atol=0.01)
    assert pose.translation.norm() < 0.1
    assert pose.scale.item() == pytest.approx(1, abs=0.005)


def test_modes_are_chosen_by_variance_or_by_number():
    held = fit().summary.variance_ratios.cumsum()
    assert fit(variance=held[1] - 0.001).num_modes == 2
    assert fit(variance=held[1] + 0.001).num_modes == 3
    assert fit(variance=1).num_modes == 5
    assert fit(variance=1, max_modes=2).num_modes == 2
    assert fit(variance=0.1, max_modes=2, modes=4).num_modes == 4


def test_a_seed_repeats_a_fit_and_the_global_seed_is_left_alone():
    state, options = torch.get_rng_state(), {"pose": "stn", "stn_steps": 4}
    first = fit(**options)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_same(fit(**options), first)
    assert not torch.equal(fit(**options, seed=1).basis.mean, first.basis.mean)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_reach_the_fit(context):
    with context():
        model = fit(pose="stn", stn_steps=4)
    assert_same(model, fit(pose="stn", stn_steps=4))
    assert not any(buffer.is_inference() for buffer in model.buffers())


@pytest.mark.parametrize("rate", [3.0, 1e30])
def test_a_diverged_network_leaves_the_pose_to_the_moments(monkeypatch, rate):
    monkeypatch.setattr(stn_training, "_LEARNING_RATE", rate)
    masks = kidney_masks(2, range(6))
    model = fit(pose="stn", stn_steps=4)
    radii = (masks.sum((1, 2, 3)) * np.prod(SPACING[2]) / np.pi).sqrt().float()
    scales = model.encode(distances(masks)).pose.scale
    torch.testing.assert_close(scales * model.frame.radius, radii, rtol=0.03, atol=0)
    assert rebuilt_dice(model, masks).min() > 0.97


def test_a_fit_on_a_device_comes_back_on_the_cpu(device):
    model = fit(
        torch.tensor(np.stack(MASKS), device=device), pose="stn", stn_steps=4, device=device
    )
    assert {buffer.device.type for buffer in model.buffers()} == {"cpu"}
    assert rebuilt_dice(model, kidney_masks(2, range(6), device)).min() > 0.97


@pytest.mark.parametrize(
    "store",
    [
        lambda mask: mask.astype(np.uint8) * 255,
        lambda mask: mask.astype(">i2"),
        lambda mask: mask * 0.988 + 0.01,
        lambda mask: mask * np.arange(1, 57),
        lambda mask: np.asfortranarray(mask[::-1])[::-1],
        lambda mask: mask.tolist(),
        lambda mask: torch.tensor(mask)[None, None],
        lambda mask: torch.tensor(mask).to(torch.uint16),
        lambda mask: torch.tensor(mask).half().requires_grad_(),
        lambda mask: np.pad(mask, ((0, 30), (7, 0))),
        lambda mask: mask[mask.any(1)][:, mask.any(0)],
    ],
)
def test_storage_and_cropping_do_not_change_the_model(store):
    assert_same(fit(map(store, MASKS)), fit())


@pytest.mark.parametrize("hold", [list, np.array, torch.tensor])
@pytest.mark.parametrize("spacing", [SPACING[2], [SPACING[2]] * 6])
def test_spacing_is_one_for_all_or_one_each(hold, spacing):
    model = fit(spacing=hold(spacing))
    assert_same(model, fit())
    assert model.summary.spacing == SPACING[2]


def test_masks_from_files_without_spacing_count_in_voxels():
    assert_same(fit(spacing=[None] * 6), fit(spacing=(1, 1)))


def test_masks_of_any_size_spacing_rotation_and_hand_go_into_one_model(dims, device):
    spacings = [np.roll([2.5, 3.0, 5.0][-dims:], seed) for seed in range(12)]
    masks = [
        kidney(dims, seed, shape=(130 // steps).astype(int), spacing=steps, max_angle=180).mask
        for seed, steps in enumerate(spacings)
    ]
    masks[::2] = [mask[::-1] for mask in masks[::2]]
    model = fit(masks, spacing=spacings, cells=3000)
    hands = np.linalg.det(model.summary.rotations)
    np.testing.assert_allclose(hands * hands[0], [1, -1] * 6, atol=1e-4)
    unseen = kidney_masks(dims, range(100, 104), device)
    code = model.encode(distances(unseen), spacing=SPACING[dims])
    assert dice(model.decode(code, SHAPE[dims], spacing=SPACING[dims]) < 0, unseen).min() > 0.94
    with pytest.raises(ValueError, match="differed in spacing"):
        model.encode(distances(unseen))


def test_masks_are_streamed():
    alive = []

    def masks():
        for mask in MASKS:
            assert sum(reference() is not None for reference in alive) <= 1
            alive.append(weakref.ref(fresh := mask.copy()))
            yield fresh

    assert len(fit(masks()).summary.names) == 6


def test_without_a_pose_the_modes_hold_the_position_too(dims, device):
    aligned = {"rotation": np.eye(dims), "scale": 1.0, "coefficients": np.zeros(4)}

    def shifted(millimetres):
        shift = np.eye(dims)[0] * millimetres + 5
        return kidney_masks(dims, [0], translation=shift, **aligned)

    masks = torch.cat([shifted(n) for n in range(-4, 5)])
    model = fit(masks, spacing=SPACING[dims], pose="none", modes=2, cells=5000)
    unseen = torch.cat([shifted(n) for n in (-2.5, 0.5, 3.5)]).to(device)
    code = model.encode(distances(unseen))
    assert (code.pose.rotation == torch.eye(dims, device=device)).all()
    assert (code.pose.translation == code.pose.translation[0]).all()
    assert (code.pose.scale == 1).all()
    assert code.coefficients[:, 0].diff().prod() > 0
    assert rebuilt_dice(model, unseen).min() > 0.94


@pytest.mark.parametrize("seeds", [[0, 0], [0, 1], [0] * 5, [0, 1] * 3])
def test_repeated_masks_are_rebuilt_although_they_span_few_modes(seeds):
    masks = kidney_masks(2, seeds)
    model = fit(masks, modes=len(seeds) - 1, cells=1500)
    assert rebuilt_dice(model, masks).min() > 0.985
    assert torch.linalg.matrix_norm(model.basis.modes.flatten(1), 2) < 1.001
    assert np.isfinite(model.summary.held_out_scores).all()


def test_balls_fit_although_they_have_no_orientation(dims):
    reach = np.linalg.norm(np.indices([24] * dims) - 11.5, axis=0)
    masks = torch.tensor(np.stack([reach < radius for radius in (6, 7, 8, 9)]))[:, None]
    model = fit(masks, spacing=None, pose="stn", stn_steps=4, cells=3000)
    rebuilt = model.decode(model.encode(sl.signed_distance(masks)), masks.shape[2:])
    assert dice(rebuilt < 0, masks).min() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": []}, "at least 2 masks, but got 0"),
        ({"masks": MASKS[:1]}, "at least 2 masks, but got 1"),
        ({"masks": [MASKS[0], 0 * MASKS[0], np.ones((0, 4))]}, r"got 1.*2 empty.*which labels"),
        ({"masks": [*MASKS, np.where(MASKS[0], 1, np.nan)]}, "Mask 6 holds NaN"),
        ({"masks": [*MASKS, np.ones((3, 3, 3))]}, "Mask 6 is 3D, but the first mask is 2D"),
        ({"masks": [np.ones((2, 3, 3, 3))] * 2}, r"Mask 0 has the shape \(2, 3, 3, 3\)"),
        ({"masks": ["a.nii", "b.nii"]}, "read_mask"),
        ({"masks": [None] * 4001}, "at most 4000"),
        ({"spacing": 2.0}, "2 numbers"),
        ({"spacing": []}, "2 numbers"),
        ({"spacing": (1, 1, 1)}, "2 numbers"),
        ({"spacing": (1, 0)}, "positive"),
        ({"spacing": [(1, 1)] * 5}, "more masks than the 5 spacings"),
        ({"spacing": [(1, 1)] * 7}, "7 spacings for 6 masks"),
        ({"spacing": [(1, 1)] * 5 + [(1, 1, 1)]}, "Mask 5: spacing must hold 2 numbers"),
        ({"spacing": [(1, 1)] * 5 + [None]}, "Mask 5 has no spacing"),
        ({"spacing": [(1, 1)] * 5 + [(0.001, 0.001)]}, "Mask 5 is 0.00.* units"),
        ({"names": ["a"]}, "1 names for 6 masks"),
        ({"modes": 6}, "6 masks give at most 5 modes"),
        ({"modes": 0}, "modes must be"),
        ({"modes": 0.95}, "modes must be"),
        ({"modes": 2.5}, "modes must be"),
        ({"max_modes": 0}, "max_modes must be"),
        ({"stn_steps": 0}, "stn_steps must be"),
        ({"variance": 99}, "variance is a share"),
        ({"pose": "rigid"}, "'stn', 'moments' or 'none'"),
        ({"cells": 10**6}, "cells must be"),
        ({"masks": MASKS * 100, "cells": 300_000}, "600 masks allow at most cells=208333"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr("shapeloss.fit.label_maps.MAX_MASKS", 8)
    with pytest.raises(ValueError, match="at most 8"):
        fit(itertools.cycle(MASKS))


@pytest.mark.parametrize("shown", [True, False])
def test_progress_bars_can_be_turned_off(shown, capsys):
    fit_kidneys(2, 3, cells=600, stn_steps=1, progress=shown)
    printed = capsys.readouterr()
    assert ("Training the STN" in printed.err) == bool(printed.err) == shown
    assert not printed.out
