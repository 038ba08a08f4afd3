"""The networks of a task, and what an arm may choose about their training."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from benchmarks.partial.tasks import Task
from benchmarks.training import LEARNING_RATE, build_unet, optimize


class Plan(NamedTuple):
    """What an arm may choose.

    Attributes:
        labels: `(N, 1, *S)`, for the training images.
        start: A trained network to go on from, for half as many steps again.
        rows: The images to use; by default all.
        length: Multiplies the number of steps.
    """

    labels: Tensor
    criterion: Callable[[Tensor, Tensor], Tensor]
    start: nn.Module | None = None
    learning_rate: float = LEARNING_RATE
    rows: Tensor | None = None
    length: float = 1.0


def build_network(task: Task, seed: int) -> nn.Module:
    return build_unet(len(task.spacing), task.class_shares(), seed)


def train(task: Task, plan: Plan, seed: int) -> nn.Module:
    net, steps = build_network(task, seed), round(task.dataset.steps * plan.length)
    if plan.start is not None:
        net.load_state_dict(plan.start.state_dict())
        steps //= 2
    rows = slice(None) if plan.rows is None else plan.rows
    data = task.parts.training.images[rows], plan.labels[rows], task.dataset
    return optimize(
        net, plan.criterion, *data, seed=seed, steps=steps, learning_rate=plan.learning_rate
    )
