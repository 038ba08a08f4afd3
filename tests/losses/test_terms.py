"""Each term against its formula in oracles.py, which shares no code with it."""

import numpy as np
import oracles
import pytest
import torch
from phantoms import SHAPE, SPACING, distances, fit_kidneys, kidney_masks, with_modes
from scipy import ndimage, special

import shapeloss as sl
from shapeloss.losses.softmax_odds import one_against_rest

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
    def oracle(p, y, valid, spacing):
        reach = options.get("reach", 10)
        return oracles.surface_cross_entropy(p, y, valid, spacing, reach) / valid.sum()

    assert case.value(sl.SurfaceCrossEntropyLoss, **options) == case.expect(oracle)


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


@pytest.mark.parametrize("term", [sl.BoundaryLoss, sl.HausdorffLoss, sl.SurfaceCrossEntropyLoss])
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
    expected, found = (wide[:, 1:] - torch.stack(others, 1)).float(), one_against_rest(logits)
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
    total = oracles.surface_cross_entropy(p, y, y | True, spacing, model.reach)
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


def pose_of(model, masks):
    """By `encode`, which for a model without an STN starts from nearly the same moments."""
    return [part[0].cpu().numpy() for part in model.encode(distances(masks)).pose]


@pytest.mark.parametrize("pose", ["moments", "none"])
def test_linear_modes(dims, organ, pose):
    model, (logits, labels, p, y) = fit_kidneys(dims, 8, pose=pose, modes=4, cells=3000), organ
    rotation, translation, scale = pose_of(model, labels)
    if pose == "moments":  # encode settles only the flip, and any multiple of 15° about an axis
        volume, translation, covariance = oracles.moments(y, SPACING[dims])
        axes, scale = np.linalg.eigh(covariance)[1], (volume / model.frame.volume) ** (1 / dims)
        sines, relative = np.sin(np.radians(np.arange(-90, 91, 15))), axes.T @ rotation
        rotation = axes @ sines[np.abs(relative[..., None] - sines).argmin(2)]
    expected = oracles.linear_modes(
        (p - y)[None], SPACING[dims], model, (rotation, translation, scale)
    )
    found = values_of(sl.LinearModeLoss(model), logits, labels)
    np.testing.assert_allclose(found, np.abs(expected), atol=0.005 * np.abs(expected).max())


def test_linear_modes_are_the_first_order_of_the_true_coefficients(device):
    upright = {"max_angle": 0, "max_shift": 0, "shape": (130, 110), "spacing": (1, 1)}
    masks = kidney_masks(2, range(30), **upright)
    model = sl.fit_shape_model(masks, pose="none", modes=3, progress=False)
    truth = sl.signed_distance(masks[:8].to(device))
    moved = truth.roll((1, 1), (2, 3)) - 0.5
    change = model.encode(moved).coefficients - model.encode(truth).coefficients
    expected = (change / model.basis.deviations.to(device)).abs().cpu().numpy()
    pairs = zip(moved.split(1), truth.split(1), strict=True)
    found = [values_of(sl.LinearModeLoss(model), -4 * sdm, true < 0) for sdm, true in pairs]
    assert np.linalg.norm(found - expected) < 0.35 * np.linalg.norm(expected)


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
    p, y = logits.softmax(1)[0, 1:].cpu().numpy(), (labels[0] == labels.new([1, 2]).view(2, 1, 1))
    pose, y = pose_of(joint_model, y[None]), y.cpu().numpy()
    criterion = with_modes(joint_model)
    criterion(logits, labels)
    assert criterion.coverage()["whole"] == 1

    def found(*names):
        return [criterion.terms[name].item() for name in names]

    moved = oracles.moment_pose(p.sum(0), y.any(0), SPACING[2], joint_model.frame.radius)
    names = ("translation_0", "translation_1", "rotation", "scale")
    np.testing.assert_allclose(found(*names), np.abs(moved), atol=1e-4)
    modes = np.abs(oracles.linear_modes(p - y, SPACING[2], joint_model, pose))
    np.testing.assert_allclose(
        found(*(f"mode_{n}" for n in range(4))), modes, atol=0.06 * modes.max()
    )
    voxels = [
        oracles.surface_cross_entropy(*pair, y[0] | True, SPACING[2], joint_model.reach)
        for pair in zip(p, y, strict=True)
    ]
    voxels = np.multiply(voxels, np.prod(SPACING[2]) / joint_model.frame.volume)
    np.testing.assert_allclose(found("1/voxels", "2/voxels"), voxels, rtol=1e-3)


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
        criterion, maps = with_modes(model), arrange(sdm)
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
    criterion = with_modes(sl.fit_shape_model(pairs, spacing=SPACING[2], **options))
    criterion(pairs.float().to(device), pairs.to(device), spacing=np.multiply(SPACING[2], 1.4))
    assert criterion.coverage()["whole"] == 1


@pytest.mark.parametrize("keys", [(2, 1), (6, (1, 2))])
def test_maps_belong_to_the_models_by_position(model_2d, keys, device):
    target, sdm = (distances(kidney_masks(2, s, device)) for s in ([100, 101], [102, 103]))
    alone = sl.ShapeFeatureLoss(model_2d).terms(sdm, target)
    together = sl.ShapeFeatureLoss(dict.fromkeys(keys, model_2d))
    found = together.terms(sdm.transpose(0, 1), target.transpose(0, 1))
    torch.testing.assert_close(found.view_as(alone), alone, atol=1e-3, rtol=1e-3)
