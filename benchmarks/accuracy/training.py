"""One training loop for every arm. A seed fixes the initial weights, the batches and the flips."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.accuracy.arm import Arm
from benchmarks.accuracy.tasks import Task
from benchmarks.caching import cached
from shapeloss.demo.unet import UNet

LEARNING_RATE = 1e-2
_LAYOUT = {2: torch.channels_last, 3: torch.channels_last_3d}


class Trained(NamedTuple):
    """A network, and how long its own steps took."""

    net: nn.Module
    seconds: float


def train(task: Task, arm: Arm, seed: int) -> Trained:
    """Train afresh. Only the weights of the arm's source come from the cache."""
    criterion = arm.criterion(task)
    prior = arm.prior(task) if arm.prior else None
    pseudo_criterion = arm.criterion(task) if arm.pseudo_labels else None
    unlabelled = [task.unlabelled]
    if (arm.prior or arm.pseudo_labels) and len(task.unlabelled) == 0:
        raise ValueError(f"{arm.name} needs unlabelled images, and {task.name} has none.")
    if arm.pseudo_labels:
        taught = arm_logits(task, arm.source, seed, task.unlabelled)
        unlabelled.append(arm.pseudo_labels(task, taught))

    net, steps = build_network(task, arm, seed), task.steps
    if arm.warm_start:
        net.load_state_dict(trained(task, arm.source, seed).net.state_dict())
        steps = max(steps // 2, 1)
    losses = [part for part in (criterion, pseudo_criterion, prior) if isinstance(part, nn.Module)]
    learner = nn.ModuleList([net, *losses]).to(task.device).train()
    parameters = [parameter for parameter in learner.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    # Batches have generators of their own, so no arm's use of random numbers can change them.
    labelled_batches = batches(task, task.labelled[1:], np.random.default_rng([seed, 0]))
    unlabelled_batches = batches(task, unlabelled, np.random.default_rng([seed, 1]))
    start = clock(task.device)
    for _ in range(steps):
        images, labels = next(labelled_batches)
        loss = criterion(_forward(net, images), labels.long())
        if arm.prior or arm.pseudo_labels:
            images, *guesses = next(unlabelled_batches)
            output = _forward(net, images)
            if pseudo_criterion is not None:
                loss = loss + pseudo_criterion(output, *guesses)
            if prior is not None:
                loss = loss + prior(output)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    if not loss.isfinite():
        raise FloatingPointError(f"{arm.name} diverged on {task.name} with seed {seed}.")
    return Trained(net.eval(), clock(task.device) - start)


def trained(task: Task, arm: Arm, seed: int) -> Trained:
    """The arm's network, from the cache if it has been trained before under this name."""
    if arm.correction:
        return trained(task, arm.source, seed)

    def compute() -> tuple[dict[str, Any], float]:
        net, seconds = train(task, arm, seed)
        return net.state_dict(), seconds

    weights, seconds = cached(task.cache / f"{run_name(task, arm, seed)}.pt", compute)
    net = build_network(task, arm, seed)
    net.load_state_dict(weights)
    return Trained(net.eval(), seconds)


@torch.no_grad()
def predict(net: nn.Module, images: Tensor) -> Tensor:
    """Logits `(N, C, *S)`, on the network's device."""
    device = next(net.eval().parameters()).device
    outputs = (_forward(net, chunk.to(device)) for chunk in images.split(8))
    return torch.cat([getattr(output, "logits", output) for output in outputs])


def arm_logits(task: Task, arm: Arm, seed: int, images: Tensor) -> Tensor:
    """What the arm makes of `images`, with its corrections applied."""
    if not arm.correction:
        return predict(trained(task, arm, seed).net, images)
    correct = arm.correction(task, arm_logits(task, arm.source, seed, task.validation.images))
    return torch.cat(
        [correct(part) for part in arm_logits(task, arm.source, seed, images).split(8)]
    )


def build_network(task: Task, arm: Arm, seed: int) -> nn.Module:
    """The untrained network, which starts by predicting each class at its frequency."""
    dims, classes = len(task.spacing), task.dataset.classes
    torch.manual_seed(seed)
    net = UNet(dims, 1, classes, task.dataset.widths)
    counts = task.labelled.labels.flatten().bincount(minlength=classes) + 1
    net.head.bias.data.copy_((counts / counts.sum()).log())
    return arm.wrap(net.to(memory_format=_LAYOUT[dims]), task).to(task.device)


def batches(
    task: Task, tensors: Sequence[Tensor], rng: np.random.Generator
) -> Iterator[list[Tensor]]:
    """Endless shuffled batches. A scan is flipped in the same way in each of `tensors`."""
    size, tensors = task.dataset.batch_size, [tensor.to(task.device) for tensor in tensors]
    queue: list[int] = []
    while True:
        while len(queue) < size:
            queue += rng.permutation(len(tensors[0])).tolist()
        rows, queue = queue[:size], queue[size:]
        flips = [[1 + axis for axis in task.dataset.flips if rng.random() < 0.5] for _ in rows]
        yield [
            torch.stack([tensor[row].flip(axes) for row, axes in zip(rows, flips, strict=True)])
            for tensor in tensors
        ]


def run_name(task: Task, arm: Arm, seed: int) -> str:
    return f"{arm.name}_{task.steps}-steps_seed-{seed}"


def clock(device: str) -> float:
    """Seconds of CPU time, which other jobs disturb least; on an accelerator, of real time."""
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def _forward(net: nn.Module, images: Tensor) -> Any:
    output = net(images.contiguous(memory_format=_LAYOUT[images.ndim - 2]))
    return output.contiguous() if isinstance(output, Tensor) else output
