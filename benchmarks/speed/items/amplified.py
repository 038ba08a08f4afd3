"""The amplified losses beside the plain ones, forward and backward, at the paper's size."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.speed.measure import Comparison, Setup, Target, backward, compare
from shapeloss import AmplifiedCrossEntropyLoss, AmplifiedMSELoss, band_weight_map


def run(setup: Setup) -> Iterator[Comparison]:
    logits = torch.randn(2, 2, 496, 512, device=setup.device, requires_grad=True)
    labels = (torch.rand(2, 496, 512, device=setup.device) < 0.1).long()
    band = band_weight_map(512).to(setup.device)

    def one_hot() -> torch.Tensor:
        return torch.zeros_like(logits).scatter_(1, labels[:, None], 1)

    def literal_ce() -> torch.Tensor:
        y, p = one_hot(), logits.softmax(1)
        return -(y * p.log()).sum(1).mean() - 8 * (band * y * (band * p).log()).sum(1).mean()

    def literal_mse() -> torch.Tensor:
        y, p = one_hot(), logits.softmax(1)
        return F.mse_loss(p, y) + F.mse_loss(band * p, band * y)

    ce, mse = AmplifiedCrossEntropyLoss(), AmplifiedMSELoss()
    cases = {
        "CE": (lambda: ce(logits, labels), lambda: F.cross_entropy(logits, labels), literal_ce),
        "MSE": (
            lambda: mse(logits, labels),
            lambda: F.mse_loss(logits.softmax(1), one_hot()),
            literal_mse,
        ),
    }
    for name, losses in cases.items():
        names = ("amplified", "plain", "eq. 4 written literally")
        contenders = {n: backward(loss, logits) for n, loss in zip(names, losses, strict=True)}
        result = compare(f"{name}, 2×2×496×512", contenders, setup)
        ratio = result.seconds["amplified"] / result.seconds["plain"]
        result.targets = [Target("time over the plain loss's", ratio, at_most=1.1)]
        yield result
