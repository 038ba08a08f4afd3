"""nnU-Net's loss in plain torch, for machines that lack the package."""

import torch
import torch.nn.functional as F
from torch import Tensor


def nnunet_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy minus the mean foreground Dice of `(B, 1, *S)` labels.

    Like nnU-Net's, it holds one softmax and a one-hot target in float32.
    """
    index, voxels = labels.long(), tuple(range(2, logits.ndim))
    truth = torch.zeros_like(logits, dtype=torch.float32).scatter_(1, index, 1.0)[:, 1:]
    predicted = logits.softmax(1)[:, 1:]
    overlap = (predicted * truth).sum(voxels, dtype=torch.float32)
    volumes = predicted.sum(voxels, dtype=torch.float32) + truth.sum(voxels, dtype=torch.float32)
    return F.cross_entropy(logits, index[:, 0]) - ((2 * overlap + 1e-5) / (volumes + 1e-5)).mean()
