"""Small U-Nets trained on ten echo frames, whose predictions `refine` and `score` are tried on."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.accuracy.training import LEARNING_RATE, predict
from benchmarks.caching import CACHE, cached
from benchmarks.datasets import ECHO, Cases, Parts
from shapeloss import DiceCrossEntropyLoss
from shapeloss.demo.unet import UNet

FRAMES = 10


def labelled_frames(parts: Parts, seed: int) -> Cases:
    """One frame each of ten patients. The seed draws them, since the choice matters much."""
    rng, patients = np.random.default_rng(seed), np.array(parts.training.patients)
    chosen = rng.choice(np.unique(patients), FRAMES, replace=False)
    return parts.training.select(rng.choice(np.flatnonzero(patients == name)) for name in chosen)


def echo_logits(parts: Parts, seed: int, split: str) -> Tensor:
    """The logits `(N, 4, 64, 64)` of one seed's network on the validation or test frames."""
    torch.manual_seed(seed)
    net = UNet(2, 1, ECHO.classes, (8, 16, 32, 64)).to(memory_format=torch.channels_last)
    path = CACHE / "anatomy" / f"echo-{FRAMES}_seed-{seed}.pt"
    labelled = labelled_frames(parts, seed)
    net.load_state_dict(cached(path, lambda: _train(net, labelled, seed)))
    return predict(net, getattr(parts, split).images)


def _train(net: UNet, frames: Cases, seed: int) -> dict[str, Tensor]:
    generator, criterion = torch.Generator().manual_seed(seed), DiceCrossEntropyLoss()
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ECHO.steps)
    for _ in range(ECHO.steps):
        rows = torch.randperm(len(frames.names), generator=generator)[: ECHO.batch_size]
        images, labels = ECHO.augmentation(frames.images[rows], frames.labels[rows], generator)
        logits = net(images.contiguous(memory_format=torch.channels_last)).contiguous()
        optimizer.zero_grad()
        criterion(logits, labels).backward()
        optimizer.step()
        schedule.step()
    return net.state_dict()
