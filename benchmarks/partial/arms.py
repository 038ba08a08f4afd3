"""The arms. Each gives label maps for held-out scans, most by way of a trained network.

An arm is written `NAME` or `NAME,OPTION=VALUE,...`. Other options come from `tuned.py`.
"""

import ast
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.augmentation import UNLABELLED
from benchmarks.caching import cached
from benchmarks.datasets import Cases
from benchmarks.partial import peers
from benchmarks.partial.tasks import Task
from benchmarks.partial.training import Plan, build_network, train
from benchmarks.partial.tuned import TUNED
from benchmarks.training import predict
from shapeloss import DiceCrossEntropyLoss, PartialLabelLoss

TRAINED: dict[str, Callable[..., Plan]] = {}
"""`(task, seed, **options)` gives the plan of a training."""
COMPLETING: dict[str, Callable[..., Tensor]] = {}
"""`(task, images, partial labels, **options)` gives probabilities, with no network."""


def _register(table: dict[str, Callable]) -> Callable:
    return lambda arm: table.setdefault(arm.__name__.replace("_", "-"), arm)


@_register(COMPLETING)
def walker(task: Task, images: Tensor, labels: Tensor, **options: float) -> Tensor:
    pairs = zip(images[:, 0], labels[:, 0].numpy(), strict=True)
    return torch.stack([peers.walk(*pair, task.dataset.classes, **options) for pair in pairs])


@_register(COMPLETING)
def interpolation(task: Task, images: Tensor, labels: Tensor, taper: float) -> Tensor:
    masks = np.stack([peers.interpolate(volume, 2, taper) for volume in labels[:, 0].numpy()])
    return torch.as_tensor(np.stack([~masks, masks], 1)).float()


@_register(COMPLETING)
def complete(task: Task, images: Tensor, labels: Tensor) -> Tensor:
    return task.shape_model().complete(labels, spacing=task.spacing)


@_register(COMPLETING)
def complete_with_walker(task: Task, images: Tensor, labels: Tensor) -> Tensor:
    logits = completion(task, "walker", images, labels).log()
    return task.shape_model().complete(labels, logits=logits, spacing=task.spacing)


@_register(TRAINED)
def dense(task: Task, seed: int, count: int | None = None) -> Plan:
    """With `count`, that many scans, each of another patient if there are enough."""
    labels = task.parts.training.labels
    rows = None if count is None else torch.linspace(0, len(labels) - 1, count).round().long()
    return Plan(labels, DiceCrossEntropyLoss(), rows=rows)


@_register(TRAINED)
def partial_loss(task: Task, seed: int, dice: float = 0.0, rate: float = 1e-2) -> Plan:
    return Plan(_given(task, seed), partial(peers.partial_loss, dice=dice), learning_rate=rate)


@_register(TRAINED)
def size_prior(
    task: Task, seed: int, weight: float, adjust: float = 0.0, dice: float = 0.0
) -> Plan:
    labels, shares = _given(task, seed), task.class_shares()
    counts = labels[labels != UNLABELLED].bincount()
    offsets = adjust * (counts / counts.sum() / shares).log()
    return Plan(labels, peers.SizePrior(shares, weight, offsets, dice))


@_register(TRAINED)
def self_training(task: Task, seed: int, source: str = "partial-loss", sure: float = 0.0) -> Plan:
    """Go on from `source`, with the largest pieces of its predictions as labels."""
    net = network(task, source, seed)
    sureness, predicted = predict(net, task.parts.training.images).softmax(1).max(1)
    kept = peers.largest_pieces(predicted)
    guessed = kept.masked_fill((sureness < sure) & (kept == predicted), UNLABELLED)[:, None]
    labels = _given(task, seed)
    return Plan(torch.where(labels == UNLABELLED, guessed, labels), DiceCrossEntropyLoss(), net)


@_register(TRAINED)
def size_then_self_training(task: Task, seed: int, sure: float = 0.0) -> Plan:
    return self_training(task, seed, "size-prior", sure)


@_register(TRAINED)
def shape_loss(
    task: Task, seed: int, masks: int | None = None, length: float = 1.0, **options: Any
) -> Plan:
    """A `length` of 1.5 gives it as many steps as the arms that train twice."""
    criterion = PartialLabelLoss(task.shape_model(masks), spacing=task.spacing, **options)
    return Plan(_given(task, seed), criterion, length=length)


def _trained_on(source: str, task: Task, seed: int, sure: float = 0.0) -> Plan:
    """A completion as dense labels, but for the voxels of which it is less than `sure`."""
    probabilities = completion(task, source, task.parts.training.images, _given(task, seed))
    sureness, labels = probabilities.max(1, keepdim=True)
    return Plan(labels.masked_fill(sureness < sure, UNLABELLED), DiceCrossEntropyLoss())


for _source in ("walker", "complete", "complete-with-walker"):
    TRAINED[f"trained-on-{_source}"] = partial(_trained_on, _source)


@_register(TRAINED)
def completed_again(task: Task, seed: int) -> Plan:
    """Go on from `trained-on-complete`, with that network's logits as evidence."""
    net = network(task, "trained-on-complete", seed)
    logits = predict(net, task.parts.training.images)
    again = task.shape_model().complete(_given(task, seed), logits=logits, spacing=task.spacing)
    return Plan(again.max(1, keepdim=True).indices, DiceCrossEntropyLoss(), net)


def read_arm(task: Task, arm: str) -> tuple[str, dict[str, Any]]:
    """The name, and all options."""
    name, *settings = arm.split(",")
    if name not in TRAINED | COMPLETING:
        raise ValueError(
            f"There is no arm {name!r}. Choose from {', '.join(TRAINED | COMPLETING)}."
        )
    given = {key: ast.literal_eval(value) for key, value in (s.split("=") for s in settings)}
    return name, TUNED.get(task.name, {}).get(name, {}) | given


def network(task: Task, arm: str, seed: int) -> nn.Module:
    """The arm's trained network, from the cache if it is there."""
    name, options = read_arm(task, arm)
    # Dense labels are the same in all tasks on the same scans.
    owner = (
        f"{task.dataset.scans.__name__}{task.setup.endings[0]}" if name == "dense" else task.name
    )
    path = task.cache / "partial" / owner / f"{_key(name, options)}_seed-{seed}.pt"
    weights = cached(
        path, lambda: train(task, TRAINED[name](task, seed, **options), seed).state_dict()
    )
    net = build_network(task, seed)
    net.load_state_dict(weights)
    return net.eval()


def completion(task: Task, arm: str, images: Tensor, labels: Tensor) -> Tensor:
    """The arm's probabilities `(N, C, *S)`, from the cache if they are there."""
    name, options = read_arm(task, arm)
    file = f"{_key(name, options)}_labels-{zlib.crc32(labels.numpy().tobytes()):x}.pt"
    compute = partial(COMPLETING[name], task, images, labels, **options)
    return cached(task.cache / "partial" / task.name / file, compute)


def segment(task: Task, arm: str, seed: int, cases: Cases) -> tuple[Tensor, Cases]:
    """The arm's label maps `(N, *S)`, and the cases that they are for."""
    if read_arm(task, arm)[0] in TRAINED:
        return predict(network(task, arm, seed), cases.images).max(1).indices, cases
    if len(task.spacing) == 2:  # one frame of each patient, in turn of each view and phase
        cases = cases.select(row + row // 4 % 4 for row in range(0, len(cases.names), 4))
    return completion(task, arm, cases.images, task.annotated(cases, seed)).max(1).indices, cases


def _given(task: Task, seed: int) -> Tensor:
    return task.annotated(task.parts.training, seed)


def _key(name: str, options: dict[str, Any]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in sorted(options.items()))])
