"""Each arm's network, trained once for both the validation and the test patients."""

import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.accuracy.arms import plan
from benchmarks.accuracy.tasks import Task
from benchmarks.caching import cached
from benchmarks.training import build_unet, optimize, predict
from shapeloss import WithDistanceHead


class Trained(NamedTuple):
    """A network, and how long its steps took."""

    net: nn.Module
    seconds: float


def trained(task: Task, arm: str, seed: int) -> Trained:
    """The arm's network, from the cache if it has been trained before under this name."""
    cases, dataset = task.labelled(seed), task.dataset
    counts = cases.labels.flatten().bincount(minlength=dataset.classes) + 1
    net = build_unet(len(task.spacing), counts / counts.sum(), seed, task.setup.widths)

    def train() -> tuple[dict[str, Tensor], float]:
        criterion, head = plan(task, arm, seed)
        torch.manual_seed(seed)  # the second head is the same whether or not a fit came first
        learner = net if head is None else WithDistanceHead(net, head, layer="head")
        start, data = _clock(task.device), (cases.images, cases.labels, dataset)
        optimize(learner.to(task.device), criterion, *data, seed=seed, steps=dataset.steps)
        return net.state_dict(), _clock(task.device) - start

    weights, seconds = cached(task.cache / "accuracy" / task.name / f"{arm}_seed-{seed}.pt", train)
    net.load_state_dict(weights)
    return Trained(net.to(task.device).eval(), seconds)


def arm_logits(task: Task, arm: str, seed: int, images: Tensor) -> Tensor:
    """The logits `(N, C, *S)` that the arm's network gives for `images`."""
    return predict(trained(task, arm, seed).net, images)


def _clock(device: str) -> float:
    """Seconds of CPU time, which other jobs disturb least; on an accelerator, of real time."""
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()
