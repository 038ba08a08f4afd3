"""Stored checkpoints open, whole, in every later version; those of another loss are refused.

Never write a golden file anew. `shape_loss_format_N` is the default loss on the golden model after
five training calls. `losses_format_1` holds more losses of that format, and beside each the weights
that it reported then.
"""

import copy
from pathlib import Path

import pytest
import torch
from phantoms import distances, fit_kidneys, kidney_masks
from safetensors.torch import load, load_file, save

import shapeloss as sl
from shapeloss.integrations.nnunet.checkpoint import save_with

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def golden_model():
    return sl.ShapeModel.load(GOLDEN / "model_format_1.safetensors")


def stored_part(name):
    stored = load_file(GOLDEN / "losses_format_1.safetensors")
    return {k.removeprefix(name + ":"): v for k, v in stored.items() if k.startswith(name + ":")}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("owner", ["", "criterion"])
def test_the_golden_checkpoint_opens_whole(golden_model, version, owner, device):
    stored = load_file(GOLDEN / f"shape_loss_format_{version}.safetensors")
    criterion = sl.ShapeLoss(golden_model).to(device)
    if owner:  # as in Lightning
        stored = {f"{owner}.{key}": tensor for key, tensor in stored.items()}
    (torch.nn.ModuleDict({owner: criterion}) if owner else criterion).load_state_dict(stored)
    assert criterion.steps == 5
    assert criterion.coverage()["whole"] == 1
    weights = {name: criterion.term_weights[name].item() for name in ("voxels", "scale", "mode_2")}
    assert weights == pytest.approx(
        {"voxels": 0.4637, "scale": 20.1985, "mode_2": 0.5304}, rel=1e-3
    )
    history = next(tensor for key, tensor in stored.items() if key.endswith("history"))
    assert torch.equal(criterion.weighting.history.cpu(), history)


def test_format_1_keeps_each_weight_with_its_structure(golden_model):
    models = {2: golden_model, (1, 2): golden_model}
    criterion = sl.ShapeLoss(models, calibration="learnable")
    criterion.load_state_dict(stored_part("several"))
    torch.testing.assert_close(criterion.term_weights, stored_part("several weights"))
    assert criterion.coverage()["1+2/whole"] == 1 != criterion.coverage()["2/whole"]


def test_format_1_opens_in_the_other_losses(golden_model):
    sl.ShapeFeatureLoss(golden_model).load_state_dict(stored_part("features"))
    prior = sl.ShapePriorLoss(golden_model)
    prior.load_state_dict(stored_part("prior"))
    assert prior.steps == 3
    deep = sl.DeepSupervision(sl.ShapeLoss(golden_model, base=sl.AmplifiedMSELoss([1.0])))
    deep.load_state_dict(stored_part("deep"))
    assert deep.loss.base.weight_map == 3


def test_format_1_of_the_nnunet_trainer_resumes_with_its_momentum(golden_model):
    models = {2: golden_model, (1, 2): golden_model}
    criterion, weight = sl.ShapeLoss(models, calibration="learnable"), torch.zeros(1)
    groups = [{"params": [weight]}, {"params": criterion.parameters()}]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    save_with(optimizer, criterion)
    state, weights = optimizer.state_dict(), stored_part("nnunet weights")
    state["shape_loss"], state["param_groups"][1]["params"] = stored_part("nnunet"), [1, 2]
    # Any numbers will do as momenta, if each can be told by its name.
    for index, prefix in enumerate(["2/", "1+2/"], 1):
        names = [name for name in criterion.names if name.startswith(prefix)]
        state["state"][index] = {"momentum_buffer": torch.stack([weights[n] for n in names])}
    optimizer.load_state_dict(state)
    torch.testing.assert_close(criterion.term_weights, weights)
    momenta = optimizer.state[criterion.weighting.nudge]["momentum_buffer"]
    torch.testing.assert_close(dict(zip(criterion.names, momenta, strict=True)), weights)


def trained(model, **options):
    criterion = sl.ShapeLoss(model, **options)
    sdm = distances(kidney_masks(2, [101]))
    criterion(sl.TwoHeadedOutput(-sdm, sdm), kidney_masks(2, [100]), spacing=(2, 2.5))
    return load(save(criterion.state_dict()))


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_another_model_on_an_equal_grid_is_refused(golden_model, version):
    other = copy.deepcopy(golden_model)
    other.basis.mean.add_(0.2)
    before, criterion = copy.deepcopy(other.state_dict()), sl.ShapeLoss(other)
    with pytest.raises(RuntimeError, match="another shape model"):
        criterion.load_state_dict(load_file(GOLDEN / f"shape_loss_format_{version}.safetensors"))
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    assert criterion.term_weights["voxels"] == 1


def test_a_model_fitted_again_takes_the_checkpoint():
    first, second = (fit_kidneys(2, 8, pose="moments", modes=3, cells=900) for _ in range(2))
    criterion = sl.ShapeLoss(second)
    criterion.load_state_dict(trained(first))
    assert criterion.steps == 1


@pytest.mark.parametrize("options", [{"weights": {"sdm": 1}}, {"norm": "l2"}])
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_of_as_many_other_terms_is_refused(model_2d, options, strict):
    criterion = sl.ShapeLoss(model_2d, weights={"band": 1})
    with pytest.raises(RuntimeError, match="Build the loss as it was"):
        criterion.load_state_dict(trained(model_2d, **{"weights": {"band": 1}} | options), strict)
    assert criterion.term_weights["band"] == 1
