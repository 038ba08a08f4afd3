import copy
import pickle

import pytest
import torch
from phantoms import SHAPE, SPACING, dice, hearts, kidney_masks, kidney_pair
from stalls import ForbidStalls
from torch._subclasses.fake_tensor import FakeTensorMode

import shapeloss as sl


def logits_of(masks, confidence=8.0):
    return confidence * (2.0 * masks - 1)


def with_blob(masks):
    masks = masks.clone()
    masks[(..., *[slice(1, 9)] * (masks.ndim - 2))] = True
    return masks


def descend(prior, logits, steps):
    logits = logits.clone().requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.5, eps=1e-6)
    for _ in range(steps):
        optimizer.zero_grad()
        prior(logits).backward()
        optimizer.step()
    return logits.detach()


def test_plausible_shapes_cost_least(model, dims, device):
    prior, masks = sl.ShapePriorLoss(model, ramp_steps=0), kidney_masks(dims, [100, 101], device)
    plausible = prior(logits_of(masks))
    for implausible in (with_blob(masks), torch.zeros_like(masks), torch.ones_like(masks)):
        assert prior(logits_of(implausible)) > 10 * plausible


def test_two_organs_cost_as_little_as_one(model, dims, device):
    prior, pair = sl.ShapePriorLoss(model, ramp_steps=0), kidney_pair(dims, 100, device)
    halves = [prior(logits_of(half)) for half in pair.chunk(2, -1)]
    assert prior(logits_of(pair)) < 2 * max(halves)
    assert sl.ShapePriorLoss(model, ramp_steps=0, instances=1)(logits_of(pair)) > 10 * max(halves)


def test_a_small_second_organ_is_kept_but_a_ball_of_its_size_is_not(model_3d, device):
    prior = sl.ShapePriorLoss(model_3d, ramp_steps=0)
    first, small = kidney_pair(3, 100, device, scale=0.5).chunk(2, -1)
    grid = torch.stack(torch.meshgrid(*map(torch.arange, SHAPE[3]), indexing="ij"), -1)
    radii = ((grid - 15) * torch.tensor(SPACING[3])).norm(dim=-1).to(device)
    ball = (radii < radii.flatten().kthvalue(int(small.sum())).values)[None, None]
    kept, erased = (
        descend(prior, logits_of(torch.cat([first, second], -1), 3), 8).chunk(2, -1)[1] > 0
        for second in (small, ball)
    )
    assert dice(kept, small) > 0.97
    assert not erased.any()


def test_descent_keeps_both_organs(pair_model, device):
    pair = kidney_pair(2, 100, device)
    logits = descend(sl.ShapePriorLoss(pair_model, ramp_steps=0), logits_of(with_blob(pair), 3), 12)
    assert dice(logits > 0, pair) > 0.99


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_joint_model_objects_to_a_wrong_label_inside_a_right_outline(
    heart_model, device, sigmoid
):
    labels = hearts(2, [100], device, max_shift=0)
    faulty = labels.clone()
    faulty[..., 25:32, 25:30] = 3
    prior = sl.ShapePriorLoss(heart_model, ramp_steps=0, sigmoid=sigmoid)
    right, wrong = (
        logits_of(torch.cat([maps == k for k in range(sigmoid, 4)], 1)) for maps in (labels, faulty)
    )
    assert prior(wrong) > 10 * prior(right)


def test_descent_removes_a_blob_and_keeps_the_organ_as_it_is(model_2d, device):
    masks = kidney_masks(2, [100], device, coefficients=(2, -2, 1.5, 0))
    logits = descend(sl.ShapePriorLoss(model_2d, ramp_steps=0), logits_of(with_blob(masks), 3), 30)
    assert not (logits[..., 1:9, 1:9] > 0).any()
    assert dice(logits > 0, masks) > 0.97


@pytest.mark.parametrize("level", [-10.0, -1e4])
def test_an_empty_prediction_is_pushed_up(model, dims, device, level):
    logits = torch.full((1, 1, *SHAPE[dims]), level, device=device, requires_grad=True)
    sl.ShapePriorLoss(model, weight=1, ramp_steps=0)(logits).backward()
    assert logits.grad.sum() < -0.9


@pytest.mark.parametrize("level", [0.0, 1e4])
def test_a_flat_prediction_has_a_finite_loss_and_gradient(model, dims, device, level):
    logits = torch.full((1, 1, *SHAPE[dims]), level, device=device, requires_grad=True)
    value = sl.ShapePriorLoss(model, ramp_steps=0)(logits)
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


def test_a_nan_shows(model_2d, device):
    logits = logits_of(kidney_masks(2, [100], device))
    logits[..., 0, 0] = torch.nan
    assert sl.ShapePriorLoss(model_2d)(logits).isnan()


def test_layouts_and_precisions_agree(model_2d, device):
    odds = logits_of(with_blob(kidney_masks(2, [100], device)))
    prior = sl.ShapePriorLoss(model_2d, ramp_steps=0)
    expected, zero = prior(odds), torch.zeros_like(odds)
    torch.testing.assert_close(prior(torch.cat([zero, odds], 1)), expected)
    torch.testing.assert_close(prior(sl.TwoHeadedOutput(odds, -odds)), expected)
    by_label = sl.ShapePriorLoss({2: model_2d}, ramp_steps=0)
    torch.testing.assert_close(by_label(torch.cat([zero, zero - 99, odds], 1)), expected)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(prior(odds.bfloat16()), expected)
    empty = prior(odds[:0].requires_grad_())
    assert empty == 0
    assert empty.requires_grad


def test_the_ramp_moves_only_in_training_and_resumes(model_2d, device):
    logits = logits_of(with_blob(kidney_masks(2, [100], device)))
    full = sl.ShapePriorLoss(model_2d, ramp_steps=0)(logits)
    prior = sl.ShapePriorLoss(model_2d, ramp_steps=4)
    torch.testing.assert_close(prior(logits), full / 4)
    with torch.no_grad():
        prior(logits)
    resumed = sl.ShapePriorLoss(model_2d, ramp_steps=4)
    resumed.load_state_dict(pickle.loads(pickle.dumps(prior)).state_dict())
    torch.testing.assert_close(resumed(logits), full / 2)


def test_a_step_stays_on_the_device(model_3d):
    prior = sl.ShapePriorLoss(copy.deepcopy(model_3d)).to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        logits = torch.zeros(2, 2, *SHAPE[3], device="meta", requires_grad=True)
        prior(logits)
        with ForbidStalls():
            prior(logits).backward()
    assert logits.grad.device.type == "meta"


def test_it_compiles_to_one_graph(model_2d, device):
    logits = logits_of(with_blob(kidney_masks(2, [100], device)))
    prior = sl.ShapePriorLoss(model_2d, ramp_steps=0).to(device)
    compiled = torch.compile(prior, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(logits), prior(logits))


def test_bad_arguments_are_named(model_2d):
    with pytest.raises(ValueError, match="weight"):
        sl.ShapePriorLoss(model_2d, weight=-1)
    with pytest.raises(ValueError, match="instances"):
        sl.ShapePriorLoss(model_2d, instances=0)
    with pytest.raises(ValueError, match="model is 2D"):
        sl.ShapePriorLoss(model_2d)(torch.zeros(1, 2, 8, 8, 8))
