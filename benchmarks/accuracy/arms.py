"""The baselines, what a user would try without a shape model, and the amplified losses."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.arm import Arm, Correction, Criterion
from benchmarks.accuracy.registry import get_arm, register
from benchmarks.accuracy.scoring import foreground_odds
from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.training import arm_logits
from shapeloss import band_weight_map, error_weight_map, metrics
from shapeloss.losses.amplified import AmplifiedCrossEntropyLoss, AmplifiedMSELoss
from shapeloss.losses.dice_ce import dice_cross_entropy

FEW_LABELS = ("hippocampus-8", "kidney-10", "heads-20")
ORGANS = (*FEW_LABELS, "hippocampus-all", "kidney-200")
HEADS, OCT = ("heads-20",), ("oct",)
REAL_AND_FEW = ("hippocampus-8", "heads-20")


@register(ORGANS)
def dice_ce() -> Arm:
    return Arm(baseline=None)


@register(REAL_AND_FEW)
def hausdorff(weight: float = 0.02) -> Arm:
    """Dice + CE plus MONAI's `HausdorffDTLoss`."""
    from monai.losses import HausdorffDTLoss

    return Arm(
        criterion=lambda task: _beside_dice_ce(
            HausdorffDTLoss(include_background=True), weight, task
        )
    )


@register(REAL_AND_FEW)
def boundary(weight: float = 0.1) -> Arm:
    """Dice + CE plus MONAI's `BoundaryLoss`."""
    from monai.losses import BoundaryLoss

    return Arm(criterion=lambda task: _beside_dice_ce(BoundaryLoss(), weight, task))


@register(ORGANS)
def largest_component(of: str = "dice-ce") -> Arm:
    return Arm(baseline=of, source=get_arm(of), correction=lambda task, logits: keep_largest)


@register(FEW_LABELS)
def threshold(of: str = "dice-ce") -> Arm:
    """The threshold with the best validation Dice, so its validation scores flatter it."""
    return Arm(baseline=of, source=get_arm(of), correction=tuned_threshold)


@register(FEW_LABELS)
def threshold_and_largest(of: str = "dice-ce") -> Arm:
    """The largest component, at the threshold that suits it best on validation."""
    return Arm(
        baseline=of,
        source=get_arm(of),
        correction=lambda task, logits: tuned_threshold(task, logits, then=keep_largest),
    )


@register(("kidney-10", "heads-20"))
def self_training(teacher: str = "dice-ce", warm_start: bool = False) -> Arm:
    """A student learns from the labels, and from its teacher's masks of the unlabelled scans."""
    return Arm(source=get_arm(teacher), pseudo_labels=hard_labels, warm_start=warm_start)


@register(OCT)
def ce() -> Arm:
    return Arm(baseline=None, criterion=lambda task: _plain_cross_entropy)


@register(OCT)
def mse() -> Arm:
    return Arm(baseline=None, criterion=lambda task: _plain_squared_error)


@register(OCT)
def amplified_ce(**options: float) -> Arm:
    return Arm(baseline="ce", criterion=lambda task: AmplifiedCrossEntropyLoss(**options))


@register(OCT)
def amplified_ce_steep(peak: float = 32.0) -> Arm:
    def criterion(task: Task) -> Criterion:
        return AmplifiedCrossEntropyLoss(band_weight_map(task.test.images.shape[-1], peak=peak))

    return Arm(baseline="ce", criterion=criterion)


@register(OCT)
def amplified_ce_paper() -> Arm:
    return Arm(baseline="ce", criterion=lambda task: AmplifiedCrossEntropyLoss.paper())


@register(OCT)
def amplified_mse(**options: float) -> Arm:
    return Arm(baseline="mse", criterion=lambda task: AmplifiedMSELoss(**options))


@register(OCT)
def amplified_mse_paper() -> Arm:
    return Arm(baseline="mse", criterion=lambda task: AmplifiedMSELoss.paper())


@register(OCT)
def error_map_ce(peak: float = 8.0) -> Arm:
    """Amplified CE, by the columns in which plain CE errs on the validation scans."""

    def criterion(task: Task) -> Criterion:
        images, labels = task.validation[1:]
        odds = foreground_odds(arm_logits(task, get_arm("ce"), 0, images)).cpu()
        weight_map = error_weight_map(
            odds[:, 0].sigmoid(), labels[:, 0], peak=peak, sigma=3.0, pool_axes=(0,)
        )
        return AmplifiedCrossEntropyLoss(weight_map)

    return Arm(baseline="ce", criterion=criterion)


def hard_labels(task: Task, logits: Tensor) -> Tensor:
    """The mask that is scored, with the likeliest foreground class at each of its voxels."""
    inside = foreground_odds(logits) > 0
    if logits.shape[1] <= 2:
        return inside.long()
    return inside * (1 + logits[:, 1:].argmax(1, keepdim=True))


def keep_largest(logits: Tensor) -> Tensor:
    masks = (foreground_odds(logits)[:, 0] > 0).cpu().numpy()
    strays = masks & ~np.stack([metrics.largest_component(mask) for mask in masks])
    return _shifted(logits, -1e4 * torch.as_tensor(strays[:, None], device=logits.device))


def tuned_threshold(task: Task, logits: Tensor, then: Correction = lambda x: x) -> Correction:
    """The shift of the log-odds that, followed by `then`, gives the best validation Dice."""
    odds, truths = foreground_odds(logits).cpu(), task.validation.labels.numpy() > 0

    def quality(shift: float) -> float:
        return np.mean(list(map(metrics.dice, then(odds + shift).numpy() > 0, truths)))

    coarse = max(range(-8, 9, 2), key=quality)
    best = max((coarse + step / 2 for step in range(-3, 4)), key=quality)
    return lambda logits: then(_shifted(logits, best))


def _shifted(logits: Tensor, shift: Tensor | float) -> Tensor:
    """Add to the foreground's log-odds."""
    if logits.shape[1] == 1:
        return logits + shift
    return torch.cat([logits[:, :1], logits[:, 1:] + shift], dim=1)


def _beside_dice_ce(term: nn.Module, weight: float, task: Task) -> Criterion:
    """Add a term on the whole foreground, ramped in over the first half of the training."""
    calls = 0

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        extra = term(foreground_odds(logits).sigmoid(), (labels > 0).float())
        return dice_cross_entropy(logits, labels) + weight * min(2 * calls / task.steps, 1) * extra

    return criterion


def _plain_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels[:, 0])


def _plain_squared_error(logits: Tensor, labels: Tensor) -> Tensor:
    return F.mse_loss(logits.softmax(1), torch.zeros_like(logits).scatter_(1, labels, 1))
