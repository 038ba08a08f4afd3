"""The losses beside nnU-Net's, alone and in a training step, on two patches of 128³."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.cases import CASES, Case
from benchmarks.gpu.job import Bench
from benchmarks.gpu.network import WIDTHS, UNet
from benchmarks.gpu.scenes import Scene, kidney_model, scene
from benchmarks.peers import nnunet_loss
from benchmarks.speed.measure import Comparison, Target, compare, ratios
from shapeloss import DeepSupervision, ShapeLoss

PEER = "nnU-Net's loss"

GOALS = {"ShapeLoss()": 1.0, "ShapeLoss(model)": 1.05}
"""The longest that a step may take, over one with nnU-Net's loss."""

# The usual first scale overflows, and a step that overflows would skip the optimiser.
_SCALE = 128


def time_losses(names: Iterable[str], classes: int, bench: Bench) -> Comparison:
    """Forward and backward, on the logits that autocast gives."""
    inputs, model = _inputs(classes, bench), kidney_model(3, full_size=not bench.tiny)
    peer = Case(lambda _: lambda logits, labels, spacing: nnunet_loss(logits, labels))
    cases = {PEER: peer} | {name: CASES[name] for name in names}
    contenders = {name: partial(case.step(model), inputs) for name, case in cases.items()}
    return compare(f"The loss of {_describe(inputs)}", contenders, bench)


def time_training(classes: int, bench: Bench) -> Comparison:
    """nnU-Net's step: autocast, deep supervision, a scaled and clipped gradient, and SGD."""
    inputs, model = _inputs(classes, bench), kidney_model(3, full_size=not bench.tiny)
    title, spacing, labels = (
        f"A training step at {_describe(inputs)}",
        inputs.spacing,
        inputs.labels,
    )
    images, widths = inputs.logits.detach()[:, 1:2].float(), (2, 2, 2, 2) if bench.tiny else WIDTHS
    del inputs
    net, strides = UNet(classes, widths).to(bench.device), [2**n for n in range(len(widths) - 1)]
    targets = [labels[..., ::n, ::n, ::n].contiguous() for n in strides]
    optimizer = torch.optim.SGD(net.parameters(), 1e-2, 0.99, weight_decay=3e-5, nesterov=True)
    scaler = torch.amp.GradScaler(bench.device.type, init_scale=_SCALE)

    def step(criterion: DeepSupervision) -> None:
        optimizer.zero_grad()
        with torch.autocast(bench.device.type):
            loss = criterion(net(images), targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 12)
        scaler.step(optimizer)
        scaler.update()

    with_model = ShapeLoss({1: model}, spacing=spacing)
    losses: dict[str, Callable[..., Tensor]] = {
        PEER: nnunet_loss,
        "ShapeLoss()": ShapeLoss(spacing=spacing),
        "ShapeLoss(model)": with_model,
    }
    contenders = {name: partial(step, DeepSupervision(loss)) for name, loss in losses.items()}
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        result = compare(title, contenders, bench)
    assert scaler.get_scale() >= _SCALE, "a gradient was not finite"
    assert with_model.coverage()["1/whole"] == 1, "the model's terms left a sample out"
    result.targets = [
        Target(f"{name}'s {what} over nnU-Net's", ratio, at_most=goal if what == "time" else None)
        for name, goal in GOALS.items()
        for what, ratio in ratios(result, name, PEER).items()
    ]
    return result


def _inputs(classes: int, bench: Bench) -> Scene:
    shape, half = (16 if bench.tiny else 128,) * 3, torch.get_autocast_dtype(bench.device.type)
    return scene(shape, classes, bench.device).to(bench.device, half)


def _describe(inputs: Scene) -> str:
    return "×".join(map(str, inputs.logits.shape))
