import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d
from scipy.special import softmax, xlogy

import shapeloss as sl
from shapeloss.losses.amplified import (
    AmplifiedCrossEntropyLoss,
    AmplifiedMSELoss,
    amplified_cross_entropy,
    amplified_mse,
)

each_function = pytest.mark.parametrize("loss", [amplified_cross_entropy, amplified_mse])
each_module = pytest.mark.parametrize("module", [AmplifiedCrossEntropyLoss, AmplifiedMSELoss])


def random_case(device, channels=2, size=(5, 16), soft=False):
    logits = 2 * torch.randn(3, channels, *size, device=device)
    if soft:
        scores = torch.randn_like(logits)
        return logits, scores.sigmoid() if channels == 1 else scores.softmax(1)
    return logits, torch.randint(max(channels, 2), (3, *size), device=device)


def as_distributions(logits, target):
    """NumPy probabilities `(B, classes, *S)` of the prediction and of the target."""
    z, y = logits.cpu().double().numpy(), target.cpu().numpy()
    if z.shape[1] == 1:
        z = np.concatenate([0 * z, z], 1)
    if y.ndim < z.ndim:
        y = np.moveaxis(np.eye(z.shape[1])[y], -1, 1)
    return softmax(z, 1), np.concatenate([1 - y, y], 1) if y.shape[1] == 1 else y


def equation_3(width, peak):
    v = np.ones(width)
    v[width // 4 : 3 * width // 4] = peak
    return gaussian_filter1d(v, width / 16, mode="nearest")


@pytest.mark.parametrize("channels", [1, 2, 4])
@pytest.mark.parametrize("size", [(5, 32), (3, 4, 16)])
@pytest.mark.parametrize("soft", [False, True])
class TestEquation4:
    def test_cross_entropy_up_to_its_constant(self, device, channels, size, soft):
        logits, target = random_case(device, channels, size, soft)
        p, y = as_distributions(logits, target)
        w = equation_3(size[-1], 8)
        literal = -xlogy(y, p).sum(1).mean() - 8 * xlogy(w * y, w * p).sum(1).mean()
        value = AmplifiedCrossEntropyLoss.paper()(logits, target).item()
        assert value == pytest.approx(literal + 8 * xlogy(w, w).mean(), rel=1e-5)

    def test_squared_error(self, device, channels, size, soft):
        logits, target = random_case(device, channels, size, soft)
        p, y = as_distributions(logits, target)
        w = equation_3(size[-1], 32)
        literal = ((y - p) ** 2).mean() + ((w * y - w * p) ** 2).mean()
        assert AmplifiedMSELoss.paper()(logits, target).item() == pytest.approx(literal, rel=1e-5)


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("flat", [{"peak": 1.0}, {"amplified_weight": 0.0, "normalize": False}])
def test_without_a_peak_it_is_torchs_cross_entropy(
    device, channels, reduction, weighted, smoothing, flat
):
    logits, labels = random_case(device, channels)
    labels[0, :2] = -100
    weights = torch.rand(channels, device=device) if weighted else None
    criterion = AmplifiedCrossEntropyLoss(
        class_weights=weights, reduction=reduction, label_smoothing=smoothing, **flat
    )
    expected = F.cross_entropy(
        logits, labels, weights, reduction=reduction, label_smoothing=smoothing
    )
    torch.testing.assert_close(criterion(logits, labels), expected)


def test_one_channel_with_class_weights_is_torchs_pos_weight(device):
    logits, target = random_case(device, channels=1, soft=True)
    ours = amplified_cross_entropy(logits, target, peak=1, class_weights=[1, 3], reduction="sum")
    three = torch.tensor(3.0, device=device)
    expected = F.binary_cross_entropy_with_logits(logits, target, pos_weight=three, reduction="sum")
    torch.testing.assert_close(ours, expected)


def test_zero_logits_on_one_channel_cost_ln_2(device):
    logits, labels = torch.zeros(1, 1, 4, 8, device=device), torch.ones(1, 4, 8, device=device)
    assert amplified_cross_entropy(logits, labels).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("shape", [(16,), (5, 1), (5, 16), (3, 5, 16), (3, 1, 5, 16), (3, 1, 16)])
@each_module
def test_every_option_at_once(device, module, channels, one_hot, normalize, shape):
    logits, labels = random_case(device, channels)
    p, y = as_distributions(logits, labels)
    rng = np.random.default_rng(0)
    weight_map, by_class = rng.uniform(0, 4, shape), rng.uniform(0.5, 2, y.shape[1])
    kept = rng.random(labels.shape) < 0.7
    counts = by_class[labels.cpu().numpy()] * kept
    w = weight_map[:, 0] if len(shape) == 4 else weight_map
    if module is AmplifiedMSELoss:
        errors, weights = ((p - y) ** 2).mean(1), 0.5 + 2 * w**2
    else:
        errors, weights = -xlogy(y, p).sum(1), 0.5 + 2 * w
    expected = (
        (errors * weights * counts).sum() / counts.sum() / (weights.mean() if normalize else 1)
    )

    target = torch.tensor(y[:, -channels:]).float().to(device) if one_hot else labels[:, None]
    criterion = module(
        weight_map,
        base_weight=0.5,
        amplified_weight=2,
        class_weights=by_class,
        normalize=normalize,
        ignore_index=255,
    )
    value = criterion(logits, target.masked_fill(torch.tensor(~kept[:, None], device=device), 255))
    assert value.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("criterion", "ratio"),
    [
        (AmplifiedCrossEntropyLoss(reduction="none"), 65 / 9),
        (AmplifiedMSELoss(reduction="none"), 7),
        (AmplifiedMSELoss.paper(reduction="none"), 1025 / 2),
    ],
)
def test_how_far_the_centre_outweighs_the_edge(device, criterion, ratio):
    for width in (512, 97):
        logits = torch.zeros(1, 2, 1, width, device=device)
        errors = criterion(logits, torch.ones(1, 1, width, device=device)).flatten()
        assert (errors[width // 2] / errors[0]).item() == pytest.approx(ratio, rel=0.01)


@each_module
def test_a_map_per_call_replaces_the_modules_for_that_call(device, module):
    case, first, second = random_case(device), 5 * torch.rand(16), 5 * torch.rand(5, 16)
    plain = functools.partial(module, normalize=False)
    criterion = plain(first)
    assert criterion(*case, weight_map=second) == plain(second)(*case)
    assert criterion(*case) == plain()(*case, weight_map=first) != plain(second)(*case)


@each_module
@pytest.mark.parametrize("own_map", [False, True])
@pytest.mark.parametrize("columns", [slice(0, 32), slice(112, 144)], ids=["edge", "centre"])
def test_a_crop_gets_the_gradient_that_it_has_in_the_whole_scan(device, module, own_map, columns):
    logits, labels = random_case(device, size=(5, 256))
    whole = 5 * torch.rand(256) if own_map else sl.band_weight_map(256, peak=module().peak)
    criterion = module(whole if own_map else None, reduction="sum")
    expected = torch.autograd.grad(criterion(logits.requires_grad_(), labels), logits)[0]
    value = criterion(logits[:1, ..., columns], labels[:1, :, columns], weight_map=whole[columns])
    found = torch.autograd.grad(value, logits)[0]
    crop = (0, ..., columns)
    torch.testing.assert_close(found[crop], expected[crop], rtol=1e-3, atol=1e-5)


@each_module
@pytest.mark.parametrize("source", ["constructor", "call", "call of a composite"])
def test_the_map_holds_at_every_depth(device, module, source):
    weight_map = torch.zeros(8, 16)
    weight_map[:4, :4] = 1
    loss = module(weight_map if source == "constructor" else None, base_weight=0)
    if source == "call of a composite":
        loss = sl.CompositeLoss({"again": module(base_weight=0)}, base=loss)
    outputs = [
        torch.randn(3, 2, 8 // n, 16 // n, device=device).requires_grad_() for n in (1, 2, 4)
    ]
    options = {} if source == "constructor" else {"weight_map": weight_map}
    sl.DeepSupervision(loss)(outputs, random_case(device, size=(8, 16))[1], **options).backward()
    for output, n in zip(outputs, (1, 2, 4), strict=True):
        assert torch.equal(output.grad.any(0).any(0).cpu(), weight_map[::n, ::n].bool())


def test_a_map_that_no_term_would_use_is_refused(device):
    with pytest.raises(ValueError, match="no use for a weight_map"):
        sl.ShapeLoss()(*random_case(device), weight_map=torch.ones(16))


@each_module
def test_the_band_may_lie_anywhere(device, module):
    case, options = random_case(device), {"peak": 5, "band": (0.1, 0.4), "sigma": 0.05}
    assert module(**options)(*case) == module(sl.band_weight_map(16, **options))(*case)


def test_a_regression_target_points_to_the_loss_that_takes_it():
    with pytest.raises(ValueError, match=r"probabilities.*AugmentedTargetLoss"):
        AmplifiedMSELoss()(torch.randn(1, 1, 4, 4), torch.randn(1, 1, 4, 4))


def test_functions_and_modules_share_their_defaults(device):
    case = random_case(device)
    assert amplified_cross_entropy(*case) == AmplifiedCrossEntropyLoss()(*case)
    assert amplified_mse(*case) == AmplifiedMSELoss()(*case)
    weight_map = 9 * torch.rand(16)
    assert amplified_mse(*case, weight_map=weight_map) == AmplifiedMSELoss(weight_map)(*case)


@each_function
@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("soft", [False, True])
def test_gradients_reach_the_logits_and_the_map(device, loss, channels, soft):
    logits, target = random_case(device, channels, (2, 3), soft)
    inputs = logits.double().requires_grad_(), (1 + logits[0, 0].double().abs()).requires_grad_()
    by_class = [1.0, 2.0, 0.5][: max(channels, 2)]
    assert torch.autograd.gradcheck(
        lambda x, w: loss(x, target, weight_map=w, class_weights=by_class), inputs
    )


@each_function
def test_weights_that_are_all_zero_cost_nothing(device, loss):
    logits, labels = random_case(device)
    value = loss(logits.requires_grad_(), labels, weight_map=np.zeros(16), base_weight=0)
    assert value == 0
    assert (torch.autograd.grad(value, logits)[0] == 0).all()


def test_a_map_made_during_validation_is_copied_and_trains(device):
    with torch.inference_mode():
        weight_map = torch.full((16,), 2.0, device=device)
        criterion = AmplifiedMSELoss(weight_map, class_weights=[1, 2])
        weight_map.zero_()
    logits, labels = random_case(device)
    criterion(logits.requires_grad_(), labels).backward()
    assert (criterion.weight_map == 2).all()
    assert logits.grad.any()


@each_module
def test_compiled_it_follows_a_changing_width(device, module):
    torch.compiler.reset()
    compiled = torch.compile(module(class_weights=[1, 2]), fullgraph=True, backend="aot_eager")
    for width in (16, 24, 50):
        case = random_case(device, size=(5, width))
        torch.testing.assert_close(compiled(*case), module(class_weights=[1, 2])(*case))


def test_compiled_it_reports_a_bad_map_later(device):
    torch.compiler.reset()
    criterion, weight_map = AmplifiedMSELoss(), torch.full((16,), -3.0, device=device)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert compiled(*random_case(device), weight_map=weight_map).isnan()
    with pytest.raises(ValueError, match="-3"):
        criterion.check()


@each_module
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_map": [1, -2]}, "-2"),
        ({"weight_map": [1, math.nan]}, "nan"),
        ({"weight_map": np.ones(5)}, r"but has \(5,\)"),
        ({"weight_map": np.ones((2, 5, 16))}, "per sample"),
        ({"weight_map": np.ones((3, 2, 5, 16))}, "per sample"),
        ({"class_weights": [1, 2, 3]}, "must hold 2 numbers"),
        ({"class_weights": [1, math.inf]}, "inf"),
        ({"base_weight": -1}, "base_weight"),
        ({"base_weight": 0, "amplified_weight": 0}, "not both 0"),
        ({"peak": math.nan}, "peak"),
        ({"band": (0.7, 0.2)}, "rising"),
        ({"sigma": 8}, "fraction"),
        ({"reduction": "average"}, "average"),
    ],
)
def test_bad_options_are_named(device, module, options, message):
    with pytest.raises(ValueError, match=message):
        module(**options)(*random_case(device))


@pytest.mark.parametrize("squared", [False, True])
def test_regions_get_the_mean_over_the_channels(squared, device):
    logits, weight_map = torch.randn(2, 3, 4, 5, device=device), torch.rand(5, device=device)
    target, p = (torch.rand_like(logits) > 0.5).float(), logits.sigmoid()
    errors = (p - target) ** 2 if squared else -torch.where(target > 0, p, 1 - p).log()
    by_class = torch.where(target > 0, logits.new_tensor([2, 3, 4]).view(3, 1, 1), 0.5)
    weights = 1 + weight_map**2 if squared else 1 + 8 * weight_map
    options = {"class_weights": [0.5, 2, 3, 4], "normalize": False, "sigmoid": True}
    loss = amplified_mse if squared else amplified_cross_entropy
    torch.testing.assert_close(
        loss(logits, target, weight_map=weight_map, **options),
        (errors * by_class * weights).sum() / by_class.sum(),
    )
