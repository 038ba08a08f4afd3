"""Each term against its formula in oracles.py, which shares no code with it."""

import numpy as np
import oracles
import pytest
import torch
from phantoms import SHAPE, SPACING, distances, kidney_masks
from scipy import ndimage, special

import shapeloss as sl
from shapeloss._utils.logits import one_against_rest

IGNORED = -100


class Case:
    """Random logits and blobs, of which the last class is absent from the last sample."""

    def __init__(self, dims, kind, ignoring, device):
        rng, size = np.random.default_rng(dims), (13, 10, 7)[:dims]
        self.sigmoid, self.spacing = kind == "regions", rng.uniform(1, 3, (2, dims))
        channels = {"one channel": 1, "two": 2, "four": 4, "regions": 3}[kind]
        logits = 3 * rng.normal(size=(2, channels, *size))
        fields = rng.normal(size=(2, max(channels, 2), *size))
        fields = ndimage.gaussian_filter(fields, (0, 0, *[1.5] * dims))
        fields[1, -1] = -9
        self.valid = np.ones((2, *size), bool)
        self.valid[0, :3] = not ignoring
        if self.sigmoid:
            self.p, self.y, target = special.expit(logits), fields > 0, (fields > 0).astype(int)
        else:
            target = fields.argmax(1)[:, None]
            self.p = special.expit(logits) if channels == 1 else special.softmax(logits, 1)[:, 1:]
            self.y = np.concatenate([target == k + 1 for k in range(self.p.shape[1])], 1)
        self.y &= self.valid[:, None]
        self.logits = torch.tensor(logits, dtype=torch.float32, device=device)
        self.target = torch.tensor(np.where(self.valid[:, None], target, IGNORED), device=device)

    def value(self, kind, output=None, **options):
        criterion = kind(spacing=self.spacing, sigmoid=self.sigmoid, **options)
        return criterion(self.logits if output is None else output, self.target).item()

    def expect(self, oracle, *arguments, predicted=None):
        samples = zip(self.p if predicted is None else predicted, self.y, self.valid, self.spacing)  # noqa: B905
        values = [
            oracle(p, y, valid, spacing, *arguments)
            for ps, ys, valid, spacing in samples
            for p, y in zip(ps, ys, strict=True)
        ]
        return pytest.approx(np.mean(values), rel=1e-4)


@pytest.fixture(params=["one channel", "two", "four", "regions"])
def kind(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["all labelled", "some ignored"])
def case(request, dims, kind, device):
    return Case(dims, kind, request.param, device)


def test_boundary(case):
    assert case.value(sl.BoundaryLoss) == case.expect(oracles.boundary)


@pytest.mark.parametrize("options", [{}, {"alpha": 1.5}])
def test_hausdorff(case, options):
    expected = case.expect(oracles.hausdorff, options.get("alpha", 2))
    assert case.value(sl.HausdorffLoss, **options) == expected


@pytest.mark.parametrize("options", [{}, {"reach": 3}])
def test_surface_cross_entropy_without_a_model(case, options):
    reach, values = options.get("reach", 10), []
    for ps, ys, valid, spacing in zip(case.p, case.y, case.valid, case.spacing, strict=True):
        for group in np.arange(len(ps))[:, None] if case.sigmoid else [slice(None)]:
            total = oracles.surface_cross_entropy(ps[group], ys[group], valid, spacing, reach)
            values.append(total / valid.sum())
    found = case.value(sl.SurfaceCrossEntropyLoss, **options)
    assert found == pytest.approx(np.mean(values), rel=1e-4)


def test_the_function_gives_the_surface_cross_entropy_of_regions(device):
    case = Case(2, "regions", False, device)
    sdm = sl.signed_distance(case.target, spacing=case.spacing, truncate=10)
    sums = sl.functional.surface_cross_entropy(case.logits, case.target, sdm, 10)
    assert sums.mean().item() / 130 == pytest.approx(case.value(sl.SurfaceCrossEntropyLoss))


def test_moments_without_a_model(case):
    dims, rows = len(case.spacing[0]), []
    for ps, ys, valid, spacing in zip(case.p, case.y, case.valid, case.spacing, strict=True):
        values = []
        for p, y in zip(ps, ys, strict=True):
            if y.sum() >= 4**dims:
                radius = np.sqrt(np.trace(oracles.moments(y, spacing)[2]) * (dims + 2) / dims)
                moved = np.abs(oracles.moment_pose(p * valid, y, spacing, radius))
                values.append([moved[:dims].mean(), moved[dims:-1].mean(), moved[-1]])
        rows += [np.mean(values)] if values else []
    assert case.value(sl.MomentPoseLoss) == pytest.approx(np.mean(rows), rel=2e-3)


def test_the_unlabelled_slices_are_no_surface_for_the_boundary_loss(device):
    dense = torch.zeros(1, 1, 24, 24, 24, dtype=torch.long, device=device)
    dense[..., 4:20, 4:20] = 1
    sparse = torch.full_like(dense, -100)
    sparse[:, :, ::4] = dense[:, :, ::4]
    logits = torch.zeros(dense.shape, device=device, requires_grad=True)
    gradients = [
        torch.autograd.grad(sl.BoundaryLoss()(logits, y), logits)[0] for y in (dense, sparse)
    ]
    torch.testing.assert_close(4 * gradients[0][:, :, ::4], gradients[1][:, :, ::4])


@pytest.mark.parametrize(("band", "norm"), [(False, "l1"), (True, "l1"), (True, "l2")])
def test_sdm_regression_without_a_model(case, band, norm):
    maps = 3 * np.random.default_rng(0).normal(size=case.y.shape)
    output = sl.TwoHeadedOutput(case.logits, torch.tensor(maps).to(case.logits))
    value = case.value(sl.SDMRegressionLoss, output, band=band, norm=norm, reach=4)
    power = {"l1": 1, "l2": 2}[norm]
    assert value == case.expect(oracles.sdm_regression, 4, 4, band, power, predicted=maps)


def test_one_map_without_a_model_is_of_the_whole_foreground(device):
    case = Case(2, "four", False, device)
    whole = sl.signed_distance(case.target > 0, spacing=case.spacing, truncate=10)
    assert case.value(sl.SDMRegressionLoss, sl.TwoHeadedOutput(case.logits, whole)) == 0
    assert case.value(sl.SDMRegressionLoss, sl.TwoHeadedOutput(case.logits, -whole)) > 0.1


@pytest.mark.parametrize(
    "term", [sl.BoundaryLoss, sl.HausdorffLoss, sl.SurfaceCrossEntropyLoss, sl.MomentPoseLoss]
)
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_derivatives(term, kind, check):
    case = Case(2, kind, True, "cpu")
    criterion = term(spacing=case.spacing, sigmoid=case.sigmoid)
    logits = case.logits.double().requires_grad_()
    assert check(lambda x: 1e3 * criterion(x, case.target), logits, fast_mode=True)


def test_the_boundary_loss_pulls_as_monais_does_up_to_the_half_voxel(device):
    monai = pytest.importorskip("monai.losses")
    if not hasattr(monai, "BoundaryLoss"):
        pytest.skip("needs MONAI 1.6")
    labels = kidney_masks(2, [100], device).float()
    logits = torch.zeros_like(labels).requires_grad_()
    ours, theirs = (
        4 * labels.numel() * torch.autograd.grad(loss(logits, labels), logits)[0]
        for loss in (sl.BoundaryLoss(), monai.BoundaryLoss(sigmoid=True))
    )
    assert theirs.max() > 20
    assert (ours - theirs).abs().max() < 0.71


@pytest.mark.parametrize("scale", [0, 1, 30, 300])
def test_odds_against_the_rest_are_exact_however_sure_the_network_is(scale):
    logits = (scale * torch.randn(2, 5, 40)).requires_grad_()
    wide = logits.double()
    others = [torch.cat([wide[:, :k], wide[:, k + 1 :]], 1).logsumexp(1) for k in range(1, 5)]
    expected, found = (
        (wide[:, 1:] - torch.stack(others, 1)).float(),
        one_against_rest(logits)[:, 1:],
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    direction = torch.randn_like(found)
    gradients = [torch.autograd.grad(odds, logits, direction)[0] for odds in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-4)


@pytest.fixture
def organ(dims, device):
    """The logits of one kidney, the labels of another, and both for NumPy."""
    logits = -0.4 * distances(kidney_masks(dims, [101], device)).clamp(-20, 20)
    labels = kidney_masks(dims, [100], device)
    return logits, labels, logits.sigmoid()[0, 0].cpu().double().numpy(), labels[0, 0].cpu().numpy()


def values_of(term, output, labels):
    criterion = sl.CompositeLoss({"term": term})
    value = criterion(output, labels)
    torch.testing.assert_close(value, term(output, labels))
    return np.array([criterion.terms[name].item() for name in criterion.names])


def test_a_model_sets_the_scale_of_the_voxelwise_terms(model, dims, organ):
    (logits, labels, p, y), spacing, frame = organ, SPACING[dims], model.frame
    total = oracles.surface_cross_entropy(p[None], y[None], y | True, spacing, model.reach)
    volume = {2: np.pi * frame.radius**2, 3: 4 / 3 * np.pi * frame.radius**3}[dims]
    found = values_of(sl.SurfaceCrossEntropyLoss(model), logits, labels)
    np.testing.assert_allclose(found, total * np.prod(spacing) / volume, rtol=1e-4)

    maps = -logits[0, 0].cpu().numpy()
    error = oracles.sdm_regression(maps, y, y | True, spacing, model.reach, frame.truncation, 1, 1)
    output = sl.TwoHeadedOutput(logits, -logits)
    found = values_of(sl.SDMRegressionLoss(model, band=True), output, labels)
    np.testing.assert_allclose(found, error, rtol=1e-4)


@pytest.mark.parametrize(("norm", "power"), [("l1", 1), ("l2", 2)])
def test_moment_pose(model, dims, organ, norm, power):
    logits, labels, p, y = organ
    expected = np.abs(oracles.moment_pose(p, y, SPACING[dims], model.frame.radius)) ** power
    found = values_of(sl.MomentPoseLoss(model, norm=norm), logits, labels)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5)
    spacing = logits.new_tensor([SPACING[dims]])
    moved = sl.functional.moment_pose_difference(
        logits.sigmoid(), labels.float(), spacing, model.frame.radius
    )
    np.testing.assert_allclose(moved[0].abs().cpu() ** power, expected, rtol=2e-3, atol=1e-5)


def halves(seeds, device="cpu", **options):
    """Kidneys whose lower part has the label 2."""
    labels = kidney_masks(2, seeds, device, **{"max_angle": 0, "max_shift": 3} | options).long()
    labels[:, :, SHAPE[2][0] * 3 // 5 :] *= 2
    return labels


@pytest.fixture(scope="module")
def joint_model():
    options = {"spacing": SPACING[2], "modes": 4, "cells": 1500, "progress": False}
    return sl.fit_shape_model(halves(range(12))[:, 0], structures=[1, 2], pose="moments", **options)


@pytest.mark.parametrize("flip", [[], [2], [3]])
def test_a_joint_model_has_one_pose_and_modes_over_its_structures(joint_model, flip, device):
    labels, other = (halves([seed], device).flip(flip) for seed in (100, 101))
    logits = torch.zeros(1, 3, *SHAPE[2], device=device).scatter_(1, other, 7.0)
    p, y = logits.softmax(1)[0, 1:].cpu().numpy(), labels[0, 0].cpu().numpy() > 0
    moved = oracles.moment_pose(p.sum(0), y, SPACING[2], joint_model.frame.radius)
    found = values_of(sl.MomentPoseLoss(joint_model), logits, labels)
    np.testing.assert_allclose(found, np.abs(moved), atol=1e-4)

    criterion = sl.ShapeLoss(joint_model, align="own")
    criterion(logits, labels)
    codes = [joint_model.encode(distances(torch.cat([x == 1, x == 2], 1))) for x in (other, labels)]
    modes = (codes[0].coefficients - codes[1].coefficients)[0].cpu() / joint_model.basis.deviations
    found = [criterion.terms[f"mode_{n}"].item() for n in range(4)]
    np.testing.assert_allclose(found, modes.abs(), atol=0.05)


def test_joint_and_single_models_mix(joint_model, model_2d, device):
    labels, other = (
        torch.cat([halves([n], device), 3 * kidney_masks(2, [n], device)], 3) for n in (100, 101)
    )
    logits = torch.zeros(1, 4, *labels.shape[2:], device=device).scatter_(1, other, 7.0)
    models = {(1, 2): joint_model, 3: model_2d}
    together = sl.ShapeLoss(models)
    together(logits, labels)
    for key, model in models.items():
        alone = sl.ShapeLoss({key: model})
        alone(logits, labels)
        for name in sl.ShapeFeatureLoss({key: model}).names:
            torch.testing.assert_close(together.terms[name], alone.terms[name], atol=2e-3, rtol=0)


def test_a_joint_model_sees_an_inner_boundary_move_with_two_heads(joint_model, device):
    labels = halves([100], device)
    moved = labels.clone()
    moved[:, :, : SHAPE[2][0] * 3 // 5 + 3].clamp_(max=1)
    right, wrong = (distances(torch.cat([x == 1, x == 2], 1)) for x in (labels, moved))
    criterion, logits = sl.ShapeLoss.paper(joint_model), torch.zeros(1, 3, *SHAPE[2], device=device)
    criterion(sl.TwoHeadedOutput(logits, right.clamp(max=joint_model.reach)), labels)
    assert criterion.terms_by_group["modes"] < 1e-3
    criterion(sl.TwoHeadedOutput(logits, wrong), labels)
    assert criterion.terms_by_group["modes"] > 0.1
    assert criterion.terms_by_group["pose"] < 0.01
    alone = sl.ShapeFeatureLoss(joint_model).terms(wrong, right)[0]
    torch.testing.assert_close(alone[-1], criterion.terms["mode_3"], atol=0.01, rtol=0)
    net = sl.WithDistanceHead(torch.nn.Conv2d(1, 3, 1).to(device), joint_model)
    assert net(labels.float()).sdm.shape == right.shape


@pytest.mark.parametrize("heads", [1, 2])
def test_each_of_two_kidneys_is_judged_as_if_alone(model, dims, heads, device):
    labels = kidney_masks(dims, [100, 102], device)
    sdm = distances(kidney_masks(dims, [101, 103], device)).clamp(max=model.reach)
    results = []
    for arrange in (lambda x: x, lambda x: torch.cat([x[:1], x[1:]], 3)):
        criterion, maps = sl.ShapeLoss(model), arrange(sdm)
        criterion(-4 * maps if heads == 1 else sl.TwoHeadedOutput(-maps, maps), arrange(labels))
        assert criterion.coverage()["whole"] == 1
        results.append([criterion.terms[n].item() for n in sl.ShapeFeatureLoss(model).names])
    assert min(results[0]) > 0
    np.testing.assert_allclose(*results, atol=0.02, rtol=0.03)


@pytest.mark.parametrize("loss", [sl.BoundaryLoss, sl.HausdorffLoss])
def test_an_empty_volume_of_one_slice_costs_what_the_slice_does(loss, device):
    logits, labels = torch.randn(1, 2, 9, 9, device=device), torch.zeros(1, 9, 9, device=device)
    torch.testing.assert_close(loss()(logits[:, :, None], labels[:, None]), loss()(logits, labels))


def test_a_model_of_a_pair_as_one_shape_stays_whole_at_any_zoom(device):
    pairs = torch.cat([kidney_masks(2, range(8), max_angle=5, max_shift=2)] * 2, 3)
    options = {"instances": 1, "pose": "moments", "modes": 2, "cells": 900, "progress": False}
    criterion = sl.ShapeLoss(sl.fit_shape_model(pairs, spacing=SPACING[2], **options))
    criterion(pairs.float().to(device), pairs.to(device), spacing=np.multiply(SPACING[2], 1.4))
    assert criterion.coverage()["whole"] == 1


@pytest.mark.parametrize("keys", [(2, 1), (6, (1, 2))])
def test_maps_belong_to_the_models_by_position(model_2d, keys, device):
    target, sdm = (distances(kidney_masks(2, s, device)) for s in ([100, 101], [102, 103]))
    alone = sl.ShapeFeatureLoss(model_2d).terms(sdm, target)
    together = sl.ShapeFeatureLoss(dict.fromkeys(keys, model_2d))
    found = together.terms(sdm.transpose(0, 1), target.transpose(0, 1))
    torch.testing.assert_close(found.view_as(alone), alone, atol=1e-3, rtol=1e-3)
