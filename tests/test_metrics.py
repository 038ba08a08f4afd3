import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.measure import euler_number

from shapeloss import metrics


def blobs(seed, shape):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return noise > np.quantile(noise, 0.7)


def outline(mask, spacing):
    padded = np.pad(mask, 1)
    faces = [np.roll(padded, step, axis) for axis in range(mask.ndim) for step in (-1, 1)]
    return np.argwhere(padded & ~np.all(faces, 0)) * spacing


def test_dice_counts_voxels_of_arrays_and_tensors(device):
    a, b, region = (blobs(seed, (20, 30)) for seed in range(3))
    ours, theirs = ({*map(tuple, np.argwhere(mask & region))} for mask in (a, b))
    expected = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    assert metrics.dice(a, 255 * b, region) == expected
    tensor = torch.tensor(a, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert metrics.dice(tensor, b, region) == expected


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "spacing"), [((30, 21), (0.5, 2)), ((6, 12, 15), (5, 1, 0.7))])
def test_surface_distances_equal_brute_force(seed, shape, spacing):
    a, b = blobs(seed, shape), blobs(seed + 10, shape)
    pairs = np.linalg.norm(outline(a, spacing)[:, None] - outline(b, spacing), axis=-1)
    there, back = pairs.min(1), pairs.min(0)
    expected = (
        max(*there, *back),
        max(np.quantile(there, 0.95), np.quantile(back, 0.95)),
        np.mean([*there, *back]),
    )
    assert metrics.surface_distances(a, b, spacing=spacing) == pytest.approx(expected)
    singly = (metrics.hausdorff, metrics.hd95, metrics.mean_surface_distance)
    assert [metric(b, a, spacing=spacing) for metric in singly] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_surface_distances_equal_monais():
    monai = pytest.importorskip("monai.metrics")
    a, b, spacing = blobs(0, (9, 14, 15)), blobs(1, (9, 14, 15)), (3.0, 1.0, 0.7)
    pair = [torch.tensor(mask)[None, None] for mask in (a, b)]
    expected = (
        monai.compute_hausdorff_distance(*pair, True, spacing=spacing).item(),
        monai.compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing).item(),
        monai.compute_average_surface_distance(*pair, True, True, spacing=spacing).item(),
    )
    assert metrics.surface_distances(a, b, spacing=spacing) == pytest.approx(expected, rel=1e-5)


def label_map(seed, shape):
    return np.where(blobs(seed, shape), 1, 2 * blobs(seed + 50, shape))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("shape", "spacing"), [((30, 21), (0.5, 2.0)), ((9, 14, 15), (3.0, 1.0, 0.7))]
)
def test_scores_by_label_equal_monais(shape, spacing):
    monai = pytest.importorskip("monai.metrics")
    a, b = label_map(0, shape), label_map(1, shape)
    pair = [torch.tensor(np.stack([each == 1, each == 2]))[None] for each in (a, b)]
    expected = [
        monai.compute_dice(*pair),
        monai.compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing),
        monai.compute_average_surface_distance(*pair, True, True, spacing=spacing),
        monai.compute_surface_dice(*pair, [1.4] * 2, True, spacing=spacing),
    ]
    scores = metrics.by_label(a, torch.tensor(b).float(), spacing=spacing, tolerance=1.4)
    assert np.array([scores[1][:4], scores[2][:4]]) == pytest.approx(
        torch.cat(expected).T, rel=1e-5
    )
    assert metrics.surface_dice(a == 2, b == 2, tolerance=1.4, spacing=spacing) == scores[2][3]


@pytest.mark.parametrize("other", [2, 10**9])
def test_swapped_missed_and_invented_labels_score_nothing(other):
    target = np.zeros((9, 12), int)
    target[1:4, 1:4], target[5:8, 6:9], target[8, 0] = 1, other, 3
    swapped = np.select([target == 1, target == other, target == 3], [other, 1, 4])
    scores = metrics.by_label(swapped, target)
    assert {label: each.dice for label, each in scores.items()} == dict.fromkeys(
        [1, other, 3, 4], 0
    )
    assert scores[3][1:] == (math.inf, math.inf, 0, (0, 0), (1, 0), True)
    assert metrics.by_label(swapped, target, labels=[7]) == {7: (1, 0, 0, 1, (0, 0), (0, 0), False)}
    for metric in (metrics.dice, metrics.hd95):
        with pytest.raises(ValueError, match="by_label"):
            metric(swapped, target)
    assert (
        metrics.dice(swapped > 0, target) == metrics.dice(1 * (target > 0), 255 * (target > 0)) == 1
    )


def test_ignored_voxels_count_on_neither_side():
    target = np.array([[1, 1, -100, -100, 0]])
    for prediction in np.array([[[1, 1, 0, 0, 0]], [[1, 1, 1, 1, 0]]]):
        assert metrics.dice(prediction, target) == metrics.dice(prediction > 0, target) == 1
        assert metrics.by_label(prediction, target)[1][:2] == (1, 0)


@pytest.mark.parametrize("axis", range(3))
def test_a_volume_of_one_slice_is_a_picture(axis):
    a, b = blobs(0, (30, 21)), blobs(1, (30, 21))
    thick, spacing = [np.expand_dims(each, axis) for each in (a, b)], np.insert([0.5, 2], axis, 9)
    flat = metrics.by_label(a, b, spacing=(0.5, 2))
    assert metrics.by_label(*thick, spacing=spacing) == flat
    assert metrics.hd95(*thick, spacing=spacing) == flat[1].hd95


def test_an_organ_of_one_slice_stays_in_its_volume():
    a, b = np.zeros((2, 4, 30, 21), bool)
    a[0], b[0] = blobs(0, (30, 21)), blobs(1, (30, 21))
    pairs = np.linalg.norm(np.argwhere(a)[:, None] - np.argwhere(b), axis=-1)
    expected = np.mean([*pairs.min(0), *pairs.min(1)])
    assert metrics.by_label(a, b)[1].mean_distance == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_pieces_less_holes_is_the_euler_number(seed):
    mask = ~blobs(seed, (40, 40)) ^ blobs(seed + 9, (40, 40))
    pieces, holes = metrics.topology(mask)
    assert holes > 0
    assert pieces - holes == euler_number(mask, connectivity=2)


def test_an_opened_ring_has_the_wrong_topology():
    ring = np.pad(np.pad([[0]], 1, constant_values=1), 1)
    opened = ring * (np.arange(5) < 3)
    assert metrics.by_label(opened, ring)[1].wrong_topology
    assert not metrics.by_label(np.roll(ring, 1), ring)[1].wrong_topology


def test_a_speck_is_wrong_in_the_prediction_but_not_required_of_it():
    clean = np.pad(np.ones((20, 20), int), 3)
    speckled = clean.copy()
    speckled[0, 0], speckled[9, 9] = 1, 0
    assert metrics.by_label(speckled, clean)[1].wrong_topology
    assert not metrics.by_label(clean, speckled)[1].wrong_topology


def test_empty_masks():
    empty, full = np.zeros((4, 5), bool), np.ones((4, 5), bool)
    assert (metrics.dice(empty, empty), metrics.dice(empty, full)) == (1, 0)
    assert metrics.surface_distances(empty, empty) == (0, 0, 0)
    assert metrics.surface_distances(empty, full) == (math.inf,) * 3
    assert metrics.surface_distances(full, empty) == (math.inf,) * 3
    assert metrics.stray_components(empty) == metrics.stray_components(empty, full) == 0
    assert not metrics.largest_component(empty).any()


def test_components_connect_across_corners():
    main = np.zeros((6, 6, 6), bool)
    main[range(3), range(3), range(3)] = True
    mask = main.copy()
    mask[5, 5, 4:] = mask[0, 5, 5] = True
    assert (metrics.largest_component(mask) == main).all()
    assert metrics.stray_components(mask) == metrics.stray_components(mask, main) == 2
    assert metrics.stray_components(mask, mask) == 0
    assert metrics.stray_components(mask, ~mask) == 3


def test_otsu_takes_one_threshold_for_the_volume():
    truth = blobs(0, (4, 20, 20))
    truth[0] = False
    scores = 0.3 * truth + np.random.default_rng(0).uniform(0, 0.05, truth.shape)
    assert (metrics.otsu_mask(torch.tensor(scores)) == truth).all()
    assert not metrics.otsu_mask(np.full((3, 3), 0.2)).any()


def test_etdrs_regions_are_discs_of_the_stated_diameters():
    regions = metrics.etdrs_regions((200, 2, 600), spacing=(0.03, 0.004, 0.01))
    areas = {name: region[:, 0].sum() * 0.03 * 0.01 for name, region in regions.items()}
    expected = {"csf": math.pi / 4, "3mm": 9 * math.pi / 4, "ring": 2 * math.pi, "full": 36}
    assert areas == pytest.approx(expected, rel=0.01)
    assert (regions["csf"] == regions["csf"][::-1, ::-1, ::-1]).all()


def test_regional_dice_sees_a_miss_at_a_displaced_fovea():
    target = np.ones((25, 3, 100), bool)
    regions = metrics.etdrs_regions(target.shape, spacing=(0.25, 0.004, 0.06), center=(8, 30))
    assert np.argwhere(regions["csf"]).mean(0) == pytest.approx([8, 1, 30])
    scores = metrics.regional_dice(~regions["csf"], target, regions)
    assert 0 == scores["csf"] < scores["3mm"] < scores["full"] < scores["ring"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.dice(np.full((2, 2), 0.3), np.ones((2, 2))), "Threshold"),
        (lambda: metrics.dice(np.ones((2, 1)), np.ones((2, 2))), "one shape"),
        (lambda: metrics.dice(np.ones((2, 2)), np.ones((2, 2)), np.ones(2)), "region"),
        (lambda: metrics.hd95(*np.ones((2, 1, 1, 4, 4))), "batch and channel"),
        (lambda: metrics.hd95(*np.ones((2, 4, 4)), spacing=(1, 1, 1)), "spacing"),
        (lambda: metrics.by_label(*np.ones((2, 4, 4)), tolerance=-1), "tolerance"),
        (lambda: metrics.by_label(*np.ones((2, 4, 4)), labels=[0, 1]), "1 or more"),
        (lambda: metrics.otsu_mask(np.array([0, np.nan])), "finite"),
        (lambda: metrics.etdrs_regions((496, 512), spacing=(1, 1)), "B-scans"),
        (lambda: metrics.etdrs_regions((49, 4, 513), spacing=(120, 4, 12)), "millimetres"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_ignored_slices_make_no_surface_and_no_pieces():
    radii = np.linalg.norm(np.indices((41, 41, 41)).T - 20, axis=-1)
    prediction, truth = radii < 18, radii < 12
    sparse = np.where(np.arange(41) % 5 == 0, truth, -100)
    dense, found = (metrics.by_label(prediction, target)[1] for target in (truth, sparse))
    assert found.surface_dice == dense.surface_dice == 0
    assert found.hd95 == pytest.approx(dense.hd95, abs=1)
    assert found.mean_distance == pytest.approx(dense.mean_distance, abs=1)
    assert (found.predicted, found.expected) == ((1, 0), (1, 0))
    assert metrics.surface_distances(prediction, sparse)[1:] == found[1:3]


@pytest.mark.parametrize("slices", [3, 40])
def test_one_labelled_slice_scores_as_a_picture(slices):
    prediction, truth = blobs(0, (slices, 30, 21)), blobs(1, (30, 21))
    sparse = np.full(prediction.shape, -100)
    sparse[1] = truth
    found = metrics.surface_distances(prediction, sparse, spacing=(0.1, 0.5, 2))
    assert found == pytest.approx(metrics.surface_distances(prediction[1], truth, spacing=(0.5, 2)))


def test_a_surface_that_is_hidden_in_part_or_in_whole():
    prediction, truth = np.zeros((2, 40, 40), int)
    prediction[12:28, 12:28] = truth[10:30, 10:30] = 1
    truth[9:11, 13:27] = -100
    assert metrics.hausdorff(prediction, truth) == pytest.approx(math.hypot(2, 2))
    truth[9:31, 9:31], truth[11:29, 11:29] = -100, 1
    assert np.isnan(metrics.by_label(prediction, truth)[1][1:4]).all()
