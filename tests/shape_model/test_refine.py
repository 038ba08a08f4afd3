"""`ShapeModel.refine` and `ShapeModel.score`, on kidneys that the model has not seen."""

import copy
import math

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, dice, kidney_masks, turn
from scipy.stats import spearmanr
from stalls import ForbidStalls
from torch._subclasses.fake_tensor import FakeTensorMode

import shapeloss as sl


def logits_of(masks, confidence=4.0):
    return confidence * (2.0 * masks - 1)


def damaged(masks):
    """A slab missing from the middle, and a blob in a corner."""
    masks = masks.clone()
    middle = masks.shape[2] // 2
    masks[:, :, middle - 1 : middle + 1] = False
    masks[(..., *[slice(1, 6)] * (masks.ndim - 2))] = True
    return masks


def corner(masks):
    return masks[(..., *[slice(1, 5)] * (masks.ndim - 2))]


def test_a_gap_is_filled_and_a_blob_removed(model, dims, device):
    truth = kidney_masks(dims, range(100, 104), device)
    before = damaged(truth)
    after = model.refine(logits_of(before)) > 0
    assert (1 - dice(after, truth) < 0.6 * (1 - dice(before, truth))).all()
    assert not corner(after).any()


@pytest.mark.parametrize("degrees", [0, 100, 200])
@pytest.mark.parametrize("hand", [1, -1])
def test_the_match_finds_any_orientation(model, dims, device, degrees, hand):
    truth = kidney_masks(dims, [100], device, rotation=turn(dims, degrees))
    truth = truth if hand == 1 else truth.flip(2)
    assert dice(model.refine(logits_of(truth), strength=math.inf) > 0, truth) > 0.9


def test_a_cut_organ_is_matched_by_what_is_in_view(model, dims, device):
    truth = kidney_masks(dims, range(100, 104), device)[:, :, : SHAPE[dims][0] * 3 // 5]
    assert (dice(model.refine(logits_of(truth)) > 0, truth) > 0.93).all()


def test_each_sample_has_its_own_spacing(model_2d, device):
    fine = kidney_masks(2, [100], device, shape=(66, 66), spacing=(2.0, 2.0))
    coarse = kidney_masks(2, [101], device, shape=(66, 66), spacing=(4.0, 3.0))
    logits = logits_of(damaged(torch.cat([fine, coarse])))
    together = model_2d.refine(logits, spacing=[(2.0, 2.0), (4.0, 3.0)])
    alone = model_2d.refine(logits[1:], spacing=(4.0, 3.0))
    assert not torch.equal(alone, logits[1:])
    torch.testing.assert_close(together[1:], alone, atol=0.05, rtol=0)


def test_a_confident_prediction_of_an_unusual_organ_survives(model, dims, device):
    unusual = kidney_masks(dims, [100], device)
    unusual |= unusual.roll(SHAPE[dims][1] // 8, 3)
    assert torch.equal(model.refine(logits_of(unusual, 10)) > 0, unusual)
    assert not torch.equal(model.refine(logits_of(unusual, 2)) > 0, unusual)


@pytest.mark.parametrize("strength", [9, math.inf])
@pytest.mark.parametrize("kind", ["empty", "speck", "two"])
def test_what_is_no_single_organ_comes_back_unchanged(model, dims, device, kind, strength):
    masks = kidney_masks(dims, [100], device)
    masks = torch.cat([masks, masks], 3) if kind == "two" else torch.zeros_like(masks)
    if kind == "speck":
        masks[(..., *[slice(14, 17)] * dims)] = True
    logits = logits_of(masks, 2)
    assert torch.equal(model.refine(logits, strength=strength), logits)


def test_strength_bounds_the_change(model_2d, device):
    logits = logits_of(damaged(kidney_masks(2, [100], device)))
    assert torch.equal(model_2d.refine(logits, strength=0), logits)
    assert (model_2d.refine(logits, strength=2) - logits).abs().max().item() == pytest.approx(2)


def test_only_the_odds_of_the_chosen_labels_change(model_2d, device):
    odds = logits_of(damaged(kidney_masks(2, [100], device)))
    expected = model_2d.refine(odds)
    inner, outer = torch.randn(2, 1, 2, *SHAPE[2], device=device).log_softmax(2)
    logits = torch.cat([outer, inner + odds], 1)
    refined = model_2d.refine(logits, labels=(2, 3))
    torch.testing.assert_close(refined, torch.cat([outer, inner + expected], 1), atol=0.01, rtol=0)
    two = model_2d.refine(torch.cat([torch.zeros_like(odds), odds], 1))
    torch.testing.assert_close(two[:, 1:] - two[:, :1], expected)


@pytest.mark.parametrize("labels", [np.int64(2), np.array([2]), torch.tensor(2), [np.uint8(2)]])
def test_labels_may_come_from_numpy_or_torch(model_2d, device, labels):
    odds = logits_of(damaged(kidney_masks(2, [100], device)))
    logits = torch.cat([torch.zeros_like(odds), -odds, odds], 1)
    assert torch.equal(model_2d.refine(logits, labels=labels), model_2d.refine(logits, labels=2))


@pytest.mark.parametrize("strength", [9, math.inf])
@pytest.mark.parametrize("barred", [-math.inf, torch.finfo().min])
def test_logits_that_bar_a_class_give_no_nan(model_2d, device, barred, strength):
    logits = logits_of(damaged(kidney_masks(2, [100], device)))
    expected = model_2d.refine(logits, strength=strength)
    logits[..., -2:] = barred
    refined = model_2d.refine(logits, strength=strength)
    torch.testing.assert_close(refined[..., :-2], expected[..., :-2], atol=0.01, rtol=0)
    assert (refined[..., -2:] < -8).all()


def test_a_nan_stays_where_it_is_and_spares_the_other_samples(model_2d, device):
    logits = logits_of(damaged(kidney_masks(2, [100, 101], device)))
    logits[0, 0, -1, -1] = math.nan
    refined = model_2d.refine(logits)
    torch.testing.assert_close(refined[0], logits[0], equal_nan=True)
    assert not corner(refined[1:] > 0).any()


def test_aligned_data_is_matched_in_place(device):
    upright = {"max_angle": 0, "max_shift": 0}
    masks = kidney_masks(2, range(30), **upright)
    model = sl.fit_shape_model(masks, spacing=SPACING[2], pose="none", cells=1500, progress=False)
    truth = kidney_masks(2, [100, 101], device, **upright)
    assert (dice(model.refine(logits_of(damaged(truth))) > 0, truth) > 0.95).all()


def test_half_precision_and_an_empty_batch(model_2d, device):
    logits = logits_of(damaged(kidney_masks(2, [100], device)))
    with torch.autocast(device.type, torch.bfloat16):
        refined = model_2d.refine(logits.bfloat16())
    torch.testing.assert_close(refined, model_2d.refine(logits))
    assert model_2d.refine(logits[:0]).shape == logits[:0].shape


def test_refining_stays_on_the_device(model_3d):
    model = copy.deepcopy(model_3d).to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True), ForbidStalls():
        assert model.refine(torch.zeros(2, 2, *SHAPE[3], device="meta")).device.type == "meta"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": -1}, "strength"),
        ({"strength": math.nan}, "strength"),
        ({"labels": 2}, "labels from 1 to 1"),
        ({"labels": [1.5]}, "integer label"),
        ({"spacing": (0.002, 0.0025)}, "units"),
    ],
)
def test_bad_arguments_are_named(model_2d, options, message):
    with pytest.raises(ValueError, match=message):
        model_2d.refine(torch.zeros(1, 2, *SHAPE[2]), **options)


def test_the_score_rises_as_a_mask_gets_worse(model, dims, device):
    truth = kidney_masks(dims, [100], device)
    worse = truth.repeat(6, *[1] * (dims + 1))
    middle = SHAPE[dims][0] // 2
    for depth, mask in enumerate(worse):
        mask[:, middle - depth : middle + depth] = False
    scores = model.score(worse).cpu()
    assert scores[0] < 2
    assert spearmanr(scores, dice(worse, truth).cpu()).statistic < -0.9
    assert model.score(torch.zeros_like(truth)) == math.inf
