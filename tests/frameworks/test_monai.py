import pytest
import torch
from phantoms import SPACING
from scans import foreground_dice, scans, train

import shapeloss as sl

monai = pytest.importorskip("monai")
nets, MetaTensor = monai.networks.nets, monai.data.MetaTensor


def unet(dims=2, residual_units=2):
    return nets.UNet(dims, 1, 2, (4, 8, 8), (2, 2), num_res_units=residual_units)


def dynunet(dims=2):
    sizes = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    return nets.DynUNet(dims, 1, 2, **sizes, filters=[4, 8, 8], deep_supervision=True)


def segresnet(dims=2):
    return nets.SegResNetDS(dims, 4, 1, 2, blocks_down=(1, 1, 1), dsdepth=2)


def meta_scans(dims, seeds, device="cpu"):
    """Batches as MONAI's loader makes them, with float labels."""
    affine = torch.diag(torch.tensor([*SPACING[dims], 1.0]))
    samples = [
        (MetaTensor(image, affine), MetaTensor(label.float(), affine))
        for image, label in zip(*scans(dims, seeds, device), strict=True)
    ]
    return monai.data.list_data_collate(samples)


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (lambda: unet(residual_units=0), "model.2.conv"),
        (unet, "model.2.0.conv"),
        (dynunet, "output_block.conv.conv"),
        (segresnet, "up_layers.1.head"),
    ],
    ids=["UNet", "residual UNet", "DynUNet", "SegResNetDS"],
)
@pytest.mark.parametrize("two_heads", [False, True], ids=["one head", "two heads"])
def test_networks_learn_from_meta_tensors(model_2d, build, layer, two_heads, device):
    images, labels = meta_scans(2, [100, 101], device)
    bare = build().to(device)
    net = sl.WithDistanceHead(bare, model_2d) if two_heads else bare
    criterion = sl.DeepSupervision(sl.ShapeLoss(model_2d, ramp_steps=10))
    train(net, criterion, images, labels, 25, lr=3e-2)
    assert criterion.loss.coverage()["whole"] == 1
    if two_heads:
        assert net.layer == layer
        assert criterion.loss.terms["anchor"] > 0

    fresh = build().to(device)
    fresh.load_state_dict(bare.state_dict())
    with torch.no_grad():
        logits = monai.inferers.sliding_window_inference(images, (64, 64), 2, net.eval())
        torch.testing.assert_close(fresh.eval()(images).as_tensor(), logits.as_tensor())
    assert foreground_dice(logits, labels) > 0.8


@pytest.mark.parametrize("build", [unet, dynunet])
def test_a_3d_step_reaches_every_parameter(model_3d, build, device):
    images, labels = meta_scans(3, [100], device)
    net = sl.WithDistanceHead(build(3).to(device), model_3d)
    loss = sl.DeepSupervision(sl.ShapeLoss(model_3d, ramp_steps=0))(net(images), labels)
    loss.backward()
    assert type(loss) is torch.Tensor
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
    assert net.head.weight.grad.any()


def test_monais_loss_serves_as_the_base_and_pixdim_as_the_spacing(model_2d, device):
    images, labels = meta_scans(2, [100, 101], device)
    logits = unet().to(device)(images)
    base = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    criterion = sl.ShapeLoss(model_2d, base=base).eval()
    criterion(logits, labels, spacing=torch.stack(labels.pixdim))
    terms = criterion.terms
    assert terms["base"].item() == pytest.approx(base(logits, labels).item())
    criterion(logits.as_tensor(), labels.as_tensor())
    torch.testing.assert_close(criterion.terms, terms)


@pytest.mark.parametrize("two_heads", [False, True], ids=["one head", "two heads"])
def test_the_supervised_trainer_with_postprocessing_and_a_metric(model_2d, two_heads, device):
    pytest.importorskip("ignite")
    images, labels = meta_scans(2, [100, 101])
    net = (sl.WithDistanceHead(unet(), model_2d) if two_heads else unet()).to(device)
    criterion = sl.ShapeLoss(model_2d, ramp_steps=10)
    trainer = monai.engines.SupervisedTrainer(
        device=device,
        max_epochs=25,
        train_data_loader=[{"image": images, "label": labels}],
        epoch_length=1,
        network=net,
        optimizer=torch.optim.Adam(net.parameters(), 3e-2),
        loss_function=criterion,
        postprocessing=monai.transforms.AsDiscreted("pred", argmax=True),
        key_train_metric={
            "dice": monai.handlers.MeanDice(
                output_transform=monai.handlers.from_engine(["pred", "label"])
            )
        },
    )
    if two_heads:

        @trainer.on(monai.engines.IterationEvents.LOSS_COMPLETED)
        def keep_logits(engine):
            engine.state.output["pred"] = engine.state.output["pred"].logits

    trainer.run()
    assert criterion.steps == 25
    assert trainer.state.metrics["dice"] > 0.8
