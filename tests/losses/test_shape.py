"""`ShapeLoss` as the paper's criterion, and with any network."""

import copy

import numpy as np
import oracles
import pytest
import torch
import torch.nn.functional as F
from phantoms import SHAPE, SPACING, dice, distances, fit_kidneys, kidney_masks, turn

import shapeloss as sl
from shapeloss.demo.unet import UNet

FEATURES = {"pose": 1.0, "modes": 1.0}
each_route = pytest.mark.parametrize("heads", [1, 2], ids=["one head", "two heads"])


def no_base(logits, labels):
    return 0 * logits.mean()


def features_alone(model, **options):
    plain = {"base": no_base, "weights": FEATURES, "calibration": None, "ramp_steps": 0}
    return sl.ShapeLoss(model, **plain | options)


def output_of(sdm, heads):
    """What a network that sees the map `sdm` would return."""
    return -sdm if heads == 1 else sl.TwoHeadedOutput(-sdm, sdm)


def literal_dice_ce(logits, masks):
    p = logits.sigmoid()
    soft_dice = 2 * (p * masks).sum() / (p.sum() + masks.sum())
    return (F.binary_cross_entropy_with_logits(logits, masks.float()) + 1 - soft_dice).item()


@pytest.fixture(scope="module")
def aligned_model():
    return fit_kidneys(2, 12, pose="none", modes=3, cells=900)


@pytest.fixture
def case(device):
    """A predicted map, and the labels of another kidney."""
    return distances(kidney_masks(2, [101], device)), kidney_masks(2, [100], device)


@pytest.mark.parametrize(("norm", "power"), [("l1", 1), ("l2", 2)])
@pytest.mark.parametrize("table", [2, 3])
def test_the_rows_with_sdm_regression(table, norm, power, model_2d, aligned_model, case):
    model, (sdm, labels) = model_2d if table == 2 else aligned_model, case
    options = {"weights": {"sdm": 0.7}, "norm": norm, "calibration": None, "ramp_steps": 0}
    value = sl.ShapeLoss(model, **options)(output_of(sdm, 2), labels)
    error = (sdm - distances(labels).clamp(-model.reach, model.reach)) / model.frame.truncation
    expected = literal_dice_ce(-sdm, labels) + 0.7 * (error.abs() ** power).mean().item()
    assert value.item() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("calibration", [None, "learnable", "running"])
@pytest.mark.parametrize("table", [2, 3])
def test_the_rows_with_shape_features(table, calibration, model_2d, aligned_model, case):
    model, (sdm, labels) = model_2d if table == 2 else aligned_model, case
    weights = {"pose": 0.3, "modes": 0.6}
    options = {"weights": weights, "calibration": calibration, "ramp_steps": 0, "anchor": 0}
    criterion = sl.ShapeLoss.paper(model, **options)
    if calibration == "learnable":
        torch.nn.init.normal_(*criterion.parameters())
    else:
        assert not list(criterion.parameters())
    value = criterion(output_of(sdm, 2), labels)

    features = sl.ShapeFeatureLoss(model)
    assert criterion.names == features.names
    L = features.terms(sdm, distances(labels))[0].cpu().numpy()
    variances = 1 / torch.stack(list(criterion.term_weights.values())).cpu().numpy()
    shares = np.array([0.3 / 4] * 4 + [0.6 / 6] * 6 if table == 2 else [0.6 / 3] * 3)
    base = literal_dice_ce(-sdm, labels)
    assert value.item() == pytest.approx(
        base + shares @ (L / variances + np.log(variances)), abs=0.01
    )
    assert criterion.terms["total"].item() == pytest.approx(base + shares @ L, abs=0.01)
    np.testing.assert_allclose(
        [criterion.terms[name].item() for name in features.names], L, atol=0.01
    )
    assert (calibration is None) == (variances == 1).all()


def test_the_published_form_has_the_features_alone_and_learnable_variances(model_3d):
    criterion = sl.ShapeLoss.paper(model_3d)
    assert criterion.names == sl.ShapeFeatureLoss(model_3d).names
    assert [parameter.shape for parameter in criterion.parameters()] == [(7 + 6,)]


@each_route
def test_a_perfect_prediction_has_no_pose_or_mode_error(model, dims, heads, device):
    labels = kidney_masks(dims, [100, 101], device, max_angle=180)
    output = sl.TwoHeadedOutput(60.0 * labels - 30, distances(labels))
    assert features_alone(model)(output if heads == 2 else output.logits, labels) < 0.01


@each_route
def test_gradcheck_where_the_gradient_is_the_derivative(model, dims, heads):
    labels, sdm = kidney_masks(dims, [100]), distances(kidney_masks(dims, [101])).double()
    # With one head, the features' gradient goes straight through a step function.
    model = copy.deepcopy(model) if heads == 2 else None
    criterion = sl.ShapeLoss(model, align="own", ramp_steps=0).eval()
    directions = torch.randn(3, *sdm.shape, dtype=torch.float64) + 0.3

    def loss(steps):
        return criterion(output_of(sdm + torch.tensordot(steps, directions, 1), heads), labels)

    steps = torch.full((3,), 0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(loss, steps, eps=1e-7, atol=1e-7)


def faulty(dims, fault, device):
    """The mask of a wrong prediction, and the truth."""
    right = {"rotation": np.eye(dims), "translation": np.zeros(dims), "scale": 1.0}
    right["coefficients"] = np.array([0, 0, 0, -2])
    change = {
        "shifted": {"translation": [6, -5, 4][:dims]},
        "turned": {"rotation": turn(dims, 20, (0, 1, 3))},
        "shrunken": {"scale": 0.85},
        "dented": {"coefficients": [0, 0, 0, 5]},
    }.get(fault, {})
    wrong, truth = (kidney_masks(dims, [0], device, **o) for o in (right | change, right))
    if fault == "stray blob":
        wrong[(..., *[slice(2, 7)] * dims)] = True
    return wrong, truth


def size_of(fault, mask, truth):
    """How far `mask` has this fault, measured in NumPy."""
    mask, truth = (m[0, 0].cpu().numpy() for m in (mask, truth))
    found, wanted = (np.argwhere(m) * SPACING[m.ndim] for m in (mask, truth))
    if fault == "shifted":
        return np.linalg.norm(found.mean(0) - wanted.mean(0))
    if fault == "turned":
        first, second = (np.linalg.eigh(np.cov(p.T))[1][:, -1] for p in (found, wanted))
        return np.arccos(min(abs(first @ second), 1))
    if fault == "shrunken":
        return abs(len(found) - len(wanted))
    return (truth & ~mask if fault == "dented" else mask & ~truth).sum()


@pytest.mark.parametrize("fault", ["shifted", "turned", "shrunken", "dented", "stray blob"])
def test_descent_on_pose_and_modes_alone_corrects(model, dims, fault, device):
    # A dozen features cannot pin down every voxel, so the logits change smoothly, as a network's
    # do. Modes count in smaller units than the pose, and would drown it at an equal weight.
    wrong, truth = faulty(dims, fault, device)
    criterion = features_alone(model, weights={"pose": 1.0, "modes": 0.03})
    knots, mode = ((12, 12), "bilinear") if dims == 2 else ((8, 8, 8), "trilinear")
    field, velocity = torch.zeros(1, 1, *knots, device=device, requires_grad=True), 0
    start = -2 * distances(wrong)
    for step in range(50):
        logits = start + F.interpolate(field, SHAPE[dims], mode=mode, align_corners=True)
        velocity = 0.9 * velocity + torch.autograd.grad(criterion(logits, truth), field)[0]
        field.data -= 2 * (1 - step / 50) * velocity / velocity.abs().max()
    # The features are those of a thresholded mask, so they cannot get as near to 0 as soft sums.
    assert criterion(logits, truth) < 0.5 * criterion(start, truth)
    left = ((logits > 0) != truth).sum() / (wrong != truth).sum()
    assert left < (0.1 if fault == "stray blob" else 0.7)
    assert size_of(fault, logits > 0, truth) < 0.3 * size_of(fault, wrong, truth)


def test_the_base_gets_the_logits_and_labels_as_they_were_passed(model_2d, case):
    logits, labels, seen = -case[0].half(), case[1][:, 0].to(torch.int16), []

    def base(*arguments):
        seen.extend(arguments)
        return torch.tensor(5.0, device=logits.device)

    output = sl.TwoHeadedOutput(logits, case[0])
    value = features_alone(model_2d, base=base)(output, labels)
    assert seen[0] is logits
    assert seen[1] is labels
    torch.testing.assert_close(value, 5 + features_alone(model_2d)(output, labels))


@each_route
def test_each_structure_is_judged_by_its_own_model(model_2d, aligned_model, heads, device):
    whole = kidney_masks(2, [100], device)
    inner = kidney_masks(2, [100], device, scale=0.6) & whole
    labels = whole.long() + inner
    logits = torch.randn(1, 3, *SHAPE[2]).to(device)
    maps = distances(kidney_masks(2, [101, 102], device)).transpose(0, 1)

    def output(logits, maps):
        return logits if heads == 1 else sl.TwoHeadedOutput(logits, maps)

    criterion = sl.ShapeLoss({(2, 1): model_2d, 2: aligned_model})
    criterion(output(logits, maps), labels)
    assert criterion.coverage()["1+2/whole"] == criterion.coverage()["2/whole"] == 1
    p = logits.softmax(1)
    for prefix, model, mask, probability, sdm in [
        ("1+2/", model_2d, whole, 1 - p[:, :1], maps[:, :1]),
        ("2/", aligned_model, inner, p[:, 2:], maps[:, 1:]),
    ]:
        alone = sl.ShapeLoss(model)
        alone(output(probability.logit(), sdm), mask)
        assert alone.terms["mode_0"] > 0
        for name in sl.ShapeFeatureLoss(model).names:
            torch.testing.assert_close(
                criterion.terms[prefix + name], alone.terms[name], rtol=1e-3, atol=1e-4
            )


@pytest.mark.parametrize(
    ("heads", "make"),
    [
        (1, lambda p: torch.optim.Adam(p, 0.01)),
        (2, lambda p: torch.optim.SGD(p, 0.01, momentum=0.99, nesterov=True, weight_decay=3e-5)),
    ],
    ids=["one head, Adam", "two heads, nnU-Net's SGD"],
)
def test_a_short_training_learns(model_2d, heads, make, device):
    labels = kidney_masks(2, range(100, 124), device, max_angle=180)
    images = labels + 0.7 * torch.randn(labels.shape).to(device)
    net = UNet(2, widths=(8, 16)).to(device)
    net = net if heads == 1 else sl.WithDistanceHead(net, model_2d)
    criterion, optimizer = sl.ShapeLoss(model_2d, ramp_steps=20), make(net.parameters())
    for step in range(60):
        rows = slice(step % 10 * 2, step % 10 * 2 + 2)
        optimizer.zero_grad()
        criterion(net(images[rows]), labels[rows]).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 12)
        optimizer.step()
    predicted = net.eval()(images[20:]).argmax(1, keepdim=True) == 1
    assert dice(predicted, labels[20:]).mean() > 0.85
    assert criterion.term_weights["translation_0"] > 1.5  # the optimiser knew only the network


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"poses": 1}}, "'poses'"),
        ({"weights": {"pose": -1}}, "-1"),
        ({"weights": {"pose": 0}}, "no shape term"),
        ({"norm": "l3"}, "norm"),
        ({"align": "mean"}, "align"),
        ({"anchor": -1}, "anchor"),
        ({"calibration": "fixed"}, "calibration must be"),
        ({"ramp_steps": -1}, "ramp_steps"),
        ({"spacing": (1, 1, 1)}, "2 numbers"),
        ({"spacing": [(1, 1), (1,)]}, "2 numbers"),
        ({"spacing": (1, -1)}, "positive"),
    ],
)
def test_bad_options_are_named(model_2d, options, message):
    with pytest.raises(ValueError, match=message):
        sl.ShapeLoss(model_2d, **options)


def test_bad_models_are_named(model_2d, model_3d, aligned_model):
    for models, message in [
        ({}, "at least one"),
        ({1: model_2d, 2: model_3d}, "mix 2D with 3D"),
        ({0: model_2d}, "from 1 up"),
        ({"kidney": model_2d}, "'kidney'"),
        ({(1, 2): model_2d, (2, 1): model_2d}, "twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            sl.ShapeLoss(models)
    with pytest.raises(ValueError, match="no pose terms"):
        sl.ShapeLoss(aligned_model, weights={"pose": 1})
    with pytest.raises(ValueError, match="needs a shape model"):
        sl.ShapeLoss(weights={"modes": 1})
    with pytest.raises(ValueError, match="no group reads a second head"):
        sl.ShapeLoss(require_head=True)


def test_outputs_that_do_not_suit_the_model_are_named(model_2d, model_3d, case):
    sdm, labels = case
    for criterion, output, message in [
        (sl.ShapeLoss(model_3d), sdm, "model is 3D"),
        (sl.ShapeLoss({2: model_2d}), sdm, "labels from 1 to 1"),
        (sl.ShapeLoss(model_2d), sl.TwoHeadedOutput(sdm, sdm[:, 0]), "one channel per"),
        (sl.ShapeLoss(model_2d, weights={"sdm": 1}), sdm, "WithDistanceHead"),
        (sl.ShapeLoss(model_2d, weights={"voxels": 1, "sdm": 1}), sdm, "WithDistanceHead"),
        (sl.ShapeLoss(model_2d, weights={"pose": 1, "band": 1}), sdm, "WithDistanceHead"),
        (sl.ShapeLoss(model_2d, base=lambda logits, _: logits), sdm, "scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            criterion(output, labels)


def test_on_plain_logits_the_models_shape_counts(model_2d, case):
    radii = model_2d.frame.radius * model_2d.summary.scales
    x = np.linalg.norm(oracles.points(SHAPE[2], SPACING[2]), axis=1).reshape(SHAPE[2])
    balls = sl.fit_shape_model(
        [x < r for r in radii], spacing=SPACING[2], pose="moments", modes=6, progress=False
    )
    logits, gradients = (-case[0]).requires_grad_(), []
    for model in (model_2d, balls):
        criterion = sl.ShapeLoss(model, ramp_steps=0, base=False)
        gradients.append(torch.autograd.grad(criterion(logits, case[1]), logits)[0])
    assert (gradients[0] - gradients[1]).norm() > 0.1 * gradients[0].norm()


def test_labels_without_a_model_get_the_other_terms(model_2d, device):
    labels = torch.cat([kidney_masks(2, [100], device), 2 * kidney_masks(2, [101], device)], 3)
    logits = torch.zeros(1, 3, *labels.shape[2:], device=device).scatter_(1, labels, 20.0)
    criterion, groups = sl.ShapeLoss({1: model_2d}), []
    for shift in (0, 4):
        logits[..., SHAPE[2][1] :] = logits[..., SHAPE[2][1] :].roll(shift, 2)
        criterion(logits, labels)
        groups.append(criterion.terms_by_group)
    assert max(groups[0].values()) < 1e-3 > max(groups[1]["pose"], groups[1]["modes"])
    assert min(groups[1]["voxels"], groups[1]["moments"]) > 0.01


def test_the_anchor_is_a_hinge_on_the_sign_that_the_true_map_does_not_feel(model_2d, case):
    (sdm, labels), frame = case, model_2d.frame
    wrong_side = np.where(labels.cpu(), sdm.cpu(), -sdm.cpu())
    expected = np.maximum(wrong_side + 1, 0).sum() * 5 / frame.truncation / frame.volume
    values = [features_alone(model_2d, anchor=a)(output_of(sdm, 2), labels) for a in (0, 3)]
    assert (values[1] - values[0]).item() == pytest.approx(3 * expected, rel=1e-4)
    composed = sl.CompositeLoss({"features": sl.ShapeFeatureLoss(model_2d)})
    extra = composed(output_of(sdm, 2), labels) - composed.terms["total"]
    assert extra.item() == pytest.approx(expected, rel=1e-4)
    criterion = sl.ShapeLoss.paper(model_2d)
    criterion(output_of(distances(labels), 2), labels)
    assert criterion.terms["anchor"] == 0


@pytest.mark.parametrize("network", ["demo", "basic", "residual"])
def test_the_papers_second_head_learns_the_organ(model_2d, network, device):
    nets = pytest.importorskip("monai.networks.nets")
    labels = kidney_masks(2, range(100, 124), device, shape=(64, 48), scale=0.8)
    images = labels + 0.5 * torch.randn(labels.shape).to(device)
    net = {
        "demo": lambda: UNet(2, widths=(8, 16)),
        "basic": lambda: nets.BasicUNet(2, 1, 2, (4, 4, 4, 4, 4, 8)),
        "residual": lambda: nets.UNet(2, 1, 2, (8, 16), (2,), num_res_units=2),
    }[network]()
    net, criterion = (
        sl.WithDistanceHead(net.to(device), model_2d),
        sl.ShapeLoss.paper(model_2d, ramp_steps=20),
    )
    optimizer = torch.optim.Adam([*net.parameters(), *criterion.to(device).parameters()], 0.01)
    for step in range(80):
        rows = slice(step % 10 * 2, step % 10 * 2 + 2)
        optimizer.zero_grad()
        criterion(net(images[rows]), labels[rows]).backward()
        optimizer.step()
    logits, sdm = net(images[20:])
    first, second = (dice(m, labels[20:]).mean() for m in (logits[:, 1:] > logits[:, :1], sdm < 0))
    assert second > max(first - 0.05, 0.8)
