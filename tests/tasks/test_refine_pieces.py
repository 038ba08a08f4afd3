"""True organs that lie in pieces lose none of them."""

import pickle

import numpy as np
import pytest
import torch
from phantoms import SHAPE, SPACING, dice, kidney_masks
from scipy import ndimage

import shapeloss as sl


@pytest.mark.parametrize("kept", [(8, 20), (4, 6), (25, 3)])
def test_a_kidney_that_a_large_tumour_parts_is_unchanged(model_2d, device, kept):
    labels = kidney_masks(2, [100], device, max_angle=0, max_shift=0).long()
    rows = labels[0, 0].any(1).nonzero()[:, 0]
    labels[..., rows[0] + kept[0] : rows[-1] + 1 - kept[1], 10:46] = 2
    assert ndimage.label(labels[0, 0].cpu() == 1)[1] == 2
    assert torch.equal(model_2d.refine(labels, labels=1), labels)


@pytest.mark.parametrize("length", [1, 3, 8])
def test_the_end_of_a_branch_beyond_a_gap_is_joined(model, dims, device, length):
    truth = torch.nn.functional.pad(kidney_masks(dims, [100], device, max_shift=0), [0, 14])
    middle = [slice(n // 2 - 1, n // 2 + 1) for n in SHAPE[dims][:-1]]
    end = SHAPE[dims][-1] + 4
    truth[(0, 0, *middle, slice(SHAPE[dims][-1] // 2, end + length + 1))] = True
    gapped = truth.clone()
    gapped[..., end] = False
    refined, (report,) = model.refine(gapped, report=True)
    assert torch.equal(refined, truth)
    assert [note.code for note in report.notes] == ["closed_gap"]


def test_a_model_that_fits_its_own_masks_badly_changes_nothing_and_says_so(device):
    noise = np.random.default_rng(0).normal(size=(9, 60, 60))
    masks = np.pad(ndimage.gaussian_filter(noise, (0, 3, 3)) > 0.05, [(0, 0), (4, 4), (4, 4)])
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    model = sl.fit_shape_model(masks[:8], instances=1, **options)
    labels = torch.as_tensor(masks[8], device=device)
    refined, (report,) = model.refine(labels, report=True)
    assert torch.equal(refined, labels)
    assert [note.code for note in pickle.loads(pickle.dumps(report)).notes] == ["poor_model"]


def test_a_prediction_of_specks_is_left_alone_and_scores_high(model, dims, device):
    specks = torch.zeros(SHAPE[dims], dtype=torch.bool, device=device)
    specks[(slice(None, None, 6),) * dims] = True
    assert torch.equal(model.refine(specks), specks)
    assert model.score(specks) > 2 * model.threshold


def test_a_speck_goes_inside_another_label_and_gets_no_bridge_beside_the_organ(model_2d, device):
    truth = kidney_masks(2, [100], device, max_angle=0, max_shift=0).long()
    truth[..., :12, :8] = 2
    truth[..., 33, truth[0, 0, 33].argmax() - 2] = 1
    labels = truth.clone()
    labels[..., 4:6, 3:5] = 1
    assert torch.equal(model_2d.refine(labels, labels=1) == 1, truth == 1)


@pytest.mark.parametrize("width", [3.0, 8.0, 30.0])
def test_evenly_smooth_logits_keep_an_outline_that_the_model_cannot_draw(
    model, dims, device, width
):
    truth = kidney_masks(dims, [100], device)
    truth = truth | truth.roll(3, 2) & truth.roll(-5, 3)
    sdm = sl.signed_distance(truth, spacing=SPACING[dims])
    logits = 0.2 * torch.randn(sdm.shape).to(device) - width * torch.tanh(sdm / width)
    assert dice(model.refine(logits) > 0, truth) > 0.99
    assert dice(model.refine(logits, strength=np.inf) > 0, truth) < 0.98


def test_an_edge_whose_sharpness_varies_a_little_stays(model, dims, device):
    truth = kidney_masks(dims, [100], device)
    truth = truth | truth.roll(3, 2) & truth.roll(-5, 3)
    sdm = sl.signed_distance(truth, spacing=SPACING[dims])
    ripple = 1 + 0.1 * torch.arange(sdm.shape[-1], device=device).div(6).sin()
    sdm += torch.rand(sdm.shape).to(device).sub(0.5) * 0.9 * min(SPACING[dims])
    assert torch.equal(model.refine(-ripple * torch.tanh(sdm / 8)) > 0, truth)


def test_faint_background_is_no_leak(model_2d, device):
    truth = kidney_masks(2, [100], device, max_angle=0, max_shift=0)
    cleft, start = torch.zeros_like(truth), truth[0, 0, 24].byte().argmax()
    cleft[..., 21:28, start : start + 11] = True
    logits = torch.where(truth & cleft, -0.5, 12.0 * truth - 6)
    assert torch.equal(model_2d.refine(logits) > 0, logits > 0)
