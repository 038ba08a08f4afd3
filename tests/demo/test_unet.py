import pytest
import torch

from shapeloss.demo.unet import UNet


@pytest.mark.parametrize("shape", [(16, 24), (13, 7), (8, 16, 8), (9, 5, 14)])
def test_logits_keep_the_grid_and_reach_every_parameter(shape, device):
    net = UNet(len(shape), 2, 3, widths=(4, 8, 8)).to(device)
    logits = net(torch.randn(2, 2, *shape, device=device))
    logits.square().mean().backward()
    assert logits.shape == (2, 3, *shape)
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_other_dimensions_are_refused():
    with pytest.raises(ValueError, match="2 or 3"):
        UNet(1)
