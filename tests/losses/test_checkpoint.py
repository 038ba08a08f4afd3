"""Stored checkpoints open, whole, in every later version; those of another loss are refused.

Never write a golden file anew. `shape_loss_format_N` is the default loss on the golden model after
five training calls. `losses_format_N` holds more losses of that format, and beside each the weights
that it reported then.
"""

import copy
import json
import statistics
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


def stored_part(name, version=1):
    stored = load_file(GOLDEN / f"losses_format_{version}.safetensors")
    return {k.removeprefix(name + ":"): v for k, v in stored.items() if k.startswith(name + ":")}


def assert_carried_over(found, stored, pooled="voxels", mean=statistics.geometric_mean):
    """Each value keeps its name, but the surface cross-entropy has one for all structures."""
    found = {name: value.item() for name, value in found.items() if not name.startswith("moments")}
    expected = {name: value.item() for name, value in stored.items()}
    expected[pooled] = mean([expected.pop(f"{labels}/{pooled}") for labels in ("2", "1+2")])
    expected = {name: value for name, value in expected.items() if not name.endswith("band")}
    assert found == pytest.approx(expected, rel=1e-3)


class Tenfold(sl.AmplifiedMSELoss):
    def forward(self, logits, target):
        return 10 * super().forward(logits, target)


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
    history = dict(zip(criterion.names, criterion.weighting.history.tolist(), strict=True))
    assert history["voxels"] == history["mode_2"] == pytest.approx(1 - 0.98**5)
    assert history["moments_volume"] == 0  # so that its first value sets its weight


@pytest.mark.parametrize("version", [1, 2])
def test_each_weight_stays_with_its_structure(golden_model, version):
    models = {2: golden_model, (1, 2): golden_model}
    criterion = sl.ShapeLoss(models, calibration="learnable")
    criterion.load_state_dict(stored_part("several", version))
    assert_carried_over(criterion.term_weights, stored_part("several weights", version))
    assert criterion.coverage()["1+2/whole"] == 1
    assert (criterion.coverage()["2/whole"] == 1) == (version == 2)


def test_format_2_opens_in_other_presets_and_in_a_composite(golden_model):
    models = {2: golden_model, (1, 2): golden_model}
    terms = {
        "near": sl.SurfaceCrossEntropyLoss(models),
        "moments": sl.MomentPoseLoss(models),
        "features": sl.ShapeFeatureLoss(models, features=["modes"]),
        "own": Tenfold([1.0]),
    }
    losses = {
        "paper": sl.ShapeLoss.paper(golden_model),
        "band": sl.ShapeLoss(golden_model, weights={"band": 1, "pose": 1}, norm="l2"),
        "plain": sl.ShapeLoss(golden_model, calibration=None, base=Tenfold([1.0])),
        "composite": sl.CompositeLoss(terms, calibration="running"),
    }
    for name, criterion in losses.items():
        criterion.load_state_dict(stored_part(name, 2))
        assert criterion.steps == 4
    for name in ("paper", "band"):
        torch.testing.assert_close(losses[name].term_weights, stored_part(f"{name} weights", 2))
    assert_carried_over(
        losses["composite"].term_weights, stored_part("composite weights", 2), "near"
    )
    with pytest.raises(RuntimeError, match="'l2'"):
        sl.ShapeLoss(golden_model, weights={"band": 1, "pose": 1}).load_state_dict(
            stored_part("band", 2)
        )
    assert losses["plain"].base.weight_map == terms["own"].weight_map == 3


@pytest.mark.parametrize("options", [{"weights": {"voxels": 1}}, {"norm": "l2"}])
@pytest.mark.parametrize("name", ["paper", "default"])
def test_format_2_of_other_terms_is_refused(golden_model, name, options):
    stored = stored_part(name, 2) or load_file(GOLDEN / "shape_loss_format_2.safetensors")
    with pytest.raises(RuntimeError, match="Build the loss as it was"):
        sl.ShapeLoss(golden_model, **options).load_state_dict(stored)


def test_format_3_opens_unchanged(golden_model):
    models = {2: golden_model, (1, 2): golden_model}
    losses = {
        "no model": sl.ShapeLoss(),
        "several": sl.ShapeLoss(models, calibration="learnable", norm="l1"),
        "paper": sl.ShapeLoss.paper(golden_model),
    }
    for name, criterion in losses.items():
        criterion.load_state_dict(stored_part(name, 3))
        torch.testing.assert_close(criterion.term_weights, stored_part(f"{name} weights", 3))
        torch.testing.assert_close(dict(criterion.state_dict()), stored_part(name, 3))


def test_format_1_opens_in_the_other_losses(golden_model):
    sl.ShapeFeatureLoss(golden_model).load_state_dict(stored_part("features"))
    prior = sl.ShapePriorLoss(golden_model)
    prior.load_state_dict(stored_part("prior"))
    assert prior.steps == 3
    deep = sl.DeepSupervision(sl.ShapeLoss(golden_model, base=sl.AmplifiedMSELoss([1.0])))
    deep.load_state_dict(stored_part("deep"))
    assert deep.loss.base.weight_map == 3


@pytest.mark.parametrize("version", [1, 2])
def test_the_nnunet_trainer_resumes_with_its_momentum(golden_model, version):
    models = {2: golden_model, (1, 2): golden_model}
    criterion, weight = sl.ShapeLoss(models, calibration="learnable"), torch.zeros(1)
    groups = [{"params": [weight]}, {"params": criterion.parameters()}]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    save_with(optimizer, criterion)
    name = {1: "nnunet", 2: "several"}[version]
    state, weights = optimizer.state_dict(), stored_part(f"{name} weights", version)
    state["shape_loss"] = stored_part(name, version)
    if version == 1:
        kinds = ["voxels", "band", *sl.ShapeFeatureLoss(golden_model).names]
        parameters = [[prefix + kind for kind in kinds] for prefix in ("2/", "1+2/")]
    else:
        parameters = [json.loads(bytes(state["shape_loss"]["signature.facts"].tolist()))["terms"]]
    # Any numbers will do as momenta, if each can be told by its name.
    for index, names in enumerate(parameters, 1):
        state["state"][index] = {"momentum_buffer": torch.stack([weights[n] for n in names])}
    state["param_groups"][1]["params"] = list(state["state"])
    optimizer.load_state_dict(state)
    assert_carried_over(criterion.term_weights, weights)
    momenta = optimizer.state[criterion.weighting.log_variances]["momentum_buffer"]
    momenta = dict(zip(criterion.names, momenta, strict=True))
    assert_carried_over(momenta, weights, mean=statistics.fmean)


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
