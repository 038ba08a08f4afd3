"""What an arm of the benchmark may change. All else is the same for every arm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from benchmarks.accuracy.tasks import Task
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss

Criterion = Callable[[Any, Tensor], Tensor]
Correction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Arm:
    """A way to train a network, or to correct the predictions of another arm.

    Attributes:
        name: Names the records and the cached weights.
        baseline: The arm that the report compares this one with.
        criterion: Builds `criterion(output, labels)`. Its parameters, if any, are trained too.
        wrap: Turns the plain network into the one to train.
        source: The arm whose logits `pseudo_labels` or `correction` receive.
        pseudo_labels: Labels for the unlabelled images. Each step then adds a batch of them.
        prior: Builds `prior(output)`, which each step adds on a batch of unlabelled images.
        warm_start: Begin at the weights of `source`, and train half as long.
        correction: Given the logits of the validation scans, builds a map from logits to logits.
            An arm that has one trains nothing.
        masks_seen: How many masks the arm's shape model was fitted on.
    """

    name: str = ""
    baseline: str | None = "dice-ce"
    criterion: Callable[[Task], Criterion] = lambda task: DiceCrossEntropyLoss()
    wrap: Callable[[nn.Module, Task], nn.Module] = lambda net, task: net
    source: "Arm | None" = None
    pseudo_labels: Callable[[Task, Tensor], Tensor] | None = None
    prior: Callable[[Task], Callable[[Any], Tensor]] | None = None
    warm_start: bool = False
    correction: Callable[[Task, Tensor], Correction] | None = None
    masks_seen: Callable[[Task], int | None] = lambda task: None
