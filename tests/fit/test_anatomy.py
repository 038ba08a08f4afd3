"""Fits of several structures and of paired organs, and what they leave out."""

import pickle

import numpy as np
import pytest
import torch
from phantoms import (
    SHAPE,
    SPACING,
    dice,
    distances,
    hearts,
    kidney,
    kidney_masks,
    kidney_pair,
    turn,
)
from scipy import ndimage
from skimage.measure import euler_number

import shapeloss as sl
from shapeloss.geometry.components import count_topology
from shapeloss.organs.finder import find_organs

MASKS = [kidney(2, seed).mask for seed in range(6)]


def fit(masks, **options):
    quick = {"spacing": SPACING[2], "pose": "moments", "cells": 1000, "progress": False}
    return sl.fit_shape_model(masks, **quick | options)


def rebuild(model, labels):
    """The true and the rebuilt masks `(B, C, *S)`."""
    masks = torch.cat([torch.isin(labels, labels.new_tensor(s)) for s in model.structures], 1)
    return masks, model.decode(model.encode(distances(masks)), labels.shape[2:]) < 0


@pytest.mark.parametrize("pose", ["moments", "stn"])
def test_structures_are_rebuilt_without_gaps_or_overlaps_in_any_rotation(dims, pose, device):
    options = {"spacing": SPACING[dims], "pose": pose, "stn_steps": 10, "cells": 4000}
    model = fit(hearts(dims, range(10)), structures=[1, 2, 3], **options)
    assert model.basis.modes.shape == (model.num_modes, 3, *model.frame.shape)
    labels = hearts(dims, range(100, 104), device, max_angle=180)
    masks, rebuilt = rebuild(model, torch.cat([labels[:2], labels[2:].flip(2)]))
    assert dice(masks.flatten(0, 1), rebuilt.flatten(0, 1)).min() > {2: 0.9, 3: 0.8}[dims]
    assert rebuilt.sum(1).max() == 1
    for union in rebuilt.any(1).cpu().numpy():
        assert (ndimage.binary_fill_holes(union) == union).all()


def test_nested_structures_stay_nested(device):
    model = fit(hearts(2, range(12)), structures=[(3, 1, 2), (1, 2), 1])
    assert model.structures == ((1, 2, 3), (1, 2), (1,))
    masks, rebuilt = rebuild(model, hearts(2, range(100, 104), device))
    assert dice(masks.flatten(0, 1), rebuilt.flatten(0, 1)).min() > 0.93
    assert (rebuilt[:, :-1] >= rebuilt[:, 1:]).all()
    assert model.label_map().unique().tolist() == [0, 1, 2, 3]


def test_a_thin_wall_whose_place_varies_has_no_gap_in_the_mean():
    y, x = np.indices((72, 64))
    ring = np.hypot(y - 44, x - 32)
    masks = [
        np.select([ring < 11, ring < 14, np.hypot(y - 30, x - 32) < size], [1, 2, 3])
        for size in np.linspace(8, 20, 12)
    ]
    model = sl.fit_shape_model(masks, structures=[1, 2, 3], pose="moments", cells=3000)
    assert euler_number(model.basis.mean[1].numpy() < 0, 2) > 0  # the plain average is open
    labels = model.label_map().numpy()
    assert ndimage.binary_fill_holes(labels == 2)[labels == 1].all()


def test_the_topology_is_recorded(heart_model):
    assert [count.usual for count in heart_model.topology.pieces] == [1, 1, 1, 1]
    assert [count.usual for count in heart_model.topology.holes] == [0, 1, 0, 0]
    assert heart_model.summary.neighbours == ((1,), (0, 2), (1,))


def test_a_small_structure_may_meet_the_border(device):
    def cropped(seeds):
        return hearts(2, seeds, max_angle=10, max_shift=3)[:, :, :47]

    model = fit(cropped(range(12)), structures=[1, 2, 3], cells=2000)
    assert not model.summary.left_out
    masks, rebuilt = rebuild(model, cropped(range(100, 104)).to(device))
    assert dice(masks[:, 2], rebuilt[:, 2]).min() > 0.93
    assert dice(masks[:, 2, -1], rebuilt[:, 2, -1]).min() > 0.85  # it does not close at the border


def test_a_pair_is_fitted_as_its_two_organs(pair_model, device):
    assert (pair_model.instances, len(pair_model.summary.names)) == (2, 30)
    masks = kidney_masks(2, range(100, 104), device)
    code = pair_model.encode(distances(masks))
    assert dice(pair_model.decode(code, SHAPE[2]) < 0, masks).min() > 0.95
    together = fit([kidney_pair(2, seed) for seed in range(6)], instances=1)
    assert together.frame.volume == pytest.approx(2 * pair_model.frame.volume, rel=0.15)


def test_usual_poses_tell_left_from_right(pair_model):
    left, right = pair_model.usual_poses
    half = SHAPE[2][1] * SPACING[2][1] / 2
    assert (left.instance, right.instance, left.share, right.share) == (0, 1, 1, 1)
    np.testing.assert_allclose(
        [left.translation, right.translation], [[0, -half], [0, half]], atol=5
    )
    assert np.linalg.det(left.rotation @ right.rotation) == pytest.approx(-1)


def test_usual_poses_hold_the_mean_and_spread_of_known_poses():
    angles, shifts = np.linspace(10, 50, 9), np.linspace(-8, 12, 9)
    same = {"coefficients": np.zeros(4), "scale": 1.0}
    masks = [
        kidney(2, 0, rotation=turn(2, angle), translation=(shift, 0), **same).mask
        for angle, shift in zip(angles, shifts, strict=True)
    ]
    model = fit(masks)
    (usual,) = model.usual_poses
    np.testing.assert_allclose(usual.rotation, model.summary.rotations[4], atol=0.02)
    assert np.degrees(usual.rotation_spread) == pytest.approx(angles.std(), rel=0.05)
    assert usual.translation_spread[0] == pytest.approx(shifts.std(), rel=0.1)


def test_what_is_no_whole_organ_is_left_out_and_listed():
    speck, padded, broken = np.zeros_like(MASKS[0]), MASKS[0].astype(int), MASKS[0].copy()
    speck[5:7, 5:9], padded[33:], broken[32:35] = True, -1, False
    odd = {
        "blank": 0 * speck,
        "speck": speck,
        "half": MASKS[0][:33],
        "padded": padded,
        "split": broken,
    }
    maps = [*(sl.LabelMap(mask, name=name) for name, mask in odd.items()), *MASKS]
    with pytest.warns(UserWarning, match="left out 6"):
        model = fit(iter(maps), ignore_index=-1)
    assert model.summary.left_out == {
        "blank": "empty",
        "speck": "a speck",
        "half": "cut",
        "padded": "cut",
        "split #1": "a fragment",
        "split #2": "a fragment",
    }
    assert model.summary.sources.tolist() == list(range(5, 11))
    torch.testing.assert_close(model.state_dict(), fit(MASKS).state_dict())
    assert len(fit([mask[:33] for mask in MASKS], keep_cut=True).summary.names) == 6
    with pytest.raises(ValueError, match="keep_cut=True"):
        fit([mask[:33] for mask in MASKS])


def test_a_tight_crop_is_whole_unless_it_ends_bluntly():
    def cuts(mask):
        crop = mask[ndimage.find_objects(mask.astype(int))[0]]
        return [organ.cut for organ in find_organs(crop, None, SPACING[2]).organs]

    assert cuts(kidney_pair(2, 0)[0, 0].numpy()) == [False, False]
    assert cuts(np.linalg.norm(np.indices((20, 40)) - 19.5, axis=0) < 18) == [True]


def test_a_kidney_beside_a_far_larger_one_is_an_organ_and_a_speck_is_not():
    labels = np.zeros((60, 120), int)
    labels[5:55, 5:45], labels[20:30, 5:15], labels[20:35, 95:110], labels[2, 70] = 2, 1, 1, 1
    for structures in (None, ((1,), (2,))):
        organs = find_organs(labels, structures, (1, 1)).organs
        assert sorted(organ.masks.sum() for organ in organs) == [225, 2000]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structures": 2}, "list of labels"),
        ({"structures": [1, 1]}, "each once"),
        ({"structures": [0, 1]}, "from 1 up"),
        ({"structures": [1, 7]}, "No fitted mask holds label 7"),
        ({"structures": [1, 2], "ignore_index": 2}, "both structures and ignore_index"),
        ({"instances": 0}, "instances must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(hearts(2, range(3)), **options)


def test_spacing_is_required_where_the_order_of_a_files_axes_matters():
    sdm = distances(kidney_masks(2, [100]))
    for options in ({"spacing": [SPACING[2]] * 6}, {"axes": "RA"}):
        with pytest.raises(ValueError, match="order of your array's axes"):
            fit(MASKS, **options).encode(sdm)
    assert fit(MASKS, spacing=[(2, 2)] * 6).spacing == (2, 2)


def test_a_fit_under_a_default_of_float64():
    options = {"structures": [1, 2, 3], "pose": "stn", "stn_steps": 3}
    torch.set_default_dtype(torch.float64)
    try:
        model = fit(hearts(2, range(6)), **options)
        labels = hearts(2, [100])
        masks, rebuilt = rebuild(model, labels)
        assert model.score(labels) < 3
        assert dice(model.refine(labels, strength=np.inf) == 1, labels == 1) > 0.9
    finally:
        torch.set_default_dtype(torch.float32)
    assert dice(masks, rebuilt) > 0.9


def test_input_on_another_device_leaves_the_model_where_it_is():
    model = fit(MASKS)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    code = model.encode(torch.empty(1, 1, *SHAPE[2], device="meta"))
    assert model.decode(code, SHAPE[2]).device.type == "meta"
    torch.testing.assert_close(model.state_dict(), before)
    assert b"meta" not in pickle.dumps(model)


@pytest.mark.parametrize("seed", range(5))
def test_pieces_and_holes_obey_eulers_formula(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 40)), 1) > -0.05
    pieces, holes = count_topology(mask)
    assert holes > 0
    assert pieces - holes == euler_number(mask, 2)
