"""segmentation_models_pytorch, with encoders that need no download."""

import pytest
import torch
from scans import foreground_dice, scans, train

import shapeloss as sl

pytestmark = pytest.mark.torchvision


@pytest.fixture(scope="module")
def smp():
    return pytest.importorskip("segmentation_models_pytorch")


def build(smp, architecture, classes, **options):
    encoder = {"encoder_name": "timm-tf_efficientnet_lite0", "encoder_weights": None}
    return smp.create_model(architecture, **encoder, in_channels=1, classes=classes, **options)


@pytest.mark.parametrize("two_heads", [False, True], ids=["one head", "two heads"])
def test_a_unet_with_one_channel_learns_on_smps_own_dice(smp, model_2d, two_heads, device):
    images, labels = scans(2, [100, 101], device)
    net = build(smp, "Unet", 1, encoder_depth=3, decoder_channels=(16, 8, 8)).to(device)
    net = sl.WithDistanceHead(net, model_2d) if two_heads else net
    criterion = sl.ShapeLoss(model_2d, base=smp.losses.DiceLoss("binary"), ramp_steps=10)
    train(net, criterion, images, labels, 20, lr=3e-2)
    logits = net(images).logits if two_heads else net(images)
    assert foreground_dice(logits, labels) > 0.8


@pytest.mark.parametrize("architecture", ["Unet", "FPN", "DeepLabV3Plus"])
def test_the_second_head_sits_beside_the_segmentation_head(smp, model_2d, architecture, device):
    images, labels = scans(2, [100, 101], device)
    net = sl.WithDistanceHead(build(smp, architecture, 2).to(device), model_2d)
    assert net.layer == "segmentation_head.0"
    sl.ShapeLoss(model_2d, ramp_steps=0)(net(images), labels).backward()
    assert net.head.weight.grad.any()

    bare = build(smp, architecture, 2).to(device)
    bare.load_state_dict(net.net.state_dict())
    torch.testing.assert_close(bare.eval()(images), net.eval()(images))
