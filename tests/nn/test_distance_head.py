import copy
import pickle

import pytest
import torch
from phantoms import distances
from scans import scans, train
from torch import nn

import shapeloss as sl
from shapeloss.demo.unet import UNet


def small_net(dims=2, classes=2):
    return UNet(dims, out_channels=classes, widths=(4, 8))


class Ends(nn.Module):
    """A body, then whatever `finish` makes of its features and three output layers."""

    def __init__(self, finish):
        super().__init__()
        self.body = nn.Conv2d(1, 4, 3, padding=1)
        self.fine, self.coarse = nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 2, stride=2)
        self.polish = nn.Conv2d(2, 2, 3, padding=1)
        self.finish = finish

    def forward(self, images, gain=1.0):
        return self.finish(self, gain * self.body(images))


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_the_logits_are_the_networks_own_in_both_modes(dims, classes, device):
    bare = small_net(dims, classes).to(device)
    net = sl.WithDistanceHead(copy.deepcopy(bare))
    images = torch.randn(2, 1, *(9, 12, 7)[:dims], device=device)
    output = net(images)
    assert isinstance(output, sl.TwoHeadedOutput)
    assert output.sdm.shape == images.shape
    assert (output.sdm > 0).all(), "it starts as background"
    torch.testing.assert_close(output.logits, bare(images))
    torch.testing.assert_close(net.eval()(images), bare.eval()(images))


def test_wrapping_leaves_weights_statistics_and_modes_alone():
    bare = small_net()
    bare.stem.eval()
    state, modes = copy.deepcopy(bare.state_dict()), [m.training for m in bare.modules()]
    sl.WithDistanceHead(bare)
    torch.testing.assert_close(bare.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in bare.modules()] == modes
    assert isinstance(sl.WithDistanceHead(small_net().eval())(torch.ones(1, 1, 8, 8)), torch.Tensor)


@pytest.mark.parametrize(
    ("finish", "layer"),
    [
        (lambda net, x: net.polish(net.fine(x)), "fine"),
        (lambda net, x: [net.fine(x), net.coarse(x)], "fine"),
        (lambda net, x: nn.functional.interpolate(net.coarse(x), scale_factor=2), "coarse"),
    ],
    ids=["a last layer on the logits", "a coarse output made last", "enlarged logits"],
)
def test_the_head_shares_the_features_and_has_the_finest_size(finish, layer):
    net = sl.WithDistanceHead(Ends(finish))
    images = torch.randn(1, 1, 8, 12)
    sdm = net(images).sdm
    assert (net.layer, sdm.shape) == (layer, images.shape)
    sdm.sum().backward()
    assert net.net.body.weight.grad.any()
    assert getattr(net.net, layer).weight.grad is None
    assert not torch.allclose(net(images, gain=2.0).sdm, sdm)


def test_there_is_one_map_per_model_in_its_own_units(model_2d):
    masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(4)]
    metres = sl.fit_shape_model(masks, spacing=(0.004, 0.004), pose="moments", cells=400)
    net = sl.WithDistanceHead(small_net(classes=3), {1: model_2d, 2: metres})
    first, second = net(torch.randn(2, 1, 8, 8)).sdm.mean((0, 2, 3)).tolist()
    assert 0 < first < model_2d.frame.truncation
    assert first / second == pytest.approx(1000, rel=0.4)


def test_the_head_learns_distances_and_the_weights_load_into_a_bare_network(model_2d, device):
    images, labels = scans(2, [100, 101], device)
    net = sl.WithDistanceHead(small_net().to(device), model_2d)
    truth = distances(labels, truncate=model_2d.reach)
    near = truth.abs() < model_2d.frame.truncation
    before = (net(images).sdm - truth)[near].abs().mean()
    train(net, sl.ShapeLoss(model_2d, weights={"band": 1}, ramp_steps=0), images, labels, 60)
    assert (net(images).sdm - truth)[near].abs().mean() < 0.5 * before

    bare = small_net().to(device)
    bare.load_state_dict(net.net.state_dict())
    torch.testing.assert_close(bare.eval()(images), net.eval()(images))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_taken_after_a_step_is_equal_and_independent(clone):
    net, images = sl.WithDistanceHead(small_net()), torch.randn(2, 1, 8, 8)
    expected = net(images)
    twin = clone(net)
    output = twin(images)
    torch.testing.assert_close(output, expected)
    output.sdm.sum().backward()
    assert twin.net.stem[0].weight.grad.any()
    assert net.net.stem[0].weight.grad is None
    twin.unwrap()
    torch.testing.assert_close(net(images), expected)


def test_the_unwrapped_network_pickles_without_this_library():
    net = sl.WithDistanceHead(nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 1)))
    assert b"shapeloss" not in pickle.dumps(net.unwrap())
    with pytest.raises(RuntimeError, match="did not call its layer"):
        net(torch.zeros(1, 1, 4, 4))


def test_it_compiles_to_one_graph_in_both_modes(device):
    torch.compiler.reset()
    net = sl.WithDistanceHead(small_net().to(device))
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        images = torch.randn(2, 1, 8, 8, device=device)
        results = []
        for call in (compiled, net):
            output = call(images)
            loss = output.sdm.square().mean() + output.logits.square().mean()
            results.append((output, torch.autograd.grad(loss, list(net.parameters()))))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    net.eval()
    torch.testing.assert_close(compiled(images), net(images))


def test_distances_keep_their_precision_under_autocast(device):
    net = sl.WithDistanceHead(small_net().to(device))
    with torch.autocast(device.type, torch.bfloat16):
        output = net(torch.randn(2, 1, 8, 8, device=device))
    assert (output.logits.dtype, output.sdm.dtype) == (torch.bfloat16, torch.float32)


def test_a_network_that_needs_a_certain_input_takes_an_example_or_a_layer():
    def picky():
        return nn.Sequential(nn.Conv2d(1, 4, 1), nn.LayerNorm(10), nn.Conv2d(4, 2, 1))

    with pytest.raises(ValueError, match="example="):
        sl.WithDistanceHead(picky())
    images = torch.randn(1, 1, 10, 10)
    for options in ({"example": images}, {"layer": "2"}):
        assert sl.WithDistanceHead(picky(), **options)(images).sdm.shape == images.shape


def test_what_cannot_be_wrapped_is_explained():
    with pytest.raises(ValueError, match="no convolution"):
        sl.WithDistanceHead(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"such as .*'head'"):
        sl.WithDistanceHead(small_net(), layer="stem")
    with pytest.raises(TypeError, match="gave a dict"):
        sl.WithDistanceHead(Ends(lambda net, x: {"out": net.fine(x)}))


def test_the_layer_is_found_when_there_are_as_many_features_as_classes():
    assert sl.WithDistanceHead(UNet(2, out_channels=8, widths=(8, 16))).layer == "head"
