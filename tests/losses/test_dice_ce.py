import pytest
import torch
import torch.nn.functional as F

from shapeloss.losses.dice_ce import DiceCrossEntropyLoss, dice_cross_entropy


def random_case(channels, size, device):
    logits = (3 * torch.randn(3, channels, *size)).to(device).requires_grad_()
    return logits, torch.randint(max(channels, 2), (3, 1, *size), device=device)


def assert_same_with_gradients(ours, theirs, logits):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, theirs)))


@pytest.mark.parametrize("channels", [1, 2, 4])
@pytest.mark.parametrize("size", [(7, 9), (4, 5, 6)])
@pytest.mark.parametrize("kind", ["labels", "soft", "padded"])
def test_equals_monai(device, channels, size, kind):
    monai = pytest.importorskip("monai.losses")
    logits, target = random_case(channels, size, device)
    target[0] = 0
    if kind != "labels":
        target = torch.rand_like(logits) if channels == 1 else torch.randn_like(logits).softmax(1)
    if kind == "padded":
        target[..., :2] = 0
    several = channels > 1
    reference = monai.DiceCELoss(
        include_background=not several,
        to_onehot_y=several and kind == "labels",
        softmax=several,
        sigmoid=not several,
    )
    reference.dice.soft_label = True
    assert_same_with_gradients(
        dice_cross_entropy(logits, target), reference(logits, target.float()), logits
    )


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize("include_background", [False, True])
@pytest.mark.parametrize("class_weights", [None, [0.2, 1.0, 3.0, 0.5]])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_option_equals_monais(
    device, batch_dice, include_background, class_weights, smoothing
):
    monai = pytest.importorskip("monai.losses")
    logits, labels = random_case(4, (5, 6, 7), device)
    shared = {"include_background": include_background, "label_smoothing": smoothing}
    weight = class_weights and torch.tensor(class_weights, device=device)
    reference = monai.DiceCELoss(
        to_onehot_y=True, softmax=True, batch=batch_dice, weight=weight, **shared
    )
    ours = dice_cross_entropy(
        logits, labels, batch_dice=batch_dice, class_weights=class_weights, **shared
    )
    assert_same_with_gradients(ours, reference(logits, labels), logits)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_soft_target_is_the_minimum(channels, device):
    def loss(p):
        logits, target = (
            torch.tensor([1 - x, x], device=device).view(1, 2, 1, 1) for x in (p, 0.3)
        )
        logits = logits.log() if channels == 2 else logits[:, 1:].logit()
        return dice_cross_entropy(logits, target[:, -channels:])

    assert min((n / 100 for n in range(1, 100)), key=loss) == 0.3


def test_an_unlabelled_region_leaves_the_others_alone(device):
    logits, _ = random_case(3, (6, 8), device)
    target = (torch.rand_like(logits) > 0.5).float()
    expected = dice_cross_entropy(logits[:, 1:], target[:, 1:].clone(), sigmoid=True)
    target[:, 0] = -100
    assert_same_with_gradients(dice_cross_entropy(logits, target, sigmoid=True), expected, logits)


def test_it_works_under_torch_func():
    (logits, labels), criterion = random_case(3, (6, 8), "cpu"), DiceCrossEntropyLoss()
    expected = torch.autograd.grad(criterion(logits, labels), logits)[0]
    torch.testing.assert_close(torch.func.grad(criterion)(logits, labels), expected)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_ignoring_is_cropping(device, channels):
    logits, labels = random_case(channels, (6, 8), device)
    labels[0] = labels[..., :3] = -100
    cropped = dice_cross_entropy(logits[1:, ..., 3:], labels[1:, ..., 3:])
    assert_same_with_gradients(dice_cross_entropy(logits, labels), cropped, logits)


def test_one_and_two_channels_agree(device):
    logits, labels = random_case(2, (6, 8), device)
    one_channel = dice_cross_entropy(logits[:, 1:] - logits[:, :1], labels)
    torch.testing.assert_close(one_channel, dice_cross_entropy(logits, labels))


@pytest.mark.parametrize("channels", [2, 3])
def test_a_sure_and_right_prediction_costs_nothing(device, channels):
    _, labels = random_case(channels, (6, 8), device)
    logits = 1e4 * F.one_hot(labels[:, 0], channels).movedim(-1, 1).float()
    assert dice_cross_entropy(logits, labels) == 0


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("ignoring", [False, True])
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_derivatives(device, channels, ignoring, check):
    logits, labels = random_case(channels, (2, 2), device)
    logits = logits.double()
    soft = ((0.1 + 0.8 * torch.rand_like(logits)) / channels).requires_grad_()
    labels[0, 0, 0] = -100 if ignoring else 0
    assert check(lambda x: dice_cross_entropy(x, labels), logits)
    assert check(
        lambda x, y: dice_cross_entropy(x, y.masked_fill(labels < 0, -100)), (logits, soft)
    )


def test_regions_get_the_mean_of_each_channels_own_loss(device):
    logits, _ = random_case(3, (6, 8), device)
    target = (torch.rand_like(logits) > 0.5).float()
    p = logits.sigmoid()
    dice = (2 * (p * target).sum((2, 3)) + 1e-5) / ((p + target).sum((2, 3)) + 1e-5)
    expected = 1 - dice.mean() + F.binary_cross_entropy_with_logits(logits, target)
    assert_same_with_gradients(dice_cross_entropy(logits, target, sigmoid=True), expected, logits)
