"""The whole `ShapeLoss`, forward and backward, with the target's distance maps and no ramp."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare, ratios
from benchmarks.speed.networks import SPACING, batch, default_model
from shapeloss import DiceCrossEntropyLoss, ShapeLoss, TwoHeadedOutput, signed_distance

OURS, PEER = "ShapeLoss", "MONAI's DiceCELoss"


def run(setup: Setup) -> Iterator[Comparison]:
    from monai.losses import DiceCELoss

    logits, labels = batch(setup)
    sdm = signed_distance(labels.roll(3, 2), spacing=SPACING).requires_grad_()
    options = {"to_onehot_y": True, "softmax": True, "include_background": False}
    one_head, two_heads = (
        ShapeLoss(default_model(setup), spacing=SPACING, ramp_steps=0) for _ in range(2)
    )
    contenders = {
        OURS: backward(partial(one_head, logits, labels), logits),
        "with two heads": backward(
            partial(two_heads, TwoHeadedOutput(logits, sdm), labels), logits, sdm
        ),
        "its Dice + CE alone": backward(partial(DiceCrossEntropyLoss(), logits, labels), logits),
        PEER: backward(partial(DiceCELoss(**options), logits, labels), logits),
    }
    result = compare("The loss of 2×2×192×160×80", contenders, setup)
    result.targets = [
        Target(f"{what} over DiceCELoss's", ratio, at_most=1.5)
        for what, ratio in ratios(result, OURS, PEER).items()
    ]
    assert one_head.coverage()["whole"] == 1, "a skipped sample would flatter the timing"
    yield result
    yield _growth(one_head, setup)


def _growth(criterion: ShapeLoss, setup: Setup) -> Comparison:
    contenders = {}
    for name, zoom in (("2×2×192×160×80", 1), ("ten times the voxels", 10 ** (1 / 3))):
        logits, labels = batch(setup, zoom)
        loss = partial(criterion, logits, labels, spacing=(1 / zoom,) * 3)
        contenders[name] = backward(loss, logits)
    result = compare("ShapeLoss as the image grows", contenders, replace(setup, repeats=3))
    result.targets = [
        Target(f"growth of {what}", ratio, at_most=12)
        for what, ratio in ratios(result, *reversed(contenders)).items()
    ]
    return result
