"""What only a real card can show: `pytest --device cuda`."""

import copy

import pytest
import torch
from phantoms import distances, kidney_masks

import shapeloss as sl


@pytest.fixture(params=["one head", "two heads", "prior"])
def step(request, model_3d, device):
    """A warmed-up function that gives a gradient, the input that it reads, and the criterion."""
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    labels = kidney_masks(3, [100, 101], device)
    sdm = distances(kidney_masks(3, [102, 103], device)).requires_grad_()
    model = copy.deepcopy(model_3d)
    # Fixed weights, so that a replay can be compared with a later call.
    criterion = sl.ShapeLoss(model, ramp_steps=0).eval()
    prior = sl.ShapePriorLoss(model, ramp_steps=0)
    loss = {
        "one head": lambda: criterion(-sdm, labels),
        "two heads": lambda: criterion(sl.TwoHeadedOutput(-sdm, sdm), labels),
        "prior": lambda: prior(-sdm),
    }[request.param]

    def gradient():
        return torch.autograd.grad(loss(), sdm)[0]

    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        gradient()
    torch.cuda.current_stream().wait_stream(warm_up)
    return gradient, sdm, criterion


def test_a_training_step_never_synchronises(step):
    gradient, _, criterion = step
    criterion.train()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = gradient()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


def test_a_step_replays_from_a_cuda_graph(step):
    gradient, sdm, _ = step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradient()
    with torch.no_grad():
        sdm.copy_(sdm.roll(2, 2))
    graph.replay()
    expected = gradient()
    torch.testing.assert_close(
        captured, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item()
    )
