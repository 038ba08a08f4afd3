"""The methods to compare. `boundary,weight=0.1` names the arm `boundary` with an option.

Most plan a training, from `(task, seed, **options)`. Those in `COMPLETING` need no network, and
give probabilities from `(task, images, partial labels, **options)`.
"""

import ast
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import shapeloss as sl
from benchmarks.accuracy import peers
from benchmarks.accuracy.tasks import Task
from benchmarks.accuracy.tuned import TUNED
from benchmarks.augmentation import UNLABELLED
from benchmarks.caching import cached
from benchmarks.training import LEARNING_RATE, Criterion
from shapeloss.losses.shape import GROUPS


class Plan(NamedTuple):
    """What an arm may choose about its training.

    Attributes:
        head: The model of a second head, if it wants one.
        labels: `(N, 1, *S)`, in the place of the annotator's.
        start: An arm whose network to go on from, for half as many steps again.
        relabel: Gives the labels from that network's logits.
        rows: The scans to use.
    """

    criterion: Criterion
    head: sl.ShapeModel | None = None
    labels: Tensor | None = None
    start: str | None = None
    relabel: Callable[[Tensor], Tensor] | None = None
    rows: Tensor | slice = slice(None)
    learning_rate: float = LEARNING_RATE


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
    return _beside_dice_ce(peers.cross_entropy, weight, calibration="running", ramp_steps=200)


def boundary(task: Task, seed: int, weight: float) -> Plan:
    """Distances are in voxels, so that one grid of weights suits every task."""
    return _beside_dice_ce(sl.BoundaryLoss(), weight, ramp_steps=task.dataset.steps // 2)


def hausdorff(task: Task, seed: int, weight: float) -> Plan:
    return _beside_dice_ce(sl.HausdorffLoss(), weight, ramp_steps=task.dataset.steps // 2)


def dense(task: Task, seed: int, count: int | None = None) -> Plan:
    """The full masks. With `count`, that many, each of another patient if there are enough."""
    labels = task.labelled(seed).labels
    rows = torch.linspace(0, len(labels) - 1, count or len(labels)).round().long()
    return Plan(sl.DiceCrossEntropyLoss(), labels=labels, rows=rows)


def partial_loss(task: Task, seed: int, dice: float = 0.0, rate: float = LEARNING_RATE) -> Plan:
    return Plan(partial(peers.partial_loss, dice=dice), learning_rate=rate)


def size_prior(
    task: Task, seed: int, weight: float, adjust: float = 0.0, dice: float = 0.0
) -> Plan:
    labels, shares = task.annotated(seed).to(task.device), task.class_shares(seed).to(task.device)
    counts = labels[labels != UNLABELLED].bincount()
    offsets = adjust * (counts / counts.sum() / shares).log()
    return Plan(peers.SizePrior(shares, weight, offsets, dice))


def self_training(task: Task, seed: int, source: str = "partial-loss", sure: float = 0.0) -> Plan:
    """Go on from `source`, with the largest pieces of its predictions as labels."""

    def relabel(logits: Tensor) -> Tensor:
        sureness, predicted = logits.softmax(1).max(1)
        kept, labels = peers.largest_pieces(predicted), task.annotated(seed)
        guessed = kept.masked_fill((sureness < sure) & (kept == predicted), UNLABELLED)[:, None]
        return torch.where(labels == UNLABELLED, guessed, labels)

    return Plan(sl.DiceCrossEntropyLoss(), start=source, relabel=relabel)


def shape_loss(task: Task, seed: int, masks: int | None = None, **options) -> Plan:
    model = task.shape_model(seed, count=masks)
    return Plan(sl.PartialLabelLoss(model, spacing=task.spacing, **options))


def trained_on(task: Task, seed: int, source: str, sure: float = 0.0) -> Plan:
    """A completion as dense labels, but for the voxels of which it is less than `sure`."""
    probabilities = completion(task, source, task.labelled(seed).images, task.annotated(seed))
    sureness, labels = probabilities.max(1, keepdim=True)
    return Plan(sl.DiceCrossEntropyLoss(), labels=labels.masked_fill(sureness < sure, UNLABELLED))


def walker(task: Task, images: Tensor, labels: Tensor, **options: float) -> Tensor:
    pairs = zip(images[:, 0], labels[:, 0].numpy(), strict=True)
    return torch.stack([peers.walk(*pair, task.dataset.classes, **options) for pair in pairs])


def interpolation(task: Task, images: Tensor, labels: Tensor, taper: float) -> Tensor:
    masks = np.stack([peers.interpolate(volume, 2, taper) for volume in labels[:, 0].numpy()])
    return torch.as_tensor(np.stack([~masks, masks], 1)).float()


def complete(task: Task, images: Tensor, labels: Tensor) -> Tensor:
    return task.shape_model().complete(labels, spacing=task.spacing)


def complete_with_walker(task: Task, images: Tensor, labels: Tensor) -> Tensor:
    logits = completion(task, "walker", images, labels).log()
    return task.shape_model().complete(labels, logits=logits, spacing=task.spacing)


COMPLETING = {
    "walker": walker,
    "interpolation": interpolation,
    "complete": complete,
    "complete-with-walker": complete_with_walker,
}
ARMS: dict[str, Callable[..., Plan | Tensor]] = {
    "dice-ce": lambda task, seed: Plan(sl.DiceCrossEntropyLoss()),
    "shape": shape,
    "one-head": one_head,
    "two-heads": two_heads,
    "paper": paper,
    "more-ce": more_ce,
    "boundary": boundary,
    "hausdorff": hausdorff,
    "ce": lambda task, seed: Plan(peers.cross_entropy),
    "mse": lambda task, seed: Plan(peers.squared_error),
    "amplified-ce": lambda task, seed, **options: Plan(sl.AmplifiedCrossEntropyLoss(**options)),
    "amplified-mse": lambda task, seed, **options: Plan(sl.AmplifiedMSELoss(**options)),
    "dense": dense,
    "partial-loss": partial_loss,
    "size-prior": size_prior,
    "self-training": self_training,
    "size-then-self-training": partial(self_training, source="size-prior"),
    "shape-loss": shape_loss,
    "trained-on-walker": partial(trained_on, source="walker"),
    "trained-on-complete": partial(trained_on, source="complete"),
    "trained-on-complete-with-walker": partial(trained_on, source="complete-with-walker"),
    **COMPLETING,
}


class Arm(NamedTuple):
    """An arm on one task.

    Attributes:
        call: The arm's function, with the task and all options filled in.
        tuned: The options that come from `tuned.py`, since the arm's name leaves them open.
        key: The name followed by those options, under which its results are cached.
    """

    call: Callable[..., Plan | Tensor]
    tuned: dict[str, Any]
    key: str


def read_arm(task: Task, arm: str) -> Arm:
    name, *settings = arm.split(",")
    if name not in ARMS:
        raise ValueError(f"There is no arm {name!r}. Choose from {', '.join(ARMS)}.")
    given = {key: ast.literal_eval(value) for key, value in (s.split("=") for s in settings)}
    tuned = {k: v for k, v in TUNED.get(task.name, {}).get(name, {}).items() if k not in given}
    key = ",".join([arm, *(f"{option}={value}" for option, value in tuned.items())])
    return Arm(partial(ARMS[name], task, **given, **tuned), tuned, key)


def completes(arm: str) -> bool:
    return arm.partition(",")[0] in COMPLETING


def completion(task: Task, arm: str, images: Tensor, labels: Tensor) -> Tensor:
    """The arm's probabilities `(N, C, *S)`, from the cache if they are there."""
    call, _, key = read_arm(task, arm)
    file = f"{key}_labels-{zlib.crc32(labels.numpy().tobytes()):x}.pt"
    return cached(task.cache / "accuracy" / task.name / file, partial(call, images, labels))


def _with_weights(options: dict) -> dict:
    """`ShapeLoss`'s keywords. Options that name its groups become its `weights`."""
    weights = {group: options.pop(group) for group in GROUPS if group in options}
    return options | ({"weights": weights} if weights else {})


def _beside_dice_ce(term: Criterion, weight: float, **options) -> Plan:
    base = sl.DiceCrossEntropyLoss()
    return Plan(sl.CompositeLoss({"term": term}, weights={"term": weight}, base=base, **options))
