"""`ShapeLoss` in any training loop: the ramp, the calibration, validation, logging and resuming."""

import copy
import io

import pytest
import torch
from phantoms import distances, kidney_masks

import shapeloss as sl


@pytest.fixture
def batches(device):
    """Four pairs of logits and labels."""
    logits = -distances(kidney_masks(2, range(110, 114), device))
    return list(
        zip(logits.split(1), kidney_masks(2, range(100, 104), device).split(1), strict=True)
    )


def test_the_shape_terms_fade_in_over_the_ramp(model_2d, batches):
    criterion, shares = sl.ShapeLoss(model_2d, ramp_steps=4, calibration=None), []
    for _ in range(6):
        value, terms = criterion(*batches[0]), criterion.terms
        shares.append(((value - terms["base"]) / (terms["total"] - terms["base"])).item())
    assert shares == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1], abs=1e-3)


def test_the_weights_adapt_with_no_optimiser(model_2d, batches):
    criterion = sl.ShapeLoss(model_2d)
    criterion(*batches[0])
    assert not list(criterion.parameters())
    for name in sl.ShapeFeatureLoss(model_2d).names:
        variance = 1 / criterion.term_weights[name]
        torch.testing.assert_close(variance, criterion.terms[name] + criterion.weighting.floor)


def test_the_learnable_form_says_when_it_is_left_out_of_the_optimiser(
    model_2d, batches, monkeypatch
):
    monkeypatch.setattr("shapeloss.losses.uncertainty._PATIENCE", 2)
    criterion, (logits, labels) = sl.ShapeLoss.paper(model_2d), batches[0]
    criterion(sl.TwoHeadedOutput(logits, -logits), labels).backward()
    with pytest.warns(UserWarning, match="optimiser"):
        criterion(sl.TwoHeadedOutput(logits, -logits), labels)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, None])
def test_validation_moves_nothing_even_if_eval_is_forgotten(model_2d, batches, context):
    criterion = sl.ShapeLoss(model_2d)
    criterion(*batches[0])
    before, logged = copy.deepcopy(criterion.state_dict()), criterion.terms
    with (context or torch.enable_grad)():
        criterion.train(context is not None)(*batches[1])
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)
    assert criterion.terms["total"] != logged["total"]


def test_the_logged_terms_are_detached_and_free_of_ramp_and_calibration(model_2d, batches):
    young, old = sl.ShapeLoss(model_2d), sl.ShapeLoss(model_2d, ramp_steps=0)
    for batch in batches:
        old(*batch)
    logits, labels = batches[0]
    assert young(logits.requires_grad_(), labels) != old(logits, labels)
    assert list(young.terms) == ["total", "base", *young.names]
    torch.testing.assert_close(young.terms, old.terms)
    assert not any(t.requires_grad for t in (*young.terms.values(), *young.term_weights.values()))
    torch.testing.assert_close(young.terms["base"], sl.DiceCrossEntropyLoss()(logits, labels))


@pytest.mark.parametrize("calibration", ["running", "learnable"])
def test_gradients_accumulate_over_calls_before_one_backward(model_2d, batches, calibration):
    gain = torch.ones((), device=batches[0][0].device, requires_grad=True)
    early, late = (sl.ShapeLoss(model_2d, calibration=calibration, ramp_steps=3) for _ in range(2))
    each = sum(torch.autograd.grad(early(gain * x, y), gain)[0] for x, y in batches)
    (once,) = torch.autograd.grad(sum(late(gain * x, y) for x, y in batches), gain)
    torch.testing.assert_close(once, each)


@pytest.mark.parametrize("calibration", ["running", "learnable"])
def test_a_resumed_run_equals_an_unbroken_one(model_2d, batches, calibration, device):
    def start():
        net = torch.nn.Conv2d(1, 2, 1).to(device)
        criterion = sl.ShapeLoss(model_2d, calibration=calibration, ramp_steps=6)
        return net, criterion, torch.optim.Adam([*net.parameters(), *criterion.parameters()], 0.05)

    def run(net, criterion, optimizer):
        for image, labels in batches:
            optimizer.zero_grad()
            criterion(sl.TwoHeadedOutput(*net(image).split(1, 1)), labels).backward()
            optimizer.step()
        return net.state_dict(), criterion.state_dict(), criterion.coverage()

    unbroken, resumed, file = start(), start(), io.BytesIO()
    run(*unbroken)
    torch.save([part.state_dict() for part in unbroken], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    exactly = {"rtol": 0, "atol": 0} if device.type == "cpu" else {}
    torch.testing.assert_close(run(*resumed), run(*unbroken), **exactly)


def test_a_diverged_step_shows_and_leaves_the_weights_usable(model_2d, batches):
    criterion, (logits, labels) = sl.ShapeLoss(model_2d), batches[0]
    assert criterion(sl.TwoHeadedOutput(logits, logits * torch.nan), labels).isnan()
    assert criterion(sl.TwoHeadedOutput(logits, -logits), labels).isfinite()
