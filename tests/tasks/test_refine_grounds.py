"""Weak logits alone move no outline: the network must doubt it, and the model match it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, hearts, kidney_masks
from scipy import ndimage

import shapeloss as sl


def masks_of(labels):
    return torch.cat([labels == label for label in range(4)], 1)


def blurred(labels):
    masks = masks_of(labels)
    shares = torch.from_numpy(ndimage.gaussian_filter(masks.float().cpu(), [0, 0, 1, 1]))
    shares = shares.to(labels.device)
    return 12 * torch.where(masks, shares.amax(1, True) + 0.01, shares)


def weakening(kind, device):
    rows, columns = torch.meshgrid([torch.linspace(-1, 1, n) for n in SHAPE[2]], indexing="ij")
    weak = {"half": rows < 0, "tile": (rows < 0.1) & (columns < 0.1), "slices": rows.abs() < 0.2}
    return torch.where(weak[kind], 0.15, 1).to(device)


def noisy_hearts(device):
    truth = hearts(2, range(100, 106), device)
    noise = F.interpolate(torch.randn(6, 4, 16, 14), SHAPE[2], mode="bicubic").to(device)
    return truth, 4.0 * masks_of(truth) + 1.3 * noise


@pytest.mark.parametrize("kind", ["half", "tile", "slices"])
def test_smaller_logits_in_one_part_of_the_image_are_no_doubt(heart_model, device, kind):
    truth = hearts(2, range(100, 106), device, max_angle=0, max_shift=0)
    truth[..., 25:30, 28:][truth[..., 25:30, 28:] == 0] = 2  # a spur that the model objects to
    logits = blurred(truth) * weakening(kind, device)
    assert torch.equal(heart_model.refine(logits).argmax(1, True), truth.long())


def test_a_part_with_smaller_logits_is_corrected_and_keeps_its_scale(heart_model, device):
    truth, logits = noisy_hearts(device)
    scale = weakening("half", device)
    evenly, refined = heart_model.refine(logits), heart_model.refine(logits * scale) / scale
    errors = [(x.argmax(1, True) != truth)[..., scale < 1].sum() for x in (logits, evenly, refined)]
    assert errors[2] < 1.3 * errors[1] < 0.6 * errors[0]
    changes = [(x - logits)[..., scale < 1].abs().mean() for x in (evenly, refined)]
    assert changes[1] < 2 * changes[0]


@pytest.mark.parametrize("shift", [3, 4])
def test_a_split_vote_leaves_the_outline_alone(heart_model, device, shift):
    truth = hearts(2, range(100, 106), device)
    member = (-2 * torch.tanh(sl.signed_distance(masks_of(truth), truncate=8) / 2)).softmax(1)
    vote = 0.6 * member + 0.4 * member.roll(shift, 3)
    vote = torch.where(masks_of(truth), vote.amax(1, True) + 0.01, vote)
    vote /= vote.sum(1, True)
    assert torch.equal(heart_model.refine(vote), vote)


def leaking_sideways(seed, device):
    """A kidney, and a round leak on its right."""
    truth = kidney_masks(2, [seed], device, max_angle=0, max_shift=0)
    voxels, (rows, columns) = truth[0, 0].nonzero().cpu().numpy(), np.indices(SHAPE[2])
    ball = np.hypot(rows - voxels[:, 0].mean(), columns - voxels[:, 1].max() - 3) < 7
    return truth, torch.from_numpy(ball).to(device) & ~truth


@pytest.mark.parametrize("background", [-6, -100, -math.inf])
@pytest.mark.parametrize("seed", [100, 106])
def test_a_faint_leak_goes_also_where_the_background_is_barred(model_2d, device, seed, background):
    truth, leak = leaking_sideways(seed, device)
    refined = model_2d.refine(torch.where(leak, 0.5, torch.where(truth, 6.0, background))) > 0
    assert (refined & leak).sum() < 0.25 * leak.sum()
    assert torch.equal(refined & ~leak, truth)


@pytest.mark.parametrize("barred", [-100, -math.inf])
def test_barring_the_foreground_far_away_leaves_the_doubt_as_it_is(heart_model, device, barred):
    truth, logits = noisy_hearts(device)
    far = ~F.max_pool2d((truth > 0).float(), 9, 1, 4).bool()
    masked = torch.cat([logits[:, :1], logits[:, 1:].masked_fill(far, barred)], 1)
    mended, refined = heart_model.refine(masked.argmax(1, True)), heart_model.refine(masked)
    assert (refined.argmax(1, True) != truth).sum() < (mended != truth).sum()


def test_a_match_that_leaves_out_sure_voxels_has_no_say(heart_model, device):
    swapped = noisy_hearts(device)[1][:, [0, 3, 2, 1]]
    _, reports = heart_model.refine(swapped, report=True)
    assert all("no_match" in [note.code for note in report.notes] for report in reports)


def test_a_speck_of_a_structure_that_may_be_absent_neither_grows_nor_goes(heart_model, device):
    masks = hearts(2, range(20))
    masks[::4][masks[::4] == 1] = 2
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    model = sl.fit_shape_model(masks, structures=[1, 2, 3], modes=1, **options)
    truth = hearts(2, [100], device, max_angle=0, max_shift=0)
    logits = -sl.signed_distance(masks_of(truth), truncate=4) + 0.6 * torch.randn(
        1, 4, *SHAPE[2]
    ).to(device)
    logits[:, 2:3][truth == 1] = logits[:, 1:2][truth == 1] + 0.3
    assert not (logits.argmax(1, True)[truth == 1] == 1).any()
    logits[:, 1:2][truth != 1] = -9
    logits[0, 1, 28, 27:29] += 0.5
    assert (heart_model.refine(logits).argmax(1) == 1).sum() > 20
    assert (model.refine(logits).argmax(1) == 1).sum() == 2
