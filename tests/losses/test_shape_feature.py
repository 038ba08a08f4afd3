"""Eq. 2 to 5: the loss between the features of two distance maps."""

import copy
import math

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, distances, fit_kidneys, kidney_masks, turn
from scipy.spatial.transform import Rotation

import shapeloss as sl


def pair(dims, device, **change):
    """The map of a changed kidney, and of the kidney."""
    rest = {"rotation": np.eye(dims), "translation": np.zeros(dims), "scale": 1.0}
    rest["coefficients"] = np.zeros(4)
    return [distances(kidney_masks(dims, [0], device, **o)) for o in (rest | change, rest)]


def literal_terms(model, sdm, target):
    """`|φ(ŷ) - φ(y)|` from two separate codes, each in the library's units."""
    (R, t, s, b), (R0, t0, s0, b0) = (
        [part[0].cpu().numpy() for part in (*code.pose, code.coefficients)]
        for code in (model.encode(sdm), model.encode(target))
    )
    relative = np.eye(3)
    relative[: len(R), : len(R)] = R @ R0.T
    angles = Rotation.from_matrix(relative).as_rotvec()[2 if len(R) == 2 else 0 :]
    modes = (b - b0) / model.basis.deviations.cpu().numpy()
    return np.abs(np.r_[(t - t0) / model.frame.radius, angles, np.log(s / s0), modes])


def test_the_terms_are_equations_2_to_5(model, dims, device):
    change = {"rotation": turn(dims, 8), "translation": [4, -3, 2][:dims], "scale": 1.06}
    sdm, target = pair(dims, device, **change, coefficients=[1, -1, 0.5, 0])
    criterion, expected = sl.ShapeFeatureLoss(model), literal_terms(model, sdm, target)
    terms, poses = criterion.terms(sdm, target), 4 if dims == 2 else 7
    assert terms.shape == (1, poses + 6) == (1, len(criterion.names))
    # The prediction starts from the target's orientation, not from a search of its own.
    np.testing.assert_allclose(terms[0, :poses].cpu(), expected[:poses], atol=0.01)
    np.testing.assert_allclose(terms[0, poses:].cpu(), expected[poses:], atol=0.1)
    torch.testing.assert_close(criterion(sdm, target), terms.sum())
    squared = sl.functional.shape_feature_loss(sdm, target, model, norm="l2")
    torch.testing.assert_close(squared, terms.square().sum())


def test_each_change_of_pose_shows_in_the_term_of_its_name(model, dims, device):
    criterion = sl.ShapeFeatureLoss(model)
    changes = {
        "translation_1": ({"translation": 8 * np.eye(dims)[1]}, 8 / model.frame.radius),
        "rotation" if dims == 2 else "rotation_2": (
            {"rotation": turn(dims, 15, (0, 0, 1))},
            math.radians(15),
        ),
        "scale": ({"scale": 0.8}, -math.log(0.8)),
    }
    for name, (change, size) in changes.items():
        terms = criterion.terms(*pair(dims, device, **change))[0].tolist()
        for other, term in zip(criterion.names[:-6], terms, strict=False):
            assert term == pytest.approx(size * (other == name), abs=0.05), (name, other)


def test_a_perfect_prediction_costs_nothing_in_any_orientation(model, dims, device):
    target = distances(kidney_masks(dims, range(100, 104), device, max_angle=180))
    target = torch.cat([target, target.flip(2)])
    terms, used = sl.ShapeFeatureLoss(model).measure(target.clone(), target)
    assert used.all()
    assert terms.max() < 1e-4


def test_the_terms_do_not_jump_where_the_mirror_image_starts_to_fit_better(model_2d, device):
    target = pair(2, device)[1]
    morph = target.lerp(target.flip(3), torch.linspace(0, 1, 41, device=device).view(-1, 1, 1, 1))
    hands = torch.linalg.det(model_2d.encode(morph).pose.rotation.cpu())
    assert hands[0] * hands[-1] < 0
    terms = sl.ShapeFeatureLoss(model_2d).terms(morph, target.expand_as(morph)).sum(1)
    assert terms[-1] > 5
    assert terms.diff().abs().max() < 0.1 * terms[-1]


def test_gradcheck(model, dims):
    sdm, target = (m.double() for m in pair(dims, "cpu", rotation=turn(dims, 9), scale=0.9))
    criterion = sl.ShapeFeatureLoss(copy.deepcopy(model))
    directions = torch.randn(3, *sdm.shape, dtype=torch.float64) + 0.3

    def terms(steps):
        return criterion.terms(sdm + torch.tensordot(steps, directions, 1), target)

    steps = torch.full((3,), 0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(terms, steps, eps=1e-7, fast_mode=True)


def test_the_target_gets_no_gradient(model_2d, device):
    sdm, target = (m.requires_grad_() for m in pair(2, device, scale=0.9))
    sl.ShapeFeatureLoss(model_2d)(sdm, target).backward()
    assert sdm.grad.any()
    assert target.grad is None


def test_empty_full_and_cut_targets_are_skipped(model, dims, device):
    whole = kidney_masks(dims, [100], device)
    cut = whole.roll(SHAPE[dims][0] // 2, 2)
    cut[:, :, SHAPE[dims][0] // 2 :] = False
    target = distances(torch.cat([whole, whole & False, whole | True, cut]))
    sdm = distances(kidney_masks(dims, range(101, 105), device)).requires_grad_()
    criterion = sl.ShapeFeatureLoss(model)
    value = criterion(sdm, target)
    value.backward()
    torch.testing.assert_close(value, criterion(sdm[:1], target[:1]), atol=1e-3, rtol=1e-4)
    assert sdm.grad[0].any()
    assert not sdm.grad[1:].any()
    assert criterion(sdm[1:], target[1:]) == 0


def test_aligned_data_has_only_mode_terms_which_are_equation_4(device):
    model = fit_kidneys(2, 8, pose="none", modes=3, cells=900)
    sdm, target = pair(2, device, translation=(3, 0))
    criterion = sl.ShapeFeatureLoss(model)
    assert criterion.names == ("mode_0", "mode_1", "mode_2")
    expected = literal_terms(model, sdm, target)[4:]
    np.testing.assert_allclose(criterion.terms(sdm, target)[0].cpu(), expected, atol=1e-4)


def test_the_calls_spacing_overrides_the_constructors(model_2d, device):
    sdm, target = pair(2, device, translation=(6, 0))
    expected = sl.ShapeFeatureLoss(model_2d)(sdm, target)
    sdm, target, swapped = sdm.mT, target.mT, SPACING[2][::-1]
    for criterion, spacing in [
        (sl.ShapeFeatureLoss(model_2d, spacing=np.array(swapped)), None),
        (sl.ShapeFeatureLoss(model_2d, spacing=(3, 3)), torch.tensor([swapped])),
    ]:
        value = criterion(sdm, target, spacing=spacing)
        torch.testing.assert_close(value, expected, atol=0.02, rtol=0)


def test_bad_arguments_are_named(model_2d, device):
    sdm, target = pair(2, device)
    with pytest.raises(TypeError, match=r"ShapeModel\.load"):
        sl.ShapeFeatureLoss("kidney.safetensors")
    with pytest.raises(ValueError, match="norm"):
        sl.ShapeFeatureLoss(model_2d, norm="huber")
    with pytest.raises(ValueError, match="2 numbers"):
        sl.ShapeFeatureLoss(model_2d, spacing=(1, 1, 1))
    with pytest.raises(ValueError, match="one shape"):
        sl.ShapeFeatureLoss(model_2d)(sdm.repeat(2, 1, 1, 1), target)
    with pytest.raises(ValueError, match="target_sdm must have the shape"):
        sl.ShapeFeatureLoss(model_2d).terms(sdm, target[:, 0])


def test_a_mask_or_a_map_that_is_positive_inside_is_refused(model, dims):
    sdm, target = pair(dims, "cpu")
    mask = (target < 0).float()
    for labels in (mask, 0.9 * mask + 0.05, mask.masked_fill(target > 20, -100)):
        with pytest.raises(ValueError, match=r"signed_distance.*as integers"):
            sl.ShapeFeatureLoss(model)(sdm, labels)
        assert sl.ShapeFeatureLoss(model, sigmoid=True)(-sdm.roll(2, 2), labels) > 0.1
    with pytest.raises(ValueError, match="negative inside"):
        sl.ShapeFeatureLoss({1: model, 2: model})(*[torch.cat([target, -target], 1)] * 2)
    with pytest.raises(ValueError, match="negative inside"):
        sl.ShapeFeatureLoss(model)(-sdm, -target)


@pytest.mark.parametrize("channels", [1, 2])
def test_logits_get_the_features_of_their_soft_signed_distance(model, dims, channels, device):
    sdm, target = pair(dims, device, translation=[9, -5, 4][:dims], coefficients=[1, -1, 0, 0])
    odds, criterion = (-0.5 * sdm).requires_grad_(), sl.ShapeFeatureLoss(model)
    logits = torch.cat([-odds / 2, odds / 2], 1) if channels == 2 else odds
    soft = sl.soft_signed_distance(odds.sigmoid(), spacing=SPACING[dims], truncate=model.reach)
    values = [
        criterion(logits, (target < 0).long()),
        criterion(sl.TwoHeadedOutput(logits, soft), (target < 0).float()),
        criterion(soft, target.clamp(-model.reach, model.reach)),
    ]
    gradients = [torch.autograd.grad(value, odds, retain_graph=True)[0] for value in values]
    for value, gradient in zip(values[1:], gradients[1:], strict=True):
        torch.testing.assert_close(value, values[0], rtol=1e-4, atol=0)
        assert (gradient - gradients[0]).norm() < 1e-2 * gradient.norm()


def test_the_targets_pose_may_align_both_maps(model, dims, device):
    sdm, target = pair(dims, device, translation=[3, -2, 2][:dims], scale=1.05)
    terms = sl.ShapeFeatureLoss(model, align="target").terms(sdm, target)[0].cpu()
    pose, bound = model.encode(target).pose, model.frame.truncation
    views = [(model.standardize(m, pose) / pose.scale).clamp(-bound, bound) for m in (sdm, target)]
    modes = (views[0] - views[1]).flatten().cpu() @ model.basis.modes.flatten(1).T
    np.testing.assert_allclose(terms[-6:], (modes / model.basis.deviations).abs(), atol=0.03)
    np.testing.assert_allclose(terms[:-6], literal_terms(model, sdm, target)[:-6], atol=0.01)
