"""Each arm's network, trained once for both the validation and the test patients."""

import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.accuracy.arms import Plan, read_arm
from benchmarks.accuracy.tasks import Task
from benchmarks.caching import cached
from benchmarks.training import optimize, predict
from shapeloss import WithDistanceHead


class Trained(NamedTuple):
    """A network, and how long its steps took, with those of the arm that it went on from."""

    net: nn.Module
    seconds: float


def trained(task: Task, arm: str, seed: int) -> Trained:
    """The arm's network, from the cache if it has been trained before under this name."""
    net, (call, _, key) = task.network(seed), read_arm(task, arm)
    path = task.cache / "accuracy" / task.name / f"{key}_seed-{seed}.pt"
    weights, seconds = cached(path, lambda: _train(net, task, call(seed), seed))
    net.load_state_dict(weights)
    return Trained(net.to(task.device).eval(), seconds)


def arm_logits(task: Task, arm: str, seed: int, images: Tensor) -> Tensor:
    """The logits `(N, C, *S)` that the arm's network gives for `images`."""
    return predict(trained(task, arm, seed).net, images)


def _train(net: nn.Module, task: Task, plan: Plan, seed: int) -> tuple[dict[str, Tensor], float]:
    images, steps, seconds = task.labelled(seed).images, task.dataset.steps, 0
    labels = task.annotated(seed) if plan.labels is None else plan.labels
    if plan.start:
        source, seconds = trained(task, plan.start, seed)
        net.load_state_dict(source.state_dict())
        labels, steps = plan.relabel(predict(source, images)), steps // 2
    torch.manual_seed(seed)  # the second head is the same whether or not a fit came first
    learner = net if plan.head is None else WithDistanceHead(net, plan.head)
    data = plan.criterion, images[plan.rows], labels[plan.rows], task.dataset
    start = _clock(task.device)
    optimize(
        learner.to(task.device), *data, seed=seed, steps=steps, learning_rate=plan.learning_rate
    )
    return net.state_dict(), seconds + _clock(task.device) - start


def _clock(device: str) -> float:
    """Seconds of CPU time, which other jobs disturb least; on an accelerator, of real time."""
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()
