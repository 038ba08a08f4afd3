"""`ShapeLoss` on any batch: organs turned, mirrored, absent, cut, hidden, doubled or resampled."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, distances, fit_kidneys, kidney_masks

import shapeloss as sl

IGNORED = -100


@pytest.fixture(params=[1, 2], ids=["one head", "two heads"])
def judge(request):
    """Runs a fresh criterion on the output of a network that sees `sdm`."""

    def run(model, sdm, labels, spacing=None, **options):
        criterion = sl.ShapeLoss(model, **{"ramp_steps": 0, "calibration": None} | options)
        sdm = sdm.clone().requires_grad_()
        output = -4 * sdm if request.param == 1 else sl.TwoHeadedOutput(-4 * sdm, sdm)
        value = criterion(output, labels, spacing=spacing)
        criterion.check()
        return criterion, value.detach(), torch.autograd.grad(value, sdm)[0]

    return run


def feature_terms(criterion, model):
    return torch.stack([criterion.terms[name] for name in sl.ShapeFeatureLoss(model).names])


def seen_as(sight, whole):
    """Labels that show the kidney `whole` in that way."""
    labels, middle = whole.long(), whole.shape[2] // 2
    if sight == "cut":
        return labels[:, :, middle:]
    if sight == "hidden":
        labels[:, :, middle:] = IGNORED
    elif sight == "hidden elsewhere":
        labels[:, :, :2] = IGNORED
    elif sight == "in pieces":
        halves = labels.tensor_split([middle], 2)
        labels = torch.cat([halves[0], 0 * labels, halves[1]], 2)
    elif sight == "twice":
        labels = torch.cat([labels, labels.flip(3)], 3)
    elif sight == "a speck":
        labels = torch.zeros_like(labels)
        labels[(..., *[slice(5, 7)] * (labels.ndim - 2))] = 1
    elif sight in ("empty", "full"):
        labels.fill_(sight == "full")
    return labels


def test_flips_and_axis_orders_leave_the_loss_alone(model, dims, judge, device):
    sdm, labels = distances(kidney_masks(dims, [101], device)), kidney_masks(dims, [100], device)
    _, value, gradient = judge(model, sdm, labels)
    spacing = (SPACING[dims][1], SPACING[dims][0], *SPACING[dims][2:])
    for move, steps in [(lambda x: x.flip(3), None), (lambda x: x.transpose(2, 3), spacing)]:
        _, moved_value, moved_gradient = judge(model, move(sdm), move(labels), steps)
        torch.testing.assert_close(moved_value, value, rtol=2e-3, atol=0)
        assert (moved_gradient - move(gradient)).norm() < 0.05 * gradient.norm()


def test_organs_in_any_rotation_and_of_augmented_size_count_as_whole(model, dims, device):
    criterion = sl.ShapeLoss(model)
    for scale in (0.7, 1.4):
        labels = kidney_masks(dims, range(100, 106), device, max_angle=180)
        criterion(labels.float(), labels, spacing=scale * np.array(SPACING[dims]))
    assert criterion.coverage()["whole"] == 1


@pytest.mark.parametrize(
    ("sight", "counted_as"),
    [
        ("hidden elsewhere", "whole"),
        ("empty", "absent"),
        ("full", "absent"),
        ("cut", "cut"),
        ("hidden", "cut"),
        ("in pieces", "misfit"),
        ("twice", "whole"),
        ("a speck", "misfit"),
    ],
)
def test_only_a_whole_organ_gets_mode_terms_and_none_is_pulled_from_the_truth(
    model, dims, judge, sight, counted_as, device
):
    labels = seen_as(sight, kidney_masks(dims, [100], device, scale=1.0))
    right = distances(labels == 1)
    criterion, _, _ = judge(model, right, labels)
    assert criterion.coverage()[counted_as] == 1
    assert feature_terms(criterion, model).max() < 0.02

    wrong = right.clamp(-9, 9) + 3 * torch.randn_like(right)
    criterion, value, gradient = judge(model, wrong, labels)
    assert (criterion.terms["mode_0"] > 0) == (counted_as == "whole")
    assert value.isfinite()
    assert gradient.isfinite().all()
    assert not gradient[labels == IGNORED].any()


def test_the_moments_take_the_pose_of_a_cut_organ_from_what_is_in_view(model_2d, device):
    truth, shifted = (
        seen_as("cut", kidney_masks(2, [100], device, translation=(0, shift))) for shift in (0, 5)
    )
    criterion = sl.CompositeLoss({"moments": sl.MomentPoseLoss(model_2d)})
    criterion(40.0 * shifted - 20, truth)
    shift = criterion.terms["translation_1"].item() * model_2d.frame.radius
    assert shift == pytest.approx(5, abs=0.3)


def test_a_false_blob_costs_more_than_the_base_loss_where_the_organ_is_absent(
    model_2d, judge, device
):
    blob = kidney_masks(2, [100], device, scale=0.3)

    def shape_part(mask):
        terms = judge(model_2d, distances(mask, truncate=model_2d.reach), blob & False)[0].terms
        return terms["total"] - terms["base"]

    assert shape_part(blob) > shape_part(blob & False) + 1e-4


def test_skipped_samples_do_not_dilute_the_others(model_2d, judge, device):
    sdm, labels = distances(kidney_masks(2, [101, 102], device)), kidney_masks(2, [100] * 2, device)
    labels[1] = False
    mixed, alone = judge(model_2d, sdm, labels)[0], judge(model_2d, sdm[:1], labels[:1])[0]
    torch.testing.assert_close(
        feature_terms(mixed, model_2d), feature_terms(alone, model_2d), atol=1e-4, rtol=1e-4
    )
    assert mixed.coverage(reset=True) == {"whole": 0.5, "absent": 0.5, "cut": 0, "misfit": 0}
    assert not any(mixed.coverage().values())


def test_each_sample_may_have_its_own_spacing(model_2d, judge, device):
    spacings = [(2.0, 2.5), (2.6, 3.1)]
    predictions, labels = (
        [kidney_masks(2, [seed], device, spacing=s) for s in spacings] for seed in (101, 100)
    )
    maps = [distances(mask, spacing=s) for mask, s in zip(predictions, spacings, strict=True)]
    first, second = (
        feature_terms(judge(model_2d, *sample)[0], model_2d)
        for sample in zip(maps, labels, spacings, strict=True)
    )
    torch.testing.assert_close(first[:4], second[:4], atol=0.03, rtol=0)  # one physical pose
    for spacing in (spacings, np.array(spacings), torch.tensor(spacings, device=device)):
        both = judge(model_2d, torch.cat(maps), torch.cat(labels), spacing)[0]
        expected = (first + second) / 2
        torch.testing.assert_close(feature_terms(both, model_2d), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("factor", [0.001, 10, 1000])
def test_spacing_in_the_wrong_units_is_named(model, dims, judge, factor, device):
    labels, spacing = kidney_masks(dims, [100], device), factor * np.array(SPACING[dims])
    with pytest.raises(ValueError, match="metres"):
        judge(model, distances(labels, spacing=spacing), labels, spacing)


@pytest.mark.parametrize("target", ["ball", "cube", "cylinder"])
def test_symmetric_shapes_and_flat_predictions_stay_finite(model_3d, judge, target, device):
    x, y, z = torch.tensor(np.abs(np.indices([20] * 3) - 9.5), dtype=torch.float32, device=device)
    reach = {"ball": x.hypot(y).hypot(z), "cube": x.max(y).max(z), "cylinder": x.hypot(y).max(z)}
    labels = (reach[target] < 6)[None, None]
    own = distances(labels, spacing=(4, 4, 4))
    sdm = torch.cat([own, 0 * own, 0 * own + 1e3, 0 * own - 1e3, torch.randn_like(own)])
    criterion, value, gradient = judge(model_3d, sdm, labels.expand_as(sdm), (4, 4, 4))
    assert criterion.terms["scale"] > 0
    assert value.isfinite()
    assert gradient.isfinite().all()


def test_distances_are_taken_from_the_labels_as_augmented(model_2d, device):
    labels = F.interpolate(kidney_masks(2, [100], device, scale=0.6).float(), scale_factor=2)
    criterion = sl.ShapeLoss(model_2d, weights={"sdm": 1})
    criterion(sl.TwoHeadedOutput(labels, distances(labels > 0, truncate=model_2d.reach)), labels)
    assert criterion.terms["sdm"] < 1e-5


def test_every_layout_of_the_target_agrees(model_3d, judge, device):
    sdm, mask = distances(kidney_masks(3, [101], device)), kidney_masks(3, [100], device)
    expected = judge(model_3d, sdm, mask)[1]
    for labels in (mask[:, 0].long(), mask.to(torch.int16), mask.float(), mask[:, 0].float()):
        torch.testing.assert_close(judge(model_3d, sdm, labels)[1], expected)


@pytest.mark.parametrize("samples", [2, 0])
def test_nothing_to_learn_from_costs_zero_in_the_graph(model_2d, judge, samples, device):
    sdm = torch.randn(samples, 1, *SHAPE[2]).to(device)
    labels = torch.full(sdm.shape, IGNORED, device=device)
    _, value, gradient = judge(model_2d, sdm, labels, calibration="running")
    assert value == 0
    assert not gradient.any()


def test_a_smoothed_target_of_a_small_organ_is_whole(model_2d, device):
    mask = kidney_masks(2, [100], device, shape=(190, 160))
    assert mask.float().mean() < 0.03
    target = 0.95 * torch.cat([~mask, mask], 1) + 0.025
    criterion = sl.ShapeLoss(model_2d)
    criterion(target.log(), target)
    assert criterion.coverage()["whole"] == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_coverage_counts_under_autocast_and_without_the_features(model_3d, dtype, device):
    criterion, labels = (
        sl.ShapeLoss(model_3d, weights={"voxels": 1}),
        kidney_masks(3, [100], device),
    )
    with torch.autocast(device.type, dtype):
        criterion(labels.to(dtype), labels)
    assert criterion.coverage()["whole"] == 1


@pytest.mark.parametrize("zoom", [1, 3])
@pytest.mark.parametrize("pose", ["stn", "none"])
def test_the_box_around_an_organ_gives_what_the_whole_image_gives(
    model, dims, zoom, pose, judge, monkeypatch
):
    model = model if pose == "stn" else fit_kidneys(dims, 8, pose="none", modes=3, cells=3000)
    grid = {
        "shape": [{2: 150, 3: 44}[dims] * zoom] * dims,
        "spacing": np.divide(SPACING[dims], zoom),
    }
    labels, other = (kidney_masks(dims, [n], max_angle=9, max_shift=4, **grid) for n in (100, 101))
    sdm, results = distances(other, spacing=grid["spacing"]), []
    for side in ({2: 128, 3: 40}, {2: 999, 3: 999}):
        monkeypatch.setattr("shapeloss.losses._views._SIDE", side)
        results.append(feature_terms(judge(model, sdm, labels, grid["spacing"])[0], model))
    assert results[1].max() > 0.3
    # A larger organ is subsampled.
    assert (results[0] - results[1]).norm() < (0.003 if zoom == 1 else 0.2) * results[1].norm()


@pytest.mark.parametrize(
    "kind",
    [
        sl.ShapeLoss,
        sl.MomentPoseLoss,
        sl.SurfaceCrossEntropyLoss,
        sl.BoundaryLoss,
        sl.HausdorffLoss,
        sl.AmplifiedMSELoss,
    ],
)
def test_an_unlabelled_region_is_ignored_and_the_others_are_not(model_2d, kind, device):
    masks = kidney_masks(2, [100, 101], device).transpose(0, 1).float()
    logits = -0.3 * distances(kidney_masks(2, [102, 103], device)).transpose(0, 1)
    models = [{1: model_2d, 2: model_2d}] * (kind is sl.ShapeLoss)
    criterion = kind(*models, sigmoid=True)
    masks[:, 0] = IGNORED
    (gradient,) = torch.autograd.grad(criterion(logits.requires_grad_(), masks), logits)
    assert not gradient[:, 0].any()
    assert gradient[:, 1].count_nonzero() > 0.9 * gradient[:, 1].numel()
    if models:
        assert criterion.coverage()["2/whole"] == criterion.coverage()["1/absent"] == 1
