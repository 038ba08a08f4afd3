import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shapeloss as sl
from shapeloss.losses.amplified import AmplifiedCrossEntropyLoss, AmplifiedMSELoss
from shapeloss.losses.augmented import (
    AugmentedTargetLoss,
    augmented_target_loss,
    probability_cross_entropy,
)

TERMS = [(1.0, F.mse_loss, None), (0.3, nn.L1Loss(), torch.diff), (2, F.mse_loss, torch.sin)]


@pytest.fixture
def pair(device):
    return torch.rand(2, 1, 4, 6, device=device), torch.rand(2, 1, 4, 6, device=device)


def test_equation_1(pair):
    p, y = (tensor.cpu().numpy() for tensor in pair)
    literal = (
        np.mean((p - y) ** 2)
        + 0.3 * np.mean(np.abs(np.diff(p) - np.diff(y)))
        + 2 * np.mean((np.sin(p) - np.sin(y)) ** 2)
    )
    assert AugmentedTargetLoss(iter(TERMS))(*pair).item() == pytest.approx(literal, rel=1e-5)
    assert augmented_target_loss(*pair, TERMS).item() == pytest.approx(literal, rel=1e-5)


def test_equation_4_is_a_case_of_it(pair):
    logits, target = pair
    w = 5 * torch.rand(6, device=logits.device)
    literal = AugmentedTargetLoss([(1, F.mse_loss, None), (1, F.mse_loss, lambda y: w * y)])
    amplified = AmplifiedMSELoss(w, amplified_weight=1, normalize=False)
    torch.testing.assert_close(literal(logits.sigmoid(), target), amplified(logits, target))


def test_gradients(pair):
    inputs = [tensor.double().requires_grad_() for tensor in pair]
    assert torch.autograd.gradcheck(AugmentedTargetLoss(TERMS), inputs)


def test_a_target_without_a_channel_axis_does_not_broadcast(pair):
    criterion = AugmentedTargetLoss(TERMS)
    assert criterion(pair[0], pair[1][:, 0]) == criterion(*pair)


def test_modules_among_the_terms_train_are_saved_and_keep_their_precision(pair):
    transform = nn.Conv2d(1, 2, 3, bias=False)
    criterion = AugmentedTargetLoss([(1, nn.MSELoss(), transform)]).half()
    prediction = pair[0].bfloat16()
    with torch.autocast(prediction.device.type, dtype=torch.bfloat16):
        value = criterion(prediction, pair[1])
    value.backward()
    assert transform.weight.grad.any()
    assert list(criterion.state_dict()) == ["terms.0.transform.weight"]
    assert value == F.mse_loss(transform(prediction.float()), transform(pair[1]))


def test_copies_and_compiles(pair):
    torch.compiler.reset()
    criterion = AugmentedTargetLoss(TERMS)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion)), compiled):
        torch.testing.assert_close(twin(*pair), criterion(*pair))


def test_check_reaches_the_terms(pair):
    torch.compiler.reset()
    criterion = AugmentedTargetLoss([(1, AmplifiedCrossEntropyLoss(), None)])
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    assert compiled(pair[0], torch.full_like(pair[1], 9)).isnan()
    with pytest.raises(ValueError, match="holds 9"):
        criterion.check()


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([(1, F.mse_loss)], TypeError, "Term 0"),
        ([TERMS[0], (F.mse_loss, 1, None)], TypeError, "Term 1"),
        ([(-1, F.mse_loss, None)], ValueError, "not -1"),
        ([TERMS[0], (1, nn.MSELoss(reduction="none"), None)], ValueError, "same reduction"),
    ],
)
def test_bad_terms_are_named(pair, terms, error, message):
    with pytest.raises(error, match=message):
        AugmentedTargetLoss(terms)(*pair)


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_with_an_activation_it_states_equation_4_with_cross_entropy(channels, device):
    logits = torch.randn(2, channels, 4, 16, device=device, requires_grad=True)
    labels = torch.randint(max(channels, 2), (2, 4, 16), device=device)
    w, ce = sl.band_weight_map(16, device=device), probability_cross_entropy
    literal = AugmentedTargetLoss([(1, ce, None), (8, ce, lambda y: w * y)], activation="softmax")
    values = literal(logits, labels), AmplifiedCrossEntropyLoss.paper()(logits, labels)
    torch.testing.assert_close(values[0] + 8 * (w * w.log()).mean(), values[1])
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


def test_with_a_sigmoid_it_composes_and_takes_the_composites_ignore_index(pair):
    logits, target = pair[0].repeat(1, 2, 1, 1), (pair[1] > 0.5).float().repeat(1, 2, 1, 1)
    expected = F.mse_loss(logits.sigmoid()[..., 3:], target[..., 3:]) / 2
    term = AugmentedTargetLoss([(1, F.mse_loss, None)], activation="sigmoid")
    criterion = sl.CompositeLoss({"term": term}, base=sl.DiceCrossEntropyLoss(), ignore_index=9)
    target[..., :3] = 9
    criterion(logits, target)
    torch.testing.assert_close(criterion.terms["term"], expected)


def test_a_second_softmax_and_options_without_an_effect_are_refused():
    for loss in (F.cross_entropy, nn.BCEWithLogitsLoss(), sl.DiceCrossEntropyLoss()):
        with pytest.raises(ValueError, match="probability_cross_entropy"):
            AugmentedTargetLoss([(1, loss, None)], activation="softmax")
    with pytest.raises(ValueError, match="needs an activation"):
        AugmentedTargetLoss(TERMS, ignore_index=255)


def test_without_an_activation_it_regresses_anything_at_every_depth(pair):
    criterion, target = AugmentedTargetLoss(TERMS), 9 * pair[1] - 5
    expected = criterion(pair[0], target) + criterion(pair[0][..., ::2], target[..., 1::2])
    deep = sl.DeepSupervision(criterion, [1, 1])
    torch.testing.assert_close(deep([pair[0], pair[0][..., ::2]], target), expected)
