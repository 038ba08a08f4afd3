"""Eq. 6, against its formula and TorchJD, and in the training loops that break it."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch

from shapeloss import UncertaintyWeighting

each_mode = pytest.mark.parametrize("mode", ["learnable", "running"])
TERMS = (0.01, 0.5, 4.0)


@pytest.fixture
def terms(device):
    return torch.tensor(TERMS, device=device)


def train(weighting, terms, steps, optimizer=None):
    """Step a learnable weighting, by default under Adam, or merely call a running one."""
    if optimizer is None and weighting.mode == "learnable":
        optimizer = torch.optim.Adam(weighting.parameters(), lr=0.1)
    for _ in range(steps):
        total = weighting(terms)
        if optimizer is not None:
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
    return weighting


@each_mode
def test_it_is_equation_6(mode, terms):
    weighting = train(UncertaintyWeighting(3, mode=mode), terms, 5).eval()
    variances, L = 1 / weighting.weights.cpu().numpy(), np.array([0.3, 2.0, 0.7])
    assert np.abs(variances - 1).min() > 0.2
    given = torch.tensor(L).to(terms).requires_grad_()
    total = weighting(given)
    assert total.item() == pytest.approx((L / variances + np.log(variances)).sum(), rel=1e-5)
    np.testing.assert_allclose(torch.autograd.grad(total, given)[0].cpu(), 1 / variances, rtol=1e-5)


def test_it_trains_exactly_like_twice_torchjds(terms):
    oracle = pytest.importorskip("torchjd.scalarization").UW(3).to(terms.device)
    weighting = UncertaintyWeighting(3, floor=1e-12)
    optimizer = torch.optim.SGD([*oracle.parameters(), *weighting.parameters()], 0.05, momentum=0.9)
    for _ in range(30):
        noisy = terms * (0.5 + torch.rand_like(terms))
        ours, theirs = weighting(noisy), 2 * oracle(noisy)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        optimizer.zero_grad()
        (ours + theirs).backward()
        optimizer.step()
    torch.testing.assert_close(weighting.weights, (-oracle.log_var).exp(), atol=0, rtol=1e-4)


@each_mode
def test_each_variance_settles_at_its_term(mode, terms):
    weighting = train(UncertaintyWeighting(3, mode=mode), terms, 200)
    torch.testing.assert_close(1 / weighting.weights, terms, atol=0, rtol=0.03)


def test_the_running_mean_is_an_unbiased_exponential_average(device):
    weighting = UncertaintyWeighting(1, mode="running", momentum=0.2, floor=0.01)
    values = np.random.default_rng(0).uniform(1, 9, 12)
    for count, value in enumerate(values, 1):
        weighting(torch.tensor([value]).float().to(device))
        mean = np.average(values[:count], weights=0.8 ** np.arange(count)[::-1])
        assert 1 / weighting.weights.item() == pytest.approx(mean + 0.01, rel=1e-4)
    assert not list(weighting.parameters())


@pytest.mark.parametrize(
    "make",
    [None, lambda p: torch.optim.Adam(p, 0.1), lambda p: torch.optim.SGD(p, 0.01, momentum=0.99)],
    ids=["running", "adam", "sgd"],
)
def test_a_term_at_zero_for_3000_steps_keeps_finite_weights(make, device):
    weighting = UncertaintyWeighting(2, mode="learnable" if make else "running")
    terms = torch.tensor([0.0, 2.0], device=device)
    train(weighting, terms, 3000, make and make(weighting.parameters()))
    np.testing.assert_allclose(weighting.weights.cpu(), [1e4, 0.5], rtol=0.05)
    assert weighting(terms).isfinite()


def lbfgs(module, loss):
    optimizer = torch.optim.LBFGS(module.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    optimizer.step(closure)
    return module


def sharpness_aware(module, loss):
    (parameter,), optimizer = module.parameters(), torch.optim.SGD(module.parameters(), 0.2)
    for _ in range(20):
        ascent = 0.05 * torch.autograd.grad(loss(), parameter)[0].sign()
        parameter.data += ascent
        (parameter.grad,) = torch.autograd.grad(loss(), parameter)
        parameter.data -= ascent
        optimizer.step()
    return module


def averaged_with_decay(module, loss):
    average = torch.optim.swa_utils.AveragedModel(module)
    optimizer = torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        average.update_parameters(module)
    return average.module


@pytest.mark.parametrize("fit", [lbfgs, sharpness_aware, averaged_with_decay])
def test_the_variances_move_as_a_plain_parameter_would(fit, terms):
    ours = UncertaintyWeighting(3, floor=1e-9).to(terms.device)
    plain = torch.nn.ParameterList([torch.zeros_like(terms)])
    expected = fit(plain, lambda: (terms / plain[0].exp() + plain[0]).sum())[0].detach()
    assert expected.abs().min() > 0.3
    torch.testing.assert_close(
        fit(ours, lambda: ours(terms)).weights, (-expected).exp(), rtol=2e-3, atol=0
    )


@each_mode
def test_named_terms_go_by_their_names(mode, terms):
    named = train(
        UncertaintyWeighting(["a", "b", "c"], mode=mode),
        {"c": terms[2], "a": terms[0], "b": terms[1]},
        5,
    )
    counted = train(UncertaintyWeighting(3, mode=mode), terms, 5)
    torch.testing.assert_close(named.weights, counted.weights)
    for weighting in (named, counted):
        with pytest.raises(ValueError, match=r"UncertaintyWeighting\(\['a', 'x'\]\)"):
            weighting({"a": terms[0], "x": terms[1]})
    with pytest.raises(RuntimeError, match="Build the loss as it was"):
        UncertaintyWeighting(["c", "b", "a"], mode=mode).load_state_dict(named.state_dict())


def test_each_entry_of_a_list_is_one_term(device):
    weighting = UncertaintyWeighting(2, mode="running")
    weighting([torch.tensor([1.0, 3.0], device=device), torch.tensor([10.0, 30.0], device=device)])
    np.testing.assert_allclose(1 / weighting.weights.cpu(), [2, 20], rtol=1e-3)


def test_left_out_of_the_optimiser_it_says_so(terms):
    with pytest.warns(UserWarning, match="no optimiser updates them"):
        train(UncertaintyWeighting(3), terms, 102, torch.optim.SGD([torch.zeros(1)]))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_in_the_optimiser_it_is_silent(options, set_to_none, terms):
    weighting = UncertaintyWeighting(3).to(terms.device)
    optimizer = torch.optim.Adam(weighting.parameters(), **options)
    with warnings.catch_warnings(action="error"):
        for _ in range(102):
            total = weighting(terms)
            optimizer.zero_grad(set_to_none)
            total.backward()
            optimizer.step()
    assert weighting.weights[0] > 1.1


def test_accumulated_calls_equal_one_large_batch(device):
    batch = torch.rand(4, 3).to(device)
    whole, pieces = UncertaintyWeighting(3), UncertaintyWeighting(3)
    optimizer = torch.optim.SGD([*whole.parameters(), *pieces.parameters()], 0.3)
    for _ in range(3):
        optimizer.zero_grad()
        (whole(batch) + sum(pieces(row) for row in batch) / 4).backward()
        optimizer.step()
    torch.testing.assert_close(pieces.weights, whole.weights)


@each_mode
def test_an_unused_term_drops_out_with_its_logarithm(mode, terms):
    weighting = train(UncertaintyWeighting(3, mode=mode), terms, 5).eval()
    before = weighting.weights
    batch = torch.stack([terms, 3 * terms])
    used = torch.tensor([[True, True, False], [True, False, False]], device=terms.device)
    expected = 2 * terms[0] * before[0] + terms[1] * before[1] - before[:2].log().sum()
    torch.testing.assert_close(weighting(batch, used), expected)
    total = weighting.train()(batch, used)
    if mode == "learnable":
        assert torch.autograd.grad(total, weighting.log_variances)[0][2] == 0
    torch.testing.assert_close(weighting.weights[2], before[2])


@each_mode
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, None])
def test_validation_moves_nothing(mode, context, terms):
    weighting = train(UncertaintyWeighting(3, mode=mode), terms, 3)
    before = copy.deepcopy(weighting.state_dict())
    with (context or torch.enable_grad)():
        weighting.train(context is not None)(100 * terms)
    torch.testing.assert_close(weighting.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("steps", [0, 3])
def test_an_overflow_shows_but_does_not_poison_the_running_means(bad, steps, terms):
    weighting = train(UncertaintyWeighting(3, mode="running"), terms, steps)
    assert not weighting(terms * bad).isfinite()
    torch.testing.assert_close(1 / train(weighting, terms, 1).weights, terms + 1e-4)


@each_mode
def test_a_negative_term_is_refused(mode):
    with pytest.raises(ValueError, match=r"negative.*-0\.8"):
        UncertaintyWeighting(2, mode=mode)(torch.tensor([0.3, -0.8]))


def test_scalars_a_vector_and_a_batch_agree(terms):
    weighting = train(UncertaintyWeighting(3, mode="running"), terms, 1).eval()
    for layout in (list(terms), torch.stack([0.5 * terms, 1.5 * terms])):
        torch.testing.assert_close(weighting(layout), weighting(terms))
    assert weighting(terms.expand(0, 3)) == 0


@pytest.mark.parametrize(
    ("mode", "state", "weights", "next_weights"),
    [
        ("running", {"history": [0.5, 1.0]}, [1 / 0.2501, 1 / 2.0001], [1 / 0.2795, 1 / 1.9801]),
        (
            "learnable",
            {"history": [0.0, 0.0], "nudge": [math.log(2), 0.0]},
            [1 / 0.5001, 1 / 2.0001],
            None,
        ),
    ],
)
def test_a_stored_state_keeps_its_meaning(mode, state, weights, next_weights, device):
    state = state | {"log_variances": [math.log(0.25), math.log(2)]}
    weighting = UncertaintyWeighting(2, mode=mode)
    weighting.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    np.testing.assert_allclose(weighting.weights, weights, rtol=1e-5)
    weighting(torch.ones(2, device=device))
    np.testing.assert_allclose(weighting.weights.cpu(), next_weights or weights, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{"mode": "fixed"}, {"num_terms": 0}, {"floor": 0}, {"momentum": 1.5}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        UncertaintyWeighting(**{"num_terms": 2} | options)


@pytest.mark.parametrize(("shape", "used"), [((2,), (2,)), ((3, 1), (3, 1)), ((2, 3), (3,))])
def test_nothing_broadcasts(shape, used, device):
    with pytest.raises(ValueError, match=r"\(3,\) or \(B, 3\)"):
        UncertaintyWeighting(3)(torch.ones(shape).to(device), torch.ones(used).bool().to(device))
