"""`ShapeModel.score` and `explain`, on faults planted in organs that the model has not seen."""

import math

import pytest
import torch
from phantoms import SHAPE, SPACING, dice, hearts, kidney_masks, kidney_pair
from scipy.stats import spearmanr

import shapeloss as sl

UNSEEN = range(100, 106)


def painted(labels, value, *box):
    labels = labels.clone()
    labels[(..., *box)] = value
    return labels


def test_the_score_rises_as_a_mask_gets_worse(model, dims, device):
    truth = kidney_masks(dims, [100], device)
    middle = SHAPE[dims][0] // 2
    worse = truth.repeat(4, *[1] * (dims + 1))
    for depth, mask in enumerate(worse):
        mask[:, middle - depth : middle + depth] = False
    scores = model.score(worse).cpu()
    assert scores[0] < 2
    assert spearmanr(scores, dice(worse, truth).cpu()).statistic < -0.9
    assert model.score(torch.zeros_like(truth)) == math.inf


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda pair: painted(pair, False, slice(SHAPE[2][1], None)), "1 organ in place of 2"),
        (lambda pair: torch.cat([pair, pair[..., : SHAPE[2][1]]], 3), "3 organs in place of 2"),
        (lambda pair: painted(pair, True, slice(0, 4), slice(0, 4)), "1 stray piece"),
        (lambda pair: painted(pair, False, 33, slice(None)), "2 pieces in place of 1"),
        (lambda pair: pair.repeat_interleave(2, 2).repeat_interleave(2, 3), "times as wide"),
    ],
)
def test_faults_in_a_pair_are_flagged_and_named(pair_model, device, fault, reason):
    pairs = torch.cat([kidney_pair(2, seed, device) for seed in UNSEEN])
    reports = pair_model.explain(fault(pairs))
    assert min(report.score for report in reports) > pair_model.score(pairs).max()
    assert all(report.unusual and reason in str(report) for report in reports)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda labels: torch.where(labels % 2 == 1, 4 - labels, labels), "is rebuilt at a Dice"),
        (lambda labels: labels * (labels != 3), "label 3 has 0 pieces in place of 1"),
        (lambda labels: painted(labels, 0, slice(24), 27), "label 2 has 0 holes in place of 1"),
        (lambda labels: painted(labels, 0, slice(28, 31), slice(26, 29)), "label 1 has 1 hole"),
    ],
)
def test_faults_in_one_structure_are_flagged_and_named(heart_model, device, fault, reason):
    labels = hearts(2, UNSEEN, device, max_angle=10, max_shift=1)
    reports = heart_model.explain(fault(labels))
    assert min(report.score for report in reports) > heart_model.score(labels).max()
    assert all(report.unusual and reason in str(report) for report in reports)


def test_a_model_of_crops_accepts_a_pair_and_counts_when_told(device):
    masks = kidney_masks(2, range(20))[:, 0]
    crops = [mask[mask.any(1)][:, mask.any(0)] for mask in masks]
    model = sl.fit_shape_model(
        crops, spacing=SPACING[2], pose="moments", cells=1500, progress=False
    )
    pair = kidney_pair(2, 101, device)
    single = painted(pair, False, slice(SHAPE[2][1], None))
    assert model.score(pair) < 2
    assert "pass instances" in str(model.explain(pair)[0])
    assert model.score(single, instances=2) > model.score(pair, instances=2) + 2


def test_a_structure_that_is_often_absent_is_not_missed(heart_model, device):
    masks = hearts(2, [*range(20), 100])
    masks[::4][masks[::4] == 3] = 0
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    model = sl.fit_shape_model(masks[:20], structures=[1, 2, 3], **options)
    (report,), (strict,) = (m.explain(masks[20:].to(device)) for m in (model, heart_model))
    assert not report.unusual
    assert "label 3 has 0 pieces in place of 1" in strict.reasons


def test_few_clean_cases_pass_the_threshold_in_any_rotation(heart_model, device):
    labels = hearts(2, range(100, 130), device, max_angle=180)
    scores = heart_model.score(torch.cat([labels[:15], labels[15:].flip(2)]))
    assert (scores > heart_model.threshold).sum() <= 4
    assert 0.7 < scores.median() < 1.4


def test_the_model_remembers_its_label(device):
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    wall = sl.fit_shape_model(hearts(2, range(12)), structures=[2], **options)
    labels = hearts(2, [100], device)
    assert wall.score(labels) == wall.score(labels == 2) == wall.score(labels + 3, labels=5)
    assert wall.score(labels > 0) > 3 * wall.score(labels)
    assert "no voxel has the label 2" in str(wall.explain((labels == 2).long())[0])


def test_the_position_tells_left_from_right_when_asked(device):
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    sides = torch.arange(2 * SHAPE[2][1]) // SHAPE[2][1] + 1
    left = sl.fit_shape_model(
        [kidney_pair(2, seed) * sides for seed in range(12)], structures=[1], **options
    )
    swapped = kidney_pair(2, 100, device) * (3 - sides.to(device))
    assert left.score(swapped) < 2
    assert left.score(swapped.flip(3), check_position=True) < 2
    assert "from its usual place" in str(left.explain(swapped, check_position=True)[0])


@pytest.mark.parametrize(
    "store",
    [
        lambda masks: masks,
        lambda masks: masks.long(),
        lambda masks: masks.float(),
        lambda masks: 12.0 * masks - 6,
        lambda masks: 5 * masks + torch.randn(masks.shape),
        lambda masks: (5 * masks + torch.randn(masks.shape)).softmax(0),
        lambda masks: 12.0 * masks[None, 1:2] - 6,
    ],
)
def test_the_channels_of_one_case_are_not_taken_for_label_maps(heart_model, store):
    labels = hearts(2, [100])[0, 0]
    with pytest.raises(ValueError, match="argmax"):
        heart_model.score(store(torch.stack([labels == label for label in range(4)])))


def test_floats_above_one_half_are_inside_a_mask(model_2d):
    masks = kidney_masks(2, [100, 101])
    for floats in (masks[:, 0].float(), 0.8 * masks[:, 0] + 0.1, 12.0 * masks - 6):
        assert torch.equal(model_2d.score(floats), model_2d.score(masks))


def test_bad_arguments_are_named(heart_model):
    with pytest.raises(ValueError, match="argmax"):
        heart_model.score(torch.zeros(1, 4, *SHAPE[2]))
    with pytest.raises(ValueError, match="labels need 3 entries"):
        heart_model.score(hearts(2, [100]), labels=[1, 2])
    with pytest.raises(ValueError, match="units"):
        heart_model.score(hearts(2, [100]), spacing=(0.002, 0.002))
