"""The demos' training loop. Nothing in it knows which loss or which labels it has."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from shapeloss.demo.unet import UNet
from shapeloss.geometry.rotation import rotation_matrix

STEPS = 800
UNLABELLED = -100
_BATCH = 8


def build_network(masks: Tensor) -> nn.Module:
    """A U-Net that starts by predicting each class at its share of the label maps `masks`."""
    torch.manual_seed(0)
    shares = masks.flatten().bincount() / masks.numel()
    net = UNet(2, 1, len(shares))
    net.head.bias = nn.Parameter(shares.log())
    return net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def train(
    net: nn.Module,
    criterion: nn.Module,
    images: Tensor,
    labels: Tensor,
    steps: int,
    title: str,
    *,
    augmented: bool = False,
    after_step: Callable[[], None] = lambda: None,
) -> nn.Module:
    """Train on `images` `(N, 1, H, W)` and their `labels`. Every call draws the same batches."""
    optimizer = torch.optim.Adam(net.parameters(), 1e-2, fused=True)
    # Learned variances start at 1, and have orders of magnitude to cross in a short training.
    optimizer.add_param_group({"params": criterion.parameters(), "lr": 5e-2})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    generator = torch.Generator().manual_seed(0)
    for _ in tqdm(range(steps), title, leave=False, disable=None):
        rows = torch.randperm(len(images), generator=generator)[:_BATCH]
        batch, target = images[rows], labels[rows]
        if augmented:
            batch, target = augment(batch, target, generator)
        loss = criterion(net(batch), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        after_step()
    return net.eval()


def augment(images: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Rotate, zoom and shift square images and labels `(N, 1, H, W)`; change the intensities."""

    def uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(len(images), *shape, generator=generator) - 1

    matrix = rotation_matrix(math.radians(15) * uniform(1)) * 1.15 ** uniform(1, 1)
    motion = torch.cat([matrix, 0.12 * uniform(2, 1)], 2)
    grid = F.affine_grid(motion, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    # With this offset, the zeros that pad the view stand for pixels without a label.
    moved = F.grid_sample(labels.float() - UNLABELLED, grid, mode="nearest", align_corners=False)

    images = images ** (1.4 ** uniform(1, 1, 1)) * 1.25 ** uniform(1, 1, 1)
    noise = 0.03 * uniform(1, 1, 1) * torch.randn(images.shape, generator=generator)
    return images + 0.05 * uniform(1, 1, 1) + noise, moved.long() + UNLABELLED


def say(text: str) -> None:
    """Print at once, also into a pipe."""
    print(text, flush=True)
