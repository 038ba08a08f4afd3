"""The time that `PartialLabelLoss` adds to a training step, and that `complete` takes."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.accuracy.tasks import Task
from benchmarks.caching import CACHE
from benchmarks.training import forward
from shapeloss import PartialLabelLoss


def added_cost(task: Task, zoom: int) -> float:
    """As a share of a step with cross-entropy, on images `zoom` times as fine as the task's."""
    size = task.dataset.batch_size
    images = F.interpolate(task.parts.training.images[:size], scale_factor=zoom)
    labels = task.annotated(0)[:size].float()
    labels = F.interpolate(labels, scale_factor=zoom)[:, 0].long()
    net = task.network(0)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)

    def step(criterion: Callable) -> None:
        optimizer.zero_grad()
        criterion(forward(net, images), labels).backward()
        optimizer.step()

    ours = PartialLabelLoss(task.shape_model(), spacing=np.divide(task.spacing, zoom).tolist())
    times = [[_seconds(step, loss) for loss in (F.cross_entropy, ours)] for _ in range(25)]
    return float(np.median([longer / plain for plain, longer in times]) - 1)


def completion_seconds(task: Task) -> float:
    """The slowest of five scans."""
    model, labels = task.shape_model(), task.annotated(0, task.parts.validation)[:5]
    model.complete(labels[:1], spacing=task.spacing)  # loads the distance kernels
    return max(_seconds(model.complete, one[None], spacing=task.spacing) for one in labels)


def _seconds(function: Callable, *arguments, **options) -> float:
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=CACHE)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, zoom in [("echo-clicks", 1), ("echo-clicks", 2), ("hippocampus-central", 1)]:
        cost = added_cost(Task(name, options.data, options.cache), zoom)
        print(f"{name}, {zoom} times as fine: the loss adds {cost:.2f} of a step")
    for name in ("echo-clicks", "ct-kidney-three"):
        seconds = completion_seconds(Task(name, options.data, options.cache))
        print(f"{name}: complete takes at most {seconds:.2f} s")


if __name__ == "__main__":
    main()
