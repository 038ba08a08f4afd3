"""What `ShapePriorLoss` makes of two correct kidneys, with a model of single healthy ones."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.anatomy.data import fitted, healthy_kidneys, kidney_scans, load
from benchmarks.tables import table
from shapeloss import ShapePriorLoss
from shapeloss.geometry.components import find_pieces

SPACING = 4.0


def run(data: Path, split: str) -> str:
    """Nothing is tuned here, so every scan with two kidneys is used whatever the split."""
    model = fitted("kidney", load(healthy_kidneys, data))
    prior, rows = ShapePriorLoss(model, spacing=(SPACING,) * 3, ramp_steps=0), []
    for case in load(kidney_scans, data):
        shape = np.rint(np.multiply(case.labels.shape, case.spacing) / SPACING).astype(int)
        labels = F.interpolate(case.labels[None, None], shape.tolist())[0, 0].numpy()
        pieces = find_pieces(labels > 0)
        largest = np.argsort(-pieces.sizes)[:2]
        kidneys = [torch.from_numpy(pieces.mask([piece]) & (labels == 1)) for piece in largest]
        if len(kidneys) == 2 and all(kidney.any() for kidney in kidneys):
            alone = np.mean([_judge(prior, [kidney]) for kidney in kidneys], 0)
            rows.append([alone, _judge(prior, kidneys)])
    cells = [
        [name, f"{np.median(cost):.4f}", f"{cost.max():.3f}", (pushed > 0.5).sum()]
        for name, (cost, pushed) in zip(
            ("Each alone", "Both"), np.transpose(rows, (1, 2, 0)), strict=True
        )
    ]
    return table([f"{len(rows)} pairs", "Median cost", "Highest", "A kidney is erased"], cells)


def _judge(prior: ShapePriorLoss, kidneys: list[Tensor]) -> tuple[float, float]:
    """The cost at logits of ±6, and the largest share of a kidney that its gradient pushes out."""
    logits = (12.0 * torch.stack(kidneys).any(0) - 6)[None, None].requires_grad_()
    cost = prior(logits)
    (gradient,) = torch.autograd.grad(cost, logits)
    return cost.item(), max(
        (gradient[0, 0][kidney] > 0).float().mean().item() for kidney in kidneys
    )
