"""Dice + CE and `ShapeLoss()` beside MONAI's and nnU-Net's losses, from 2 classes to 118."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from benchmarks.peers import nnunet_loss
from benchmarks.speed import label_maps
from benchmarks.speed.counts import count
from benchmarks.speed.label_maps import ABDOMEN_SPACING, BRAIN_SPACING, noisy, patches
from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare, ratios
from benchmarks.speed.networks import MONAI, SPACING, batch, monai_loss
from shapeloss import DiceCrossEntropyLoss, ShapeLoss

DICE_CE, SHAPE = "DiceCrossEntropyLoss", "ShapeLoss()"


def run(setup: Setup) -> Iterator[Comparison]:
    yield measure("Kidneys", *batch(setup), SPACING, setup)
    labels = patches(label_maps.abdomens(setup)[-2:], 96)
    yield measure("Abdomens", *noisy(labels, 14, setup), ABDOMEN_SPACING, setup)
    for classes, side in ((54, 80), (118, 64)):
        labels = patches(label_maps.brains(setup, classes), side)
        yield measure("Brains", *noisy(labels, classes, setup), BRAIN_SPACING, setup)


def measure(name: str, logits: Tensor, labels: Tensor, spacing: tuple, setup: Setup) -> Comparison:
    ours = {DICE_CE: DiceCrossEntropyLoss(), SHAPE: ShapeLoss(spacing=spacing)}
    losses = {MONAI: monai_loss(), "nnU-Net's loss": nnunet_loss} | ours
    work = {key: backward(partial(loss, logits, labels), logits) for key, loss in losses.items()}
    result = compare(f"{name}, {'×'.join(map(str, logits.shape))}", work, setup)
    many = logits.shape[1] > 2
    for key, least in {DICE_CE: 4 if many else 2, SHAPE: 2.5 if many else 1}.items():
        result.targets.append(Target(f"{key}'s speed", ratios(result, MONAI, key)["time"], least))
    for key, peak in result.peak_bytes.items():
        limit = 1.5 if many and key in ours else None
        result.targets.append(Target(f"{key}'s memory", peak / logits.nbytes, at_most=limit))
    launches = count(ours[SHAPE], logits.shape).launches
    result.targets.append(Target(f"{SHAPE}'s launches", launches, at_most=300))
    return result
