import copy
import dataclasses
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from acorns import SIZE, acorn_model, acorns, clicked, mean_dice
from phantoms import SPACING, dice, kidney_masks
from scipy import ndimage

import shapeloss as sl
from shapeloss.tasks.complete.placement import RoughGuessWarning, UnusualAxesWarning

pytestmark = pytest.mark.filterwarnings("error")


def sliced(masks, places, axis=0):
    """The slices of masks `(B, 1, *S)` at `places`; all else is -100."""
    labels = torch.full_like(masks, -100, dtype=torch.long)
    labels.movedim(2 + axis, 0)[places] = masks.long().movedim(2 + axis, 0)[places]
    return labels


def knowing(model, **facts):
    model = copy.deepcopy(model)
    model.summary = dataclasses.replace(model.summary, **facts)
    return model


def test_three_slices_give_the_organ_and_keep_their_labels(model_3d, device):
    masks = kidney_masks(3, [100, 101], device)
    labels = sliced(masks, [12, 19, 26])
    result = model_3d.complete(labels)
    assert (result.shape, result.device) == ((2, 2, *masks.shape[2:]), device)
    assert dice(result[:, 1] > 0.5, masks).min() > 0.92
    known = labels[:, 0] >= 0
    assert torch.equal(result[:, 1][known], masks[:, 0][known].float())
    torch.testing.assert_close(result.sum(1), torch.ones_like(result[:, 0]))


def test_doubt_grows_away_from_the_labels_and_foretells_errors(model_3d):
    masks = kidney_masks(3, [102, 103, 104])
    inside = model_3d.complete(sliced(masks, [19]))[:, 1]
    doubt = torch.minimum(inside, 1 - inside)
    assert doubt[:, [11, 27]].sum() > 1.5 * doubt[:, [18, 20]].sum()
    errors = ((inside > 0.5) != masks[:, 0]).sum()
    assert 0.5 < errors / doubt.sum() < 2


def test_clicks_beat_the_mean_mask():
    truth = acorns(range(100, 106))
    commonest = acorns(range(40)).mode(0).values.expand_as(truth)
    completed = acorn_model().complete(clicked(truth, 3)).argmax(1)
    assert mean_dice(completed, truth) > mean_dice(commonest, truth) + 0.05


def test_extreme_points_give_the_organ(model_2d):
    mask = kidney_masks(2, [100])[0, 0]
    inside, drawn = mask.nonzero(), torch.zeros_like(mask)
    drawn[tuple(inside[torch.cat([inside.argmin(0), inside.argmax(0)])].T)] = True
    result = model_2d.complete(sl.labels_from_extreme_points(drawn)[None])
    assert dice(result[:, 1] > 0.5, mask[None]) > 0.9


def test_logits_help_and_their_blob_is_dropped():
    truth = acorns(range(100, 103))
    labels, predicted = clicked(truth, 1), truth.clone()
    predicted[:, :4, :4] = 3
    alone = acorn_model().complete(labels).argmax(1)
    helped = (
        acorn_model().complete(labels, logits=4.0 * F.one_hot(predicted).movedim(-1, 1)).argmax(1)
    )
    assert mean_dice(alone, truth) < 0.9 < 0.96 < mean_dice(helped, truth)
    assert not helped[:, :4, :4].any()


def test_nested_structures_and_other_organs_keep_their_labels():
    truth = acorns(range(100, 103))
    labels = clicked(truth, 8)
    labels[:, 0, 0] = 5
    result = acorn_model(((1, 2), 1, 3)).complete(labels).argmax(1)
    assert mean_dice(result, truth) > 0.8
    assert (result == 5).nonzero()[:, 1:].tolist() == [[0, 0]] * 3


def test_labels_within_one_structure_go_to_the_nearest_mark(model_2d):
    mask = kidney_masks(2, [100])
    labels = sliced(mask, [22, 44])
    labels[:, :, 44] *= 2
    result = knowing(model_2d, labels=(1, 2)).complete(labels).argmax(1)[0]
    assert result[:33].unique().tolist() == [0, 1]
    assert result[34:].unique().tolist() == [0, 2]


def test_a_label_that_the_fit_never_saw_is_another_organ(model_2d):
    labels = sliced(kidney_masks(2, [100]), [33])
    expected = model_2d.complete(labels)[:, 1]
    with pytest.raises(ValueError, match=r"label of the model \(\[1\]\)"):
        model_2d.complete(labels.masked_fill(labels == 1, 2), labels=1)
    labels[..., 33, 0] = 2
    with pytest.raises(ValueError, match="labels=1"):
        model_2d.complete(labels)
    result = model_2d.complete(labels, labels=1)
    assert result[:, 2].sum() == 1
    assert dice(result[:, 1] > 0.5, expected > 0.5) > 0.98


def test_two_organs_off_the_centre_of_a_larger_image(model_2d):
    pair = torch.cat([F.pad(kidney_masks(2, [seed]), [9, 0, 0, 40]) for seed in (100, 101)], 3)
    inside = model_2d.complete(sliced(pair, [22, 33, 44]))[:, 1] > 0.5
    assert dice(inside, pair) > 0.9
    assert ndimage.label(inside[0])[1] == 2


def test_clicks_side_by_side_are_two_organs_though_one_is_as_long(model_2d):
    pair = torch.cat([kidney_masks(2, [seed], max_shift=0)[..., 8:48] for seed in (100, 101)], 3)
    labels = torch.full_like(pair, -100, dtype=torch.long)
    labels[..., 24:43:9, 18::40] = 1
    inside = model_2d.complete(labels)[:, 1] > 0.5
    assert ndimage.label(inside[0])[1] == 2


def test_one_click_in_a_large_volume_gives_a_whole_organ_and_a_warning(model_3d):
    mask = F.pad(kidney_masks(3, [100]), [50, 0, 0, 50, 10, 40])
    labels, middle = torch.full_like(mask, -100, dtype=torch.long), mask.nonzero().median(0).values
    labels[tuple(middle)] = 1
    with pytest.warns(RoughGuessWarning):
        found = model_3d.complete(labels)[:, 1] > 0.5
    assert 0.7 < found.sum() / kidney_masks(3, range(24)).sum() * 24 < 1.3
    assert dice(found, mask) > 0.6


def test_a_second_organ_is_never_taken_for_background_unasked(model_2d):
    paired, labels = knowing(model_2d, instances=2), sliced(kidney_masks(2, [100]), [22, 44])
    with pytest.raises(ValueError, match="1 of 2 organs"):
        paired.complete(labels)
    with pytest.raises(ValueError, match="1 of 2 organs"):
        model_2d.complete(labels, instances=2)
    assert torch.equal(paired.complete(labels, instances=np.int64(1)), model_2d.complete(labels))


def test_two_clicks_are_one_organ_along_its_length_and_two_across_it(model_2d):
    def count(*clicks):
        labels = torch.full((1, 120, 120), -100)
        labels[(0, *zip(*clicks, strict=True))] = 1
        with warnings.catch_warnings(action="ignore"):
            return ndimage.label(model_2d.complete(labels)[0, 1] > 0.5)[1]

    assert (count((43, 60), (77, 60)), count((60, 43), (60, 77))) == (1, 2)


def test_one_slice_is_taken_for_the_middle_where_the_fit_expects_the_organ_beside_it(model_3d):
    masks = kidney_masks(3, range(100, 103), max_shift=0)
    places = model_3d.summary.translations * [2, 1, 1] + [20, 0, 0]
    found = knowing(model_3d, translations=places).complete(sliced(masks, [19]))[:, 1] > 0.5
    shift = found.nonzero()[:, 1].float().mean() - masks.nonzero()[:, 2].float().mean()
    assert abs(shift) < 1.2  # in voxels; the outline alone leaves about 2
    assert 0.88 < found.sum() / masks.sum() < 1.12


def tree(seed):
    """A trunk along axis 0, with two thin branches whose heights and directions vary."""
    rng, mask = np.random.default_rng(seed), np.zeros((48, 48), bool)
    mask[8:40, 22:27] = True
    for side in (-1, 1):
        start, slope, steps = rng.uniform(14, 32), rng.uniform(-0.7, 0.7), np.arange(18)
        mask[(start + slope * steps).astype(int), 24 + side * steps] = True
    return ndimage.binary_dilation(mask)


def test_every_piece_of_a_branching_organ_holds_a_drawn_voxel():
    trees = [tree(seed) for seed in range(28)]
    model = sl.fit_shape_model(trees[:16], pose="none", cells=2000, progress=False)
    masks = torch.as_tensor(np.stack(trees[16:]))[:, None]
    labels = sliced(masks, list(range(1, 48, 4)))
    with warnings.catch_warnings(action="ignore", category=UnusualAxesWarning):  # a tree may flip
        found = model.complete(labels).argmax(1)
    assert dice(found > 0, masks).mean() > 0.8
    for whole, drawn in zip(found.numpy(), labels[:, 0].numpy(), strict=True):
        pieces, count = ndimage.label(whole, np.ones((3, 3)))
        assert set(pieces[drawn == 1]) == set(range(1, count + 1))


@pytest.mark.parametrize("structures", [None, [1, 2]])
def test_a_piece_that_every_mask_has_needs_no_mark(structures):
    y, x = np.indices((40, 40))
    masks = [
        (np.hypot(y - 14, x - 20) < 8 + k / 4) + 2 * (np.hypot(y - 30, x - 20) < 4 + k % 3 / 4)
        for k in range(8)
    ]
    options = {"pose": "none", "instances": 1, "cells": 1500, "progress": False}
    model = sl.fit_shape_model(masks, structures=structures, **options)
    result = model.complete(sliced(torch.as_tensor(masks[4])[None, None], [10, 14]))
    assert result.shape[1] == 3  # though label 2 was not drawn
    assert dice(result.argmax(1)[:, 24:] > 0, torch.as_tensor(masks[4][None, 24:] > 0)) > 0.7


def test_extreme_points_of_two_organs_give_what_each_gives_alone(model_2d):
    def volume(*masks):
        drawn = torch.zeros_like(masks[0])
        for inside in map(torch.nonzero, masks):
            drawn[tuple(inside[torch.cat([inside.argmin(0), inside.argmax(0)])].T)] = True
        return model_2d.complete(sl.labels_from_extreme_points(drawn)[None]).argmax(1).sum()

    first, second = kidney_masks(2, [100, 101])[:, 0]
    first, second = F.pad(first, [0, 56, 0, 12]), F.pad(second, [56, 0, 12, 0])
    assert abs(volume(first, second) / (volume(first) + volume(second)) - 1) < 0.03


def test_clicks_of_another_number_follow_the_rule_of_the_other_tools(model_2d):
    labels = sliced(kidney_masks(2, [100]), [33])
    expected, second = model_2d.complete(labels), knowing(model_2d, structures=((2,),), labels=(2,))
    assert torch.equal(knowing(model_2d, labels=(255,)).complete(labels), expected)
    assert torch.equal(second.complete(labels, labels=1), expected)
    with pytest.raises(ValueError, match="labels="):
        second.complete(labels)


def test_a_high_label_gets_its_own_channel(model_2d):
    labels = sliced(kidney_masks(2, [100]), [33])
    result = knowing(model_2d, labels=(300,)).complete(labels.masked_fill(labels == 1, 300))
    assert torch.equal(result[:, [0, 300]], model_2d.complete(labels))
    assert not result[:, 1:300].any()


def test_axes_are_required_where_the_fit_knew_its_own(model_3d):
    model, labels = knowing(model_3d, axes="RAS"), sliced(kidney_masks(3, [100]), [19])
    with pytest.raises(ValueError, match="axes='RAS'"):
        model.complete(labels, spacing=SPACING[3])
    with pytest.raises(ValueError, match="any order"):
        model.complete(labels, spacing=SPACING[3], axes="RLS")
    expected = model.complete(labels, spacing=SPACING[3], axes="RAS")[:, 1] > 0.5
    spacing = np.array(SPACING[3])[[1, 2, 0]]
    other = model.complete(labels.permute(0, 1, 3, 4, 2).flip(2), spacing=spacing, axes="PSR")
    assert dice(other[:, 1].flip(1).permute(0, 3, 1, 2) > 0.5, expected) > 0.95


def test_transposed_labels_are_noticed_and_still_completed():
    truth = acorns([100]).mT
    with pytest.warns(UnusualAxesWarning):
        result = acorn_model().complete(clicked(truth, 8))
    assert mean_dice(result.argmax(1), truth) > 0.8


def test_the_result_repeats_and_leaves_the_global_seed_alone():
    labels, state = clicked(acorns([100])), torch.get_rng_state()
    first = acorn_model().complete(labels)
    narrow = labels.masked_fill(labels < 0, 255).to(torch.uint8)[:, None]
    assert torch.equal(first, acorn_model().complete(narrow, ignore_index=255))
    assert torch.equal(state, torch.get_rng_state())


def test_the_default_dtype_makes_no_difference(model_3d):
    masks = kidney_masks(3, [100])
    labels, logits = sliced(masks, [19]), 4.0 * masks - 2
    expected = model_3d.complete(labels, logits=logits)
    torch.set_default_dtype(torch.float64)
    try:
        result = model_3d.complete(labels, logits=logits)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result, expected, atol=0.02, rtol=0)


def test_one_channel_of_probabilities_is_not_taken_for_logits(model_2d):
    masks = kidney_masks(2, [100])
    labels, probabilities = sliced(masks, [33]), masks.float()
    with pytest.raises(ValueError, match=r"probabilities\.logit\(\)"):
        model_2d.complete(labels, logits=probabilities)
    assert dice(model_2d.complete(labels, logits=probabilities.logit())[:, 1] > 0.5, masks) > 0.98


@pytest.mark.parametrize("background", [0, 20])
def test_no_organ_is_invented(background):
    labels = clicked(acorns([100, 101]))
    labels[1] = -100
    labels[1, :background] = 0
    with pytest.raises(ValueError, match="Sample 1 has no voxel with a label"):
        acorn_model().complete(labels)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda labels: labels.clamp(min=0), {}, "labels_from_scribbles"),
        (lambda labels: labels.masked_fill(labels < 0, 255), {}, "255.*ignore_index"),
        (lambda labels: labels.masked_fill(labels == 1, -1), {}, "-1.*ignore_index"),
        (lambda labels: labels, {"axes": "RA"}, "does not know the axes"),
        (lambda labels: labels, {"instances": 0}, "instances must"),
        (lambda labels: labels[0, 0], {}, "2 spatial axes"),
        (lambda labels: labels, {"spacing": (1e-3, 1e-3)}, "units"),
        (lambda labels: labels.index_fill(1, torch.tensor(9), 1), {"spacing": (3, 3)}, "units"),
        (lambda labels: labels, {"logits": torch.zeros(1, 3, *SIZE)}, "must have the shape"),
        (lambda labels: labels, {"logits": torch.full((1, 4, *SIZE), 0.25)}, "probabilities"),
        (lambda labels: labels, {"logits": torch.full((1, 4, *SIZE), torch.nan)}, "NaN"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises(ValueError, match=message):
        acorn_model().complete(change(clicked(acorns([100]))), **options)
