"""`ShapeModel.refine` beside the network whose prediction it corrects."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.speed.measure import Comparison, Setup, Target, compare, ratios
from benchmarks.speed.networks import SPACING, batch, default_model, nnunet_sized

NETWORK = "an nnU-Net-sized U-Net, forward"


def run(setup: Setup) -> Iterator[Comparison]:
    logits = batch(setup)[0].detach()[:1]
    contenders = {
        "refine": partial(default_model(setup).refine, logits, spacing=SPACING),
        NETWORK: partial(nnunet_sized(setup).eval(), logits[:, :1]),
    }
    with torch.no_grad():
        result = compare("One volume of 192×160×80", contenders, replace(setup, repeats=1))
    ratio = ratios(result, "refine", NETWORK)["time"]
    result.targets = [Target("time over the network's", ratio, at_most=1)]
    yield result
