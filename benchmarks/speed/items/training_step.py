"""A whole training step under autocast. It runs on CUDA only."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.speed.measure import Comparison, Setup, Target, compare, ratios
from benchmarks.speed.networks import SPACING, batch, default_model, nnunet_sized
from shapeloss import DiceCrossEntropyLoss, ShapeLoss


def run(setup: Setup) -> Iterator[Comparison]:
    if setup.device.type == "cuda":
        yield measure(nnunet_sized(setup), setup)


def measure(net: nn.Module, setup: Setup) -> Comparison:
    logits, labels = batch(setup)
    images = logits.detach()[:, 1:]
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.99, nesterov=True)

    def step(criterion: nn.Module) -> None:
        optimizer.zero_grad()
        with torch.autocast(setup.device.type, torch.bfloat16):
            loss = criterion(net(images), labels)
        loss.backward()
        optimizer.step()

    contenders = {
        "ShapeLoss": partial(step, ShapeLoss(default_model(setup), spacing=SPACING, ramp_steps=0)),
        "Dice + CE": partial(step, DiceCrossEntropyLoss()),
    }
    result = compare("A training step of a U-Net at 2×192×160×80", contenders, setup)
    result.targets = [
        Target(f"{what} over Dice + CE's", ratio, at_most=1.05)
        for what, ratio in ratios(result, *contenders).items()
    ]
    return result
