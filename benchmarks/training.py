"""One training loop for every arm. A seed fixes the weights, the batches and their augmentation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.datasets import Dataset
from shapeloss.demo.unet import UNet

Criterion = Callable[[Any, Tensor], Tensor]

LEARNING_RATE = 1e-2
WIDTHS = (8, 16, 32, 64)
_LAYOUT = {2: torch.channels_last, 3: torch.channels_last_3d}


def build_unet(dims: int, shares: Tensor) -> nn.Module:
    """An untrained network, which starts by predicting each class at its share of an image."""
    net = UNet(dims, 1, len(shares), WIDTHS)
    net.head.bias.data.copy_(shares.log())
    return net.to(memory_format=_LAYOUT[dims])


def residual_unet(dims: int, classes: int) -> nn.Module:
    """MONAI's residual U-Net, untrained. Each side of an image must be a multiple of 8."""
    from monai.networks import nets

    return nets.UNet(dims, 1, classes, WIDTHS, (2, 2, 2), num_res_units=2)


def optimize(
    net: nn.Module,
    criterion: Criterion,
    images: Tensor,
    labels: Tensor,
    dataset: Dataset,
    *,
    seed: int,
    steps: int,
    learning_rate: float = LEARNING_RATE,
) -> nn.Module:
    """Train `net` on its own device, and with it the criterion's parameters if it has any."""
    device = next(net.train().parameters()).device
    learners = nn.ModuleList(part for part in (net, criterion) if isinstance(part, nn.Module))
    optimizer = torch.optim.Adam(learners.to(device).parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(seed)
    count, needed = len(images), steps * dataset.batch_size
    epochs = [torch.randperm(count, generator=generator) for _ in range(needed // count + 1)]
    torch.set_flush_denormal(True)  # a sure network's tiny gradients slow a CPU down severalfold
    for rows in torch.cat(epochs)[:needed].view(steps, -1):
        batch, truth = dataset.augmentation(images[rows], labels[rows], generator)
        loss = criterion(forward(net, batch.to(device)), truth.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    torch.set_flush_denormal(False)  # SciPy's KDTree crashes with it
    if not loss.isfinite():
        raise FloatingPointError(f"A training on {dataset.scans.__name__} diverged, seed {seed}.")
    return net.eval()


@torch.no_grad()
def predict(net: nn.Module, images: Tensor) -> Tensor:
    """Logits `(N, C, *S)` on the CPU."""
    device = next(net.parameters()).device
    return torch.cat([forward(net, chunk.to(device)).cpu() for chunk in images.split(8)])


def forward(net: nn.Module, images: Tensor) -> Any:
    output = net(images.contiguous(memory_format=_LAYOUT[images.ndim - 2]))
    return output.contiguous() if isinstance(output, Tensor) else output
