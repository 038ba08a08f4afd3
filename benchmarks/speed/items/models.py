"""`ShapeLoss` with shape models and their features: one kidney, 13 organs, and a growing image."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.speed import label_maps
from benchmarks.speed.counts import count
from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare, ratios
from benchmarks.speed.networks import MONAI, SPACING, batch, default_model, monai_loss
from shapeloss import PartialLabelLoss, ShapeLoss, TwoHeadedOutput, signed_distance

OURS = "ShapeLoss"


def run(setup: Setup) -> Iterator[Comparison]:
    yield _kidney(setup)
    yield _abdomen(setup)
    yield _growth(setup)


def _kidney(setup: Setup) -> Comparison:
    (logits, labels), model = batch(setup), default_model(setup)
    sdm = signed_distance(labels.roll(3, 2), spacing=SPACING).requires_grad_()
    one, two = (ShapeLoss(model, spacing=SPACING) for _ in range(2))
    paper, heads = ShapeLoss.paper(model, spacing=SPACING), TwoHeadedOutput(logits, sdm)
    contenders = {
        MONAI: backward(partial(monai_loss(), logits, labels), logits),
        OURS: backward(partial(one, logits, labels), logits),
        "with two heads": backward(partial(two, heads, labels), logits, sdm),
        "ShapeLoss.paper": backward(partial(paper, heads, labels), logits, sdm),
    }
    result = compare("One model, 2×2×192×160×80", contenders, setup)
    assert one.coverage()["whole"] == 1, "a skipped sample would flatter the timing"
    result.targets = [
        Target("time over MONAI's", ratios(result, OURS, MONAI)["time"], at_most=1.5),
        Target("launches", count(one, logits.shape).launches),
    ]
    return result


def _abdomen(setup: Setup) -> Comparison:
    models, spacing = label_maps.organ_models(setup), label_maps.ABDOMEN_SPACING
    labels = label_maps.patches(label_maps.abdomens(setup)[-2:], 96)
    logits, labels = label_maps.noisy(labels, 14, setup)
    partial_labels = PartialLabelLoss(models, spacing=spacing)
    losses = {MONAI: monai_loss(), OURS: ShapeLoss(models, spacing=spacing)}
    work = {name: backward(partial(loss, logits, labels), logits) for name, loss in losses.items()}
    result = compare("13 models, 2×14×96×96×96", work, setup)
    counts = count(losses[OURS], logits.shape)
    result.targets = [
        Target("time over MONAI's", ratios(result, OURS, MONAI)["time"], at_most=1.5),
        Target("memory kept over the logits' size", counts.kept, at_most=2.5),
        Target("launches", counts.launches, at_most=1500),
        Target("PartialLabelLoss's launches", count(partial_labels, logits.shape).launches),
    ]
    return result


def _growth(setup: Setup) -> Comparison:
    criterion, contenders = ShapeLoss(default_model(setup)), {}
    for name, zoom in (("2×2×192×160×80", 1), ("ten times the voxels", 10 ** (1 / 3))):
        logits, labels = batch(setup, zoom)
        loss = partial(criterion, logits, labels, spacing=(1 / zoom,) * 3)
        contenders[name] = backward(loss, logits)
    result = compare("One model, as the image grows", contenders, replace(setup, repeats=3))
    result.targets = [
        Target(f"growth of {what}", ratio, at_most=12)
        for what, ratio in ratios(result, *reversed(contenders)).items()
    ]
    return result
