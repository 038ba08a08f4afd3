"""Easy scans of the phantom kidneys, on grids that a U-Net can halve, and a short training."""

import torch
from phantoms import SPACING, kidney_masks

SHAPE = {2: (64, 64), 3: (40, 32, 32)}


def scans(dims, seeds, device="cpu"):
    """Images and integer labels, both `(B, 1, *S)`, at the spacing of the fitted models."""
    labels = kidney_masks(dims, seeds, shape=SHAPE[dims], spacing=SPACING[dims]).long()
    noise = torch.randn(labels.shape, generator=torch.Generator().manual_seed(seeds[0]))
    return (labels + 0.3 * noise).to(device), labels.to(device)


def train(net, criterion, images, labels, steps, lr=1e-2):
    """Train on one batch, and return each step's loss."""
    optimizer = torch.optim.Adam([*net.parameters(), *criterion.parameters()], lr)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = criterion(net(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def foreground_dice(logits, labels):
    """The Dice of a whole batch, for one channel or two."""
    found = logits > 0 if logits.shape[1] == 1 else logits.argmax(1, keepdim=True) == 1
    return float(2 * (found & (labels == 1)).sum() / (found.sum() + (labels == 1).sum()))
