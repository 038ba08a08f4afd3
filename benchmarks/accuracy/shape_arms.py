"""The arms that use a shape model. `masks` is `"own"` or `"other"`, as for `shape_model`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.accuracy.arm import Arm
from benchmarks.accuracy.arms import HEADS, ORGANS, hard_labels, self_training
from benchmarks.accuracy.registry import get_arm, register
from benchmarks.accuracy.shape_models import count_masks, shape_model
from benchmarks.accuracy.tasks import Task
from shapeloss import ShapeLoss, ShapePriorLoss, WithDistanceHead

TABLE_2 = ("kidney-200",)
# Table 3 is on aligned scans, and the hippocampi are cropped alike.
TABLE_3 = ("hippocampus-8",)


@register(ORGANS)
def shape(masks: str = "own", **weights: float) -> Arm:
    """`ShapeLoss` with its defaults, on the plain network."""
    return _supervised(partial(ShapeLoss, weights=weights or None), masks=masks, head=False)


@register(("kidney-200", "hippocampus-all"))
def shape_two_heads(**weights: float) -> Arm:
    return _supervised(partial(ShapeLoss, weights=weights or None))


@register(TABLE_2 + TABLE_3)
def sdm_l1(weight: float = 0.3) -> Arm:
    return _supervised(partial(ShapeLoss, weights={"sdm": weight}, calibration=None))


@register(TABLE_2)
def sdm_l2(weight: float = 0.3) -> Arm:
    return _supervised(partial(ShapeLoss, weights={"sdm": weight}, calibration=None, norm="l2"))


@register(TABLE_2)
def features() -> Arm:
    return _supervised(partial(ShapeLoss.paper, calibration=None))


@register(TABLE_2)
def features_calibrated() -> Arm:
    return _supervised(ShapeLoss.paper)


@register(TABLE_3)
def aligned_modes() -> Arm:
    return _supervised(partial(ShapeLoss.paper, calibration=None), pose="none")


@register(TABLE_3)
def aligned_modes_calibrated() -> Arm:
    return _supervised(ShapeLoss.paper, pose="none")


@register(ORGANS)
def refine(of: str = "dice-ce", masks: str = "own", **options: Any) -> Arm:
    return Arm(
        baseline=of,
        source=get_arm(of),
        correction=lambda task, logits: partial(
            shape_model(task, masks).refine, labels=range(1, task.dataset.classes), **options
        ),
        masks_seen=partial(count_masks, masks=masks),
    )


@register(HEADS)
def prior(masks: str = "own", **options: Any) -> Arm:
    """`ShapePriorLoss` on the unlabelled scans, and no pseudo-labels."""
    return Arm(
        baseline="self-training",
        prior=lambda task: ShapePriorLoss(shape_model(task, masks), **options),
        masks_seen=partial(count_masks, masks=masks),
    )


@register(HEADS)
def self_training_and_prior(masks: str = "own", **options: Any) -> Arm:
    alone = prior(masks, **options)
    return replace(
        self_training(), prior=alone.prior, baseline=alone.baseline, masks_seen=alone.masks_seen
    )


@register(HEADS)
def refined_self_training(masks: str = "own", **options: Any) -> Arm:
    """Self-training whose teacher's predictions go through `refine`."""
    teacher = refine(masks=masks, **options)
    return replace(
        self_training(), source=teacher, baseline="self-training", masks_seen=teacher.masks_seen
    )


@register(HEADS)
def screened_self_training(masks: str = "own", keep: float = 0.7) -> Arm:
    """Self-training on the share of the pseudo-labels that `score` finds most plausible."""

    def screened(task: Task, logits: Tensor) -> Tensor:
        labels, model = hard_labels(task, logits), shape_model(task, masks)
        scores = torch.cat([model.score(part) for part in labels.split(8)])
        labels[scores.argsort()[round(keep * len(scores)) :]] = -100
        return labels

    return replace(
        self_training(),
        pseudo_labels=screened,
        baseline="self-training",
        masks_seen=partial(count_masks, masks=masks),
    )


@register(HEADS)
def screened_and_prior(masks: str = "own") -> Arm:
    return replace(screened_self_training(masks), prior=prior(masks).prior)


def _supervised(
    loss: Callable[..., ShapeLoss], *, masks: str = "own", pose: str = "stn", head: bool = True
) -> Arm:
    model = partial(shape_model, masks=masks, pose=pose)
    arm = Arm(
        criterion=lambda task: loss(model(task)), masks_seen=partial(count_masks, masks=masks)
    )
    if not head:
        return arm
    return replace(arm, wrap=lambda net, task: WithDistanceHead(net, model(task), layer="head"))
