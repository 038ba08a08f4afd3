"""What the items share beyond masks: a default shape model, a batch and MONAI's loss."""

import functools

import torch
from torch import Tensor, nn

from benchmarks.speed.inputs import GRID, kidney, kidneys
from benchmarks.speed.measure import Setup, threads
from shapeloss import ShapeModel, fit_shape_model

SPACING = (1.0, 1.0, 1.0)
MONAI = "MONAI's DiceCELoss"


def monai_loss() -> nn.Module:
    from monai.losses import DiceCELoss

    return DiceCELoss(to_onehot_y=True, softmax=True, include_background=False)


@functools.cache
@threads(2)
def default_model(setup: Setup) -> ShapeModel:
    """A default fit on 40 kidneys, which gives the full 32 modes."""
    masks, spacings = zip(*kidneys(setup)[:40], strict=True)
    return fit_shape_model(masks, spacing=spacings, device=setup.device, progress=False)


def batch(setup: Setup, zoom: float = 1) -> tuple[Tensor, Tensor]:
    """Noisy logits `(2, 2, *S)` of a slightly misplaced kidney, and its labels `(2, 1, *S)`."""
    mask = kidney(setup, tuple(round(size * zoom) for size in GRID), (1 / zoom,) * 3)
    labels = torch.cat([mask, mask.flip(3)]).long()
    odds = 8 * labels.roll(3, 2) - 4.0
    logits = torch.cat([-odds, odds], 1) + torch.randn(2, 2, *mask.shape[2:], device=setup.device)
    return logits.requires_grad_(), labels
