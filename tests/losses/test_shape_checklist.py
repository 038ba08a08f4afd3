"""What test_checklist.py demands of a loss on logits, for the modules that take distance maps."""

import copy
import gc
import pickle

import pytest
import torch
from phantoms import distances, kidney_masks
from stalls import ForbidStalls
from torch._subclasses.fake_tensor import FakeTensorMode

import shapeloss as sl


def two_heads(criterion, sdm, target):
    return criterion(sl.TwoHeadedOutput(-sdm, sdm), target < 0)


def one_head(criterion, sdm, target):
    return criterion(-sdm, target < 0)


def features(criterion, sdm, target):
    return criterion(sdm, target)


def round_trip(model, sdm, target):
    code = model.encode(sdm)
    return model.decode(code, sdm.shape[2:]).mean() + model.standardize(target, code.pose).mean()


def weighted(weighting, sdm, target):
    return weighting((sdm - target).abs().flatten(1)[:, :3])


# How to make each module from a model, and how to get a scalar from it.
SUBJECTS = {
    "one_head": (lambda model: sl.ShapeLoss(model, ramp_steps=3), one_head),
    "two_heads": (lambda model: sl.ShapeLoss(model, ramp_steps=3), two_heads),
    "paper": (sl.ShapeLoss.paper, two_heads),
    "features": (sl.ShapeFeatureLoss, features),
    "model": (lambda model: model, round_trip),
    "learnable": (lambda _: sl.UncertaintyWeighting(3), weighted),
    "running": (lambda _: sl.UncertaintyWeighting(3, mode="running"), weighted),
}


@pytest.fixture(params=list(SUBJECTS))
def subject(request):
    return request.param


@pytest.fixture
def make(subject, model_3d):
    return lambda: SUBJECTS[subject][0](copy.deepcopy(model_3d))


@pytest.fixture
def call(subject):
    return SUBJECTS[subject][1]


@pytest.fixture(scope="module")
def maps(device):
    """A prediction and a target, with values that half precision holds exactly."""
    return [distances(kidney_masks(3, [s], device)).mul(2).round() / 2 for s in (101, 100)]


def value_and_gradient(call, module, sdm, target):
    sdm = sdm.detach().requires_grad_()
    value = call(module, sdm, target)
    return value.detach(), torch.autograd.grad(value, sdm)[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_the_float32_result(make, call, maps, dtype, device):
    with torch.autocast(device.type, dtype=dtype):
        value, gradient = value_and_gradient(call, make(), *(m.to(dtype) for m in maps))
    torch.testing.assert_close(value, call(make(), *maps))
    assert gradient.isfinite().all()


def test_float64_stays_float64(make, call, maps, device):
    if device.type == "mps":
        pytest.skip("MPS has no float64")
    assert call(make(), *(m.double() for m in maps)).dtype == torch.float64


def test_half_on_the_owner_changes_nothing(make, call, maps):
    owner = torch.nn.ModuleList([make()]).half()
    torch.testing.assert_close(owner[0].state_dict(), make().state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(call(owner[0], *maps), call(make(), *maps))


def test_a_nan_shows(make, call, maps):
    sdm = maps[0].clone()
    sdm[0, 0, 0, 0, 0] = torch.nan
    assert call(make(), sdm, maps[1]).isnan()


def test_meta_tensors_give_a_plain_tensor(make, call, maps):
    data = pytest.importorskip("monai.data")
    value = call(make(), *map(data.MetaTensor, maps))
    assert type(value) is torch.Tensor
    torch.testing.assert_close(value, call(make(), *maps))


@pytest.mark.parametrize("subject", ["two_heads", "paper", "features", "learnable", "running"])
def test_a_batch_of_size_0_costs_zero_in_the_graph(make, call, maps):
    assert value_and_gradient(call, make(), *(m[:0] for m in maps))[0] == 0


@pytest.mark.parametrize("subject", ["paper", "model", "running"])
def test_compiles_to_one_graph(make, call, maps):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="eager")
    first, second = make(), make()
    for _ in range(2):
        torch.testing.assert_close(
            value_and_gradient(compiled, first, *maps), value_and_gradient(call, second, *maps)
        )
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("subject", ["one_head", "two_heads", "features", "model", "running"])
def test_follows_its_input_to_a_device_and_never_waits_for_it(make, call, maps):
    module = make()
    with FakeTensorMode(allow_non_fake_inputs=True):
        sdm, target = (torch.empty(maps[0].shape, device="meta") for _ in range(2))
        call(module, sdm, target)
        with ForbidStalls():
            call(module, sdm.requires_grad_(), target).backward()
    assert sdm.grad.device.type == "meta"


def test_deterministic_mode_gives_the_same_result(make, call, maps):
    expected = value_and_gradient(call, make(), *maps)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (value_and_gradient(call, make(), *maps) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first[0], expected[0], rtol=1e-4, atol=1e-4)
    assert (first[1] - expected[1]).norm() < 0.01 * expected[1].norm()


def test_copies_continue_alike(make, call, maps):
    module, restored = make(), make()
    value_and_gradient(call, module, maps[0] + 1, maps[1])
    restored.load_state_dict(module.state_dict())
    twins = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), restored]
    expected = call(module, *maps)
    for twin in twins:
        torch.testing.assert_close(call(twin, *maps), expected)


def test_trains_after_a_first_call_in_inference_mode(make, call, maps):
    module = make()
    with torch.inference_mode():
        call(module, *maps)
    torch.testing.assert_close(
        value_and_gradient(call, module, *maps), value_and_gradient(call, make(), *maps)
    )


def test_leaks_no_tensors_without_the_garbage_collector(make, call, maps):
    module = make()

    def live_tensors_after(steps):
        for _ in range(steps):
            value_and_gradient(call, module, *maps)
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.disable()
    try:
        assert live_tensors_after(2) == live_tensors_after(5)
    finally:
        gc.enable()
