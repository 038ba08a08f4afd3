"""`ShapeModel.refine`, on organs that the model has not seen."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, dice, hearts, kidney_masks, kidney_pair, turn
from scipy import ndimage
from skimage.measure import euler_number

import shapeloss as sl


def logits_of(masks, confidence=4.0):
    return confidence * (2.0 * masks - 1)


def one_hot(labels, confidence=4.0, classes=4):
    return logits_of(F.one_hot(labels[:, 0].long(), classes).movedim(-1, 1), confidence)


def topology(mask):
    """The pieces and holes of a 2D mask, by Euler's formula."""
    mask = mask.cpu().numpy().squeeze()
    pieces = ndimage.label(mask, np.ones((3, 3)))[1]
    return pieces, pieces - euler_number(mask, 2)


def leaking(device, dims=2):
    """A kidney, and logits that add a leak to it, of which they are a quarter as sure."""
    truth = kidney_masks(dims, [100], device)
    rows = torch.zeros_like(truth)
    rows[:, :, SHAPE[dims][0] // 2 - 3 : SHAPE[dims][0] // 2 + 3] = True
    leak = truth.roll(-SHAPE[dims][1] // 5, 3) & rows & ~truth
    return truth, leak, torch.where(leak, 1.0, logits_of(truth))


def damaged(masks):
    """A slab missing from the middle, and a blob in a corner."""
    masks = masks.clone()
    middle = masks.shape[2] // 2
    masks[:, :, middle - 1 : middle + 1] = False
    masks[(..., *[slice(1, 6)] * (masks.ndim - 2))] = True
    return masks


def corner(masks):
    return masks[(..., *[slice(1, 5)] * (masks.ndim - 2))]


@pytest.mark.parametrize("confidence", [2, 15])
def test_a_gap_is_filled_and_a_blob_removed(model, dims, device, confidence):
    truth = kidney_masks(dims, range(100, 104), device)
    before = damaged(truth)
    after = model.refine(logits_of(before, confidence)) > 0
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
    assert (dice(model.refine(logits_of(truth), strength=math.inf) > 0, truth) > 0.88).all()


def test_each_sample_has_its_own_spacing(model_2d, device):
    fine = kidney_masks(2, [100], device, shape=(66, 66), spacing=(2.0, 2.0))
    coarse = kidney_masks(2, [101], device, shape=(66, 66), spacing=(4.0, 3.0))
    logits = logits_of(damaged(torch.cat([fine, coarse])))
    together = model_2d.refine(logits, spacing=[(2.0, 2.0), (4.0, 3.0)])
    alone = model_2d.refine(logits[1:], spacing=(4.0, 3.0))
    assert not torch.equal(alone, logits[1:])
    torch.testing.assert_close(together[1:], alone, atol=0.05, rtol=0)


def test_a_doubted_leak_goes_and_a_sure_one_stays(model, dims, device):
    truth, leak, logits = leaking(device, dims)
    refined = model.refine(logits) > 0
    assert (refined & leak).sum() < 0.5 * leak.sum()
    assert torch.equal(refined & ~leak, truth)
    sure = logits_of(truth | leak, 2)
    assert torch.equal(model.refine(sure), sure)
    assert torch.equal(model.refine(logits, strength=0), logits)
    assert (model.refine(logits, strength=0.1) > 0).sum() > refined.sum()


@pytest.mark.parametrize("scale", [0.25, 8])
def test_the_scale_of_the_logits_does_not_matter(heart_model, device, scale):
    noise = F.interpolate(torch.randn(3, 4, 12, 10), SHAPE[2], mode="bicubic").to(device)
    logits = one_hot(hearts(2, range(100, 103), device), 2) + 1.5 * noise
    expected = heart_model.refine(logits).argmax(1)
    assert torch.equal(heart_model.refine(scale * logits).argmax(1), expected)


def test_noisy_structures_come_back_whole_and_closer(heart_model, device):
    truth = hearts(2, range(100, 106), device)
    noise = F.interpolate(torch.randn(6, 4, 16, 14), SHAPE[2], mode="bicubic").to(device)
    noise = F.pad(noise[..., 2:-2, 2:-2], [2] * 4)  # a sure piece at the border would stay
    logits = one_hot(truth, 2) + 1.3 * noise
    before, after = logits.argmax(1, True), heart_model.refine(logits).argmax(1, True)
    assert (after != truth).sum() < 0.4 * (before != truth).sum()
    for case in after:
        assert [topology(case == label) for label in (1, 2, 3)] == [(1, 0), (1, 1), (1, 0)]


def correct_prediction(labels, form):
    """Logits or probabilities whose argmax is `labels`, and whose margins vary widely."""
    masks, size = one_hot(labels) > 0, labels.shape[2:]
    mode = "bilinear" if len(size) == 2 else "trilinear"
    field = F.interpolate(torch.randn(len(labels), 1, *[9] * len(size)), size, mode=mode)
    field = (0.15 * field / field.std()).exp().to(labels.device)
    smooth = -6 * torch.tanh(sl.signed_distance(masks, truncate=8) / 2) * field
    if form == "smooth":
        return smooth
    if form == "blurred":
        blurred = F.avg_pool2d(masks.float(), 3, 1, 1, count_include_pad=False)
        return 12 * torch.where(masks, blurred.amax(1, True) + 0.01, blurred) * field
    if form.startswith("averaged"):
        member = logits_of(masks, 6).softmax(1)
        return 0.8 * member + 0.2 * member.roll(int(form[-1]), 3)
    if form.startswith("resampled"):
        given = masks.float() if form == "resampled" else logits_of(masks, 2).softmax(1)
        halved = F.interpolate(given, [n // 2 for n in size], mode="area")
        shares = F.interpolate(halved, size, mode=mode)
        shares = torch.where(masks, shares.maximum((shares * ~masks).amax(1, True) + 0.01), shares)
        return shares / shares.sum(1, True)
    logits = smooth if form == "smooth seam" else logits_of(masks)
    logits[:, :, : size[0] // 2] *= 0.3
    return logits


@pytest.mark.parametrize(
    "form", ["smooth", "blurred", "seam", "smooth seam", "averaged 2", "averaged 4", "resampled"]
)
def test_correct_but_unusual_structures_survive_varying_logits(heart_model, device, form):
    truth = hearts(2, range(100, 106), device, max_angle=0, max_shift=0)
    truth[:3][truth[:3] == 1] = 2
    truth[:3, :, 26:32, 26:29] = 1  # a tiny ventricle
    truth[3:, :, 28:33, 28:][truth[3:, :, 28:33, 28:] == 0] = 2  # a spur on the wall
    prediction = correct_prediction(truth, form)
    assert torch.equal(prediction.argmax(1, True), truth.long())
    refined = heart_model.refine(prediction).argmax(1, True)
    for label in (1, 2, 3):
        assert (dice(refined == label, truth == label) > 0.98).all()
    replaced = heart_model.refine(prediction, strength=math.inf).argmax(1, True)
    assert (dice(replaced == 2, truth == 2) < 0.95).all()


@pytest.mark.parametrize("form", ["averaged 2", "resampled", "resampled softmax"])
def test_a_correct_but_dented_volume_survives_averaging_and_resampling(model_3d, device, form):
    truth = kidney_masks(3, [100, 101], device)
    truth = truth & truth.roll((3, 2), (2, 3)) | truth.roll(4, 4) & truth.roll(-5, 2)
    refined = model_3d.refine(correct_prediction(truth, form), labels=1).argmax(1, True)
    assert (dice(refined == 1, truth) > 0.99).all()


def test_an_outline_is_corrected_where_the_margin_creeps_through_zero(model, dims, device):
    truth = kidney_masks(dims, range(100, 104), device)
    mode = "bilinear" if dims == 2 else "trilinear"
    noise = F.interpolate(torch.randn(4, 1, *[n // 3 for n in SHAPE[dims]]), SHAPE[dims], mode=mode)
    logits = -sl.signed_distance(truth, truncate=6) + 2.5 * noise.to(device)
    mended, refined = model.refine(logits > 0), model.refine(logits) > 0
    before, after = ((result != truth).flatten(1).sum(1) for result in (mended, refined))
    assert (after <= before).all()
    assert after.sum() < 0.9 * before.sum()


def test_a_label_of_which_the_network_is_less_sure_stays(model_2d, device):
    truth, tumour, _ = leaking(device)
    labels = truth + 2 * tumour
    logits = one_hot(labels, 6, 3) / (1 + 2 * tumour)
    assert torch.equal(model_2d.refine(logits, labels=(1, 2)).argmax(1, True), labels)


def test_the_tip_of_a_second_organ_at_the_border_stays_unless_it_is_weak(model_2d, device):
    pair = kidney_pair(2, 100, device, max_angle=0, max_shift=0)
    start = SHAPE[2][1] + pair[0, 0, :, SHAPE[2][1] :].any(0).byte().argmax()
    cut = pair[..., : start + 3]
    assert 0.03 < cut[..., start:].sum() / cut.sum() < 0.15
    logits = logits_of(cut)
    refined, (report,) = model_2d.refine(logits, report=True)
    assert dice(refined[..., start:] > 0, cut[..., start:]) > 0.9
    assert "kept_piece" in [note.code for note in report.notes]
    assert not model_2d.refine(F.pad(cut, [0, 5]))[..., start:].any()
    logits[..., start:] = logits[..., start:].clamp(max=1)
    assert (model_2d.refine(logits)[..., start:] < 0).all()


def test_doubt_in_one_place_spares_an_unusual_part_elsewhere(model_2d, device):
    truth, leak, logits = leaking(device)
    spur = truth.roll(10, 2) & ~truth & ~leak
    spur[..., :22] = spur[..., 28:] = spur[:, :, :42] = False
    refined = model_2d.refine(torch.where(spur, 2.8, logits)) > 0
    assert spur.sum() > 30
    assert refined[spur].all()
    assert (refined & leak).sum() < 0.5 * leak.sum()


def test_a_pixel_that_hangs_on_by_a_corner_leaves_no_hole_in_its_neighbour(device):
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    masks = kidney_masks(2, [*range(6), 100], max_angle=0, max_shift=0).long()
    masks[:, :, 30:] *= 2
    model, labels = (
        sl.fit_shape_model(masks[:6], structures=[1, 2], **options),
        masks[6:].to(device),
    )
    labels[0, 0, 30, 24] = labels[0, 0, 31, 25] = 1
    assert topology(labels == 2) == (1, 1)
    refined = model.refine(labels)
    assert [topology(refined == label) for label in (1, 2)] == [(1, 0), (1, 0)]


@pytest.mark.parametrize("rows", [1, 2])
def test_a_gap_is_closed_beside_another_organ(model_2d, device, rows):
    truth = kidney_masks(2, [100], device, max_angle=0).long()
    labels = truth.clone()
    labels[:, :, 30 : 30 + rows] = 0
    labels[:, :, 30 : 30 + rows, : truth[0, 0, 30].argmax() + 2] = 2
    refined = model_2d.refine(labels, labels=1)
    assert topology(refined == 1) == (1, 0)
    assert torch.equal(refined == 2, labels == 2)


def test_a_structure_that_may_be_absent_loses_a_doubted_second_piece_only(device):
    masks = hearts(2, range(20))
    masks[::4][masks[::4] == 3] = 0
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    model = sl.fit_shape_model(masks, structures=[1, 2, 3], **options)
    truth = hearts(2, [100], device, max_angle=0, max_shift=0)
    labels = truth.clone()
    labels[..., 24:29, 26:31] = 3
    logits = one_hot(labels)
    assert torch.equal(model.refine(logits), logits)
    logits[:, 1, 24:29, 26:31] = 3
    assert torch.equal(model.refine(logits, strength=0.01).argmax(1, True), truth.long())


def test_a_skipped_slice_is_filled_in_an_organ_that_the_model_cannot_match(model_2d, device):
    truth = torch.zeros(1, 1, *SHAPE[2], dtype=torch.bool, device=device)
    truth[..., 4:56, 6:14] = truth[..., 4:12, 6:44] = True
    labels = truth.clone()
    labels[:, :, 44] = False
    assert torch.equal(model_2d.refine(labels), truth)


def test_a_gap_in_a_wall_is_closed_but_a_wide_opening_is_left(heart_model, device):
    truth = hearts(2, [100, 100], device, max_angle=0, max_shift=0)
    opened = truth.clone()
    opened[0, 0, :24, 27:29][truth[0, 0, :24, 27:29] == 2] = 0
    opened[1, 0, :26][truth[1, 0, :26] == 2] = 0
    refined, reports = heart_model.refine(opened, report=True)
    assert [topology(case == 2) for case in (*opened, *refined)] == [(1, 0), (1, 0), (1, 1), (1, 0)]
    assert (refined[0] != truth[0]).sum() <= 3
    assert "closed 1 gap in label 2" in str(reports[0])
    assert reports[0].added == {2: (refined[0] != opened[0]).sum()}
    assert not reports[1].changed
    assert "left an opening in label 2" in str(reports[1])


@pytest.mark.parametrize("scale", [1.0, 0.8, 0.5])
def test_a_second_organ_of_any_size_is_kept_and_a_blob_is_not(model, dims, device, scale):
    truth = kidney_pair(dims, 100, device, scale=scale)
    blob = truth.clone()
    blob[(..., *[slice(1, {2: 11, 3: 6}[dims])] * dims)] = True
    refined, (report,) = model.refine(logits_of(blob), report=True)
    assert torch.equal(refined > 0, truth)
    assert (report.organs, report.removed) == (2, {1: (blob & ~truth).sum()})


def test_each_of_two_organs_is_corrected(pair_model, device):
    truth, leak, logits = leaking(device)
    refined = pair_model.refine(torch.cat([logits, logits.flip(2)], 3)) > 0
    for half in (refined[..., : SHAPE[2][1]], refined[..., SHAPE[2][1] :].flip(2)):
        assert (half & leak).sum() < 0.5 * leak.sum()
        assert half[truth].all()


@pytest.mark.parametrize("strength", [1, math.inf])
@pytest.mark.parametrize(("size", "note"), [(0, "none of the model's labels"), (3, "only specks")])
def test_what_is_no_organ_comes_back_unchanged(model_2d, device, size, note, strength):
    logits = torch.full((1, 1, *SHAPE[2]), -2.0, device=device)
    logits[..., 14 : 14 + size, 14 : 14 + size] = 2
    refined, (report,) = model_2d.refine(logits, strength=strength, report=True)
    assert torch.equal(refined, logits)
    assert note in str(report)


@pytest.mark.parametrize("strength", [1, math.inf])
def test_a_class_that_the_model_does_not_describe_is_never_touched(model_2d, device, strength):
    labels = damaged(kidney_masks(2, [100], device)).long()
    labels[..., 20:28, 22:30] = labels[..., 55:, 40:] = 2
    logits = one_hot(labels, 2, 3) + 0.5 * torch.randn(1, 3, *SHAPE[2], device=device)
    other = logits.argmax(1) == 2
    refined = model_2d.refine(logits, labels=1, strength=strength).argmax(1)
    assert torch.equal(refined == 2, other)
    assert not corner(refined[:, None]).any()
    for ambiguous in (logits, labels):
        with pytest.raises(ValueError, match=r"labels 1, 2, and the model does not know.*labels="):
            model_2d.refine(ambiguous)


def test_a_label_that_lies_apart_from_the_rest_of_its_structure_stays(model_2d, device):
    labels = kidney_masks(2, [100], device).long()
    labels[..., 1:6, 1:6] = 2
    assert torch.equal(model_2d.refine(labels, labels=(1, 2)), labels)


@pytest.mark.parametrize(
    ("store", "read"),
    [
        (lambda labels: labels, lambda refined: refined),
        (lambda labels: labels[:, 0].long(), lambda refined: refined[:, None]),
        (lambda labels: labels[0, 0].short(), lambda refined: refined[None, None]),
        (lambda labels: labels[0].float(), lambda refined: refined[None]),
        (lambda labels: one_hot(labels)[0], lambda refined: refined.argmax(0)[None, None]),
        (lambda labels: one_hot(labels).double(), lambda refined: refined.argmax(1, True)),
        (lambda labels: one_hot(labels).softmax(1), lambda refined: refined.argmax(1, True)),
        (lambda labels: one_hot(labels, 99).softmax(1), lambda refined: refined.argmax(1, True)),
        (lambda labels: one_hot(labels).log_softmax(1), lambda refined: refined.argmax(1, True)),
    ],
)
def test_every_form_of_a_prediction_gives_one_result(heart_model, device, store, read):
    truth = hearts(2, [100], device, max_shift=0)
    faulty = truth.clone()
    faulty[..., 1:5, 1:5], faulty[..., 27:30, 26:29] = 2, 3
    given = store(faulty)
    before = given.clone()
    refined = heart_model.refine(given)
    assert (refined.shape, refined.dtype, refined.device) == (given.shape, given.dtype, device)
    assert (read(refined) == truth).all()
    assert torch.equal(given, before)


def test_a_stack_of_float_label_maps_is_not_taken_for_logits(heart_model, device):
    truth = hearts(2, range(100, 104), device, max_shift=0)[:, 0].float()
    faulty = truth.clone()
    faulty[:, 1:5, 1:5] = 2
    assert torch.equal(heart_model.refine(faulty), truth)
    whole_logits = 10 * (one_hot(faulty[:1, None]) > 0)[0].float()
    assert torch.equal(heart_model.refine(whole_logits).argmax(0), truth[0].long())


def test_a_stack_that_may_be_channels_or_masks_is_refused(model_2d, device):
    masks = kidney_masks(2, [100, 101], device)[:, 0]
    with pytest.raises(ValueError, match=r"batch of masks the shape \(B, 1, \*S\)"):
        model_2d.refine(masks.float())
    with pytest.raises(ValueError, match="argmax"):
        model_2d.refine(torch.stack([~masks[0], masks[0]]).long())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_ignored_voxels_stay_ignored(model_2d, device, dtype):
    labels = damaged(kidney_masks(2, [100], device)).to(dtype)
    labels[..., 25:40, :25] = -100
    refined = model_2d.refine(labels)
    assert torch.equal(refined == -100, labels == -100)
    assert refined.unique().tolist() == [-100, 0, 1]
    assert not corner(refined).any()


def test_two_ends_that_may_join_beyond_the_border_both_stay(model_2d, device):
    labels = kidney_masks(2, [100], device)[:, :, :45]
    labels[..., -1, :] = False  # labels often miss the last slice
    labels[..., -6:-1, 2:9] = True
    assert torch.equal(model_2d.refine(labels), labels)
    assert not model_2d.refine(F.pad(labels, [0, 0, 0, 5]))[..., 2:9].any()


@pytest.mark.parametrize("certainty", [0.7, 0.2])
def test_a_deformed_second_organ_stays_though_the_network_is_less_sure_of_it(
    model_2d, device, certainty
):
    pair = kidney_pair(2, 100, device)
    pair[..., 20:45, 84:] = False
    logits = logits_of(pair)
    logits[..., SHAPE[2][1] :] = logits[..., SHAPE[2][1] :].clamp(max=4 * certainty)
    assert dice(model_2d.refine(logits) > 0, pair) > 0.99


@pytest.mark.parametrize("structures", [[1, 2], [(1, 2)]])
@pytest.mark.parametrize("place", ["inside", "near", "far"])
def test_the_only_tumour_stays_however_small(device, structures, place):
    def with_tumour(seed, shift):
        labels = kidney_masks(2, [seed], max_angle=5, max_shift=1).long()
        row, column = {"inside": (22, 24), "near": (33, 12), "far": (2, 2)}[place]
        labels[..., row + shift : row + shift + 2, column : column + 3] = 2
        return labels

    options = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    masks = [with_tumour(seed, 3 * seed) for seed in range(8)]
    model = sl.fit_shape_model(masks, structures=structures, **options)
    labels = with_tumour(100, 0).to(device)
    assert torch.equal(model.refine(one_hot(labels, 15, 3)).argmax(1, True), labels)


def test_a_kidney_is_not_joined_to_the_other_for_the_sake_of_its_tumour(device):
    def scan(seed, tumours):
        labels = kidney_pair(2, seed, max_angle=5, max_shift=1, scale=0.85).long()
        labels[..., 20:24, 86:90] = 2
        return labels if tumours == 1 else torch.cat([labels[..., SHAPE[2][1] :]] * 2, 3)

    options = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    masks = [scan(seed, 1 + (seed == 0)) for seed in range(6)]
    labels = scan(100, 1).to(device)
    logits = one_hot(labels, 6, 3)
    logits[..., SHAPE[2][1] :] *= 0.7
    refined, (report,) = sl.fit_shape_model(masks, structures=[1, 2], **options).refine(
        logits, report=True
    )
    assert report.organs == 2
    assert torch.equal(refined.argmax(1, True), labels)


def test_pure_noise_gets_a_short_report(heart_model, device):
    (report,) = heart_model.refine(torch.randn(1, 4, 90, 90, device=device), report=True)[1]
    assert len(report.notes) == len(set(report.notes)) < 25


def test_probabilities_give_probabilities(model_2d, device):
    logits = leaking(device)[2]
    expected = model_2d.refine(logits).sigmoid()
    torch.testing.assert_close(model_2d.refine(logits.sigmoid()), expected, atol=0.01, rtol=0)
    both = model_2d.refine(torch.cat([-logits, logits], 1).sigmoid())
    torch.testing.assert_close(both, torch.cat([1 - expected, expected], 1), atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="do not sum to 1"):
        model_2d.refine(torch.cat([logits, logits], 1).sigmoid())


@pytest.mark.parametrize("store", [logits_of, torch.Tensor.float])
def test_a_meta_tensor_keeps_its_metadata(model_2d, store):
    from monai.data import MetaTensor

    affine = torch.diag(torch.tensor([2.0, 2.5, 1.0], dtype=torch.float64))
    given = MetaTensor(store(damaged(kidney_masks(2, [100])))[0], affine, {"filename_or_obj": "a"})
    given.push_applied_operation({"class": "Flip"})
    refined = model_2d.refine(given)
    assert not corner(refined[None] > 0).any()
    assert torch.equal(refined.affine, affine)
    assert (refined.meta["filename_or_obj"], refined.applied_operations) == (
        "a",
        [{"class": "Flip"}],
    )


def test_the_odds_within_a_structure_stay(model_2d, device):
    odds = leaking(device)[2]
    within = torch.rand_like(odds) + 0.1
    logits = torch.cat([torch.zeros_like(odds), odds - within, odds], 1)
    refined = model_2d.refine(logits, labels=(1, 2))
    torch.testing.assert_close(refined[:, 2:] - refined[:, 1:2], within)
    torch.testing.assert_close(refined[:, 2:] - refined[:, :1], model_2d.refine(odds))


@pytest.mark.parametrize("labels", [np.int64(2), np.array([2]), torch.tensor(2), [np.uint8(2)]])
def test_labels_may_come_from_numpy_or_torch(model_2d, device, labels):
    odds = logits_of(damaged(kidney_masks(2, [100], device)))
    logits = torch.cat([torch.zeros_like(odds), -odds, odds], 1)
    assert torch.equal(model_2d.refine(logits, labels=labels), model_2d.refine(logits, labels=2))


@pytest.mark.parametrize("strength", [1, math.inf])
@pytest.mark.parametrize("barred", [-math.inf, torch.finfo().min])
def test_logits_that_bar_a_class_give_no_nan(model_2d, device, barred, strength):
    logits = logits_of(damaged(kidney_masks(2, [100], device)))
    expected = model_2d.refine(logits, strength=strength)
    logits[..., -2:] = barred
    refined = model_2d.refine(logits, strength=strength)
    torch.testing.assert_close(refined[..., :-2], expected[..., :-2], atol=0.01, rtol=0)
    assert (refined[..., -2:] < -8).all()


@pytest.mark.parametrize(
    "store",
    [
        lambda masks: torch.cat([~masks, masks], 1).float().log(),
        lambda masks: logits_of(torch.cat([~masks, masks], 1), math.inf),
        lambda masks: logits_of(masks, math.inf),
        lambda masks: logits_of(masks, 1e6),
    ],
)
def test_infinite_logits_are_mended_as_the_report_says(model_2d, device, store):
    masks = damaged(kidney_masks(2, [100], device))
    refined, (report,) = model_2d.refine(store(masks), report=True)
    labels = refined > 0 if refined.shape[1] == 1 else refined.argmax(1, True) == 1
    assert "removed 1 stray piece" in str(report)
    assert not corner(labels).any()
    assert topology(labels) == (1, 0)
    assert not refined.isnan().any()


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1, 1e5), (1, -1e5)])
def test_huge_logits_give_no_voxel_to_another_class(model_2d, device, scale, shift):
    masks = damaged(kidney_masks(2, [100], device))
    runner_up = torch.ones_like(masks, dtype=torch.float32)
    logits = torch.cat([logits_of(~masks), logits_of(masks), runner_up], 1)
    expected = model_2d.refine(logits, labels=1).argmax(1, True)
    assert not torch.equal(expected, masks.long())
    refined = model_2d.refine(scale * logits + shift, labels=1)
    assert torch.equal(refined.argmax(1, True), expected)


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
    assert (dice(model.refine(logits_of(truth), strength=math.inf) > 0, truth) > 0.95).all()


def test_half_precision_and_an_empty_batch(model_2d, device):
    logits = logits_of(damaged(kidney_masks(2, [100], device)))
    with torch.autocast(device.type, torch.bfloat16):
        refined = model_2d.refine(logits.bfloat16())
    torch.testing.assert_close(refined, model_2d.refine(logits))
    assert model_2d.refine(logits[:0]).shape == logits[:0].shape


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
