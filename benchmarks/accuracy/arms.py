"""The losses to compare. `boundary,weight=0.1` names the arm `boundary` with an option."""

import ast
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

import shapeloss as sl
from benchmarks.accuracy.tasks import Task
from benchmarks.augmentation import UNLABELLED
from benchmarks.training import Criterion
from shapeloss.losses.shape import GROUPS


class Plan(NamedTuple):
    """What an arm may choose: its loss, and the model of a second head if it wants one."""

    criterion: Criterion
    head: sl.ShapeModel | None = None


def shape(task: Task, seed: int, **options) -> Plan:
    return Plan(sl.ShapeLoss(spacing=task.spacing, **_with_weights(options)))


def one_head(task: Task, seed: int, **options) -> Plan:
    return Plan(sl.ShapeLoss(task.shape_model(seed), **_with_weights(options)))


def two_heads(task: Task, seed: int, **options) -> Plan:
    return one_head(task, seed, **options)._replace(head=task.shape_model(seed))


def paper(task: Task, seed: int, **options) -> Plan:
    model = task.shape_model(seed)
    return Plan(sl.ShapeLoss.paper(model, **_with_weights(options)), model)


def more_ce(task: Task, seed: int, weight: float = 0.15) -> Plan:
    """Plain cross-entropy in the place of `ShapeLoss`'s voxel term, calibrated and ramped alike."""
    return _beside_dice_ce(_cross_entropy, weight, calibration="running", ramp_steps=200)


def boundary(task: Task, seed: int, weight: float) -> Plan:
    """Distances are in voxels, so that one grid of weights suits every task."""
    return _beside_dice_ce(sl.BoundaryLoss(), weight, ramp_steps=task.dataset.steps // 2)


def hausdorff(task: Task, seed: int, weight: float) -> Plan:
    return _beside_dice_ce(sl.HausdorffLoss(), weight, ramp_steps=task.dataset.steps // 2)


RECIPES: dict[str, Callable[..., Plan]] = {
    "dice-ce": lambda task, seed: Plan(sl.DiceCrossEntropyLoss()),
    "shape": shape,
    "one-head": one_head,
    "two-heads": two_heads,
    "paper": paper,
    "more-ce": more_ce,
    "boundary": boundary,
    "hausdorff": hausdorff,
    "ce": lambda task, seed: Plan(_cross_entropy),
    "mse": lambda task, seed: Plan(_squared_error),
    "amplified-ce": lambda task, seed, **options: Plan(sl.AmplifiedCrossEntropyLoss(**options)),
    "amplified-mse": lambda task, seed, **options: Plan(sl.AmplifiedMSELoss(**options)),
}


def plan(task: Task, arm: str, seed: int) -> Plan:
    name, *settings = arm.split(",")
    if name not in RECIPES:
        raise ValueError(f"There is no arm {name!r}. Choose from {', '.join(RECIPES)}.")
    options = {key: ast.literal_eval(value) for key, value in (s.split("=") for s in settings)}
    return RECIPES[name](task, seed, **options)


def _with_weights(options: dict) -> dict:
    """`ShapeLoss`'s keywords. Options that name its groups become its `weights`."""
    weights = {group: options.pop(group) for group in GROUPS if group in options}
    return options | ({"weights": weights} if weights else {})


def _beside_dice_ce(term: Criterion, weight: float, **options) -> Plan:
    base = sl.DiceCrossEntropyLoss()
    return Plan(sl.CompositeLoss({"term": term}, weights={"term": weight}, base=base, **options))


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels[:, 0], ignore_index=UNLABELLED)


def _squared_error(logits: Tensor, labels: Tensor) -> Tensor:
    truth = logits.new_zeros(logits.shape).scatter_(1, labels.clamp(min=0), 1)
    return (logits.softmax(1) - truth).square().mean(1, keepdim=True)[labels != UNLABELLED].mean()
