"""`BoundaryLoss` and `HausdorffLoss` beside MONAI's, forward and backward."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare, ratios
from benchmarks.speed.networks import SPACING, batch
from shapeloss import BoundaryLoss, HausdorffLoss

PEER = "MONAI's HausdorffDTLoss"


def run(setup: Setup) -> Iterator[Comparison]:
    from monai import losses

    logits, labels = batch(setup)
    options = {"to_onehot_y": True, "softmax": True, "include_background": False}
    criteria = {
        "BoundaryLoss": BoundaryLoss(spacing=SPACING),
        "HausdorffLoss": HausdorffLoss(spacing=SPACING),
        "MONAI's BoundaryLoss": losses.BoundaryLoss(**options),
        PEER: losses.HausdorffDTLoss(**options),
    }
    work = {name: backward(partial(c, logits, labels), logits) for name, c in criteria.items()}
    result = compare("The loss of 2×2×192×160×80", work, replace(setup, repeats=3))
    result.targets = [
        Target(f"{name}'s speed over HausdorffDTLoss's", ratios(result, PEER, name)["time"], 10)
        for name in ("BoundaryLoss", "HausdorffLoss")
    ]
    yield result
