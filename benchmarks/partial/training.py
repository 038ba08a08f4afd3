"""One training loop for every arm. A seed fixes the weights, the batches and their augmentation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.partial.tasks import Task
from shapeloss.demo.unet import UNet

_LAYOUT = {2: torch.channels_last, 3: torch.channels_last_3d}


class Plan(NamedTuple):
    """What an arm may choose.

    Attributes:
        labels: `(N, 1, *S)`, for the training images.
        start: A trained network to go on from, for half as many steps again.
        rows: The images to use; by default all.
    """

    labels: Tensor
    criterion: Callable[[Tensor, Tensor], Tensor]
    start: nn.Module | None = None
    learning_rate: float = 1e-2
    rows: Tensor | None = None


def build_network(task: Task, seed: int) -> nn.Module:
    """The untrained network, which starts by predicting each class at its share of an image."""
    dims = len(task.spacing)
    torch.manual_seed(seed)
    net = UNet(dims, 1, task.dataset.classes)
    net.head.bias.data.copy_(task.class_shares().log())
    return net.to(memory_format=_LAYOUT[dims])


def train(task: Task, plan: Plan, seed: int) -> nn.Module:
    dataset, images = task.dataset, task.parts.training.images
    net, steps = build_network(task, seed).train(), dataset.steps
    if plan.start is not None:
        net.load_state_dict(plan.start.state_dict())
        steps //= 2
    optimizer = torch.optim.Adam(net.parameters(), plan.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(seed)
    used = torch.arange(len(images)) if plan.rows is None else plan.rows
    count, needed = len(used), steps * dataset.batch_size
    epochs = [torch.randperm(count, generator=generator) for _ in range(needed // count + 1)]
    torch.set_flush_denormal(True)  # a sure network's tiny gradients slow a CPU down severalfold
    for rows in used[torch.cat(epochs)[:needed]].view(steps, -1):
        batch, labels = dataset.augmentation(images[rows], plan.labels[rows], generator)
        loss = plan.criterion(forward(net, batch), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    torch.set_flush_denormal(False)  # SciPy's KDTree crashes with it
    if not loss.isfinite():
        raise FloatingPointError(f"A training on {task.name} diverged with seed {seed}.")
    return net.eval()


@torch.no_grad()
def predict(net: nn.Module, images: Tensor) -> Tensor:
    """Logits `(N, C, *S)`."""
    return torch.cat([forward(net, chunk) for chunk in images.split(8)])


def forward(net: nn.Module, images: Tensor) -> Tensor:
    return net(images.contiguous(memory_format=_LAYOUT[images.ndim - 2])).contiguous()
