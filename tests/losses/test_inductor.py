"""Every loss under `torch.compile`'s default backend, as users run it. These take minutes."""

import copy

import pytest
import torch
from phantoms import SPACING, distances, kidney_masks

import shapeloss as sl
from shapeloss.losses.augmented import probability_cross_entropy

pytestmark = pytest.mark.inductor


def terms(model):
    """The losses that a user adds to another, each with a state that the compiler must carry."""
    return {
        "ce": sl.AmplifiedCrossEntropyLoss(),
        "mse": sl.AmplifiedMSELoss(class_weights=[1, 2]),
        "augmented": sl.AugmentedTargetLoss([(1, probability_cross_entropy, None)], "softmax"),
        "boundary": sl.BoundaryLoss(),
        "hausdorff": sl.HausdorffLoss(),
        "sdm": sl.SDMRegressionLoss(model, band=True),
    }


LOSSES = {
    "dice_ce": lambda _: sl.DiceCrossEntropyLoss(),
    "one head": lambda model: sl.ShapeLoss(model, ramp_steps=3),
    "paper": lambda model: sl.ShapeLoss.paper(
        model, ramp_steps=3, base=sl.CompositeLoss(terms(model))
    ),
    "partial": lambda model: sl.PartialLabelLoss(model, ramp_steps=3),
    "prior": lambda model: sl.ShapePriorLoss(model, ramp_steps=3, instances=1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_trains_as_it_does_eagerly_and_reports_a_bad_label(name, model_2d, device):
    torch.compiler.reset()
    eager = LOSSES[name](model_2d).to(device)
    criterion = copy.deepcopy(eager)
    compiled = torch.compile(criterion, fullgraph=True)
    for seed in (100, 102):
        labels = kidney_masks(2, [seed, seed + 1], device).long()
        labels[..., :3] = -100
        sdm = distances(kidney_masks(2, [seed + 10, seed + 11], device))
        sdm = (sdm + torch.randn_like(sdm)).requires_grad_()
        results = []
        for call in (eager, compiled):
            logits = 0.1 * torch.cat([sdm, -sdm], 1)
            output = sl.TwoHeadedOutput(logits, 1 * sdm) if name == "paper" else logits
            value = call(output, labels)
            results.append((value, torch.autograd.grad(value, sdm)[0]))
        torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-3, atol=1e-5)
        assert (results[1][1] - results[0][1]).norm() < 0.01 * results[0][1].norm()
    labels[0, 0, 9, 9] = 7
    assert compiled(output, labels).isnan()
    with pytest.raises(ValueError, match="label 7"):
        criterion.check()


def test_a_new_spacing_in_each_call_makes_at_most_three_graphs(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter, criterion = CompileCounterWithBackend("inductor"), sl.BoundaryLoss().to(device)
    compiled = torch.compile(criterion, fullgraph=True, backend=counter)
    labels = kidney_masks(2, [100], device)
    logits = torch.randn(labels.shape, device=device)
    for call in range(11):
        spacing = (SPACING[2][0] + call / 7, SPACING[2][1] + call / 9)
        found, expected = (loss(logits, labels, spacing=spacing) for loss in (compiled, criterion))
        torch.testing.assert_close(found, expected)
    assert counter.frame_count <= 3
