"""The transform in plain torch, for any device: every offer within reach, a tile at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 1 << 25
"""The most offers that exist at once: 128 MB."""


def portable_distance(
    mask: Tensor, spacing: Tensor, truncate: float | None, finest: float | None = None
) -> Tensor:
    """The map of a contiguous bool `(B, C, *S)` mask, at a float32 `(B, D)` spacing.

    With `finest`, the smallest step of the spacing, only the band of `truncate` is searched.
    """
    band = math.ceil(truncate / finest + 0.5) if truncate and finest else max(mask.shape[2:])
    squared = torch.where(mask, -torch.inf, torch.inf).float()
    for axis, steps in enumerate(spacing.unbind(1), start=2):
        lines = squared.movedim(axis, -1)
        relaxed = _relax(lines.reshape(len(mask), -1, lines.shape[-1]), steps, band)
        squared = relaxed.view(lines.shape).movedim(-1, axis)
    limits = sample_limits(mask, spacing, truncate).view(-1, *[1] * (mask.ndim - 1))
    return squared.abs().sqrt_().clamp_(max=limits).copysign_(squared).contiguous()


def sample_limits(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """What each sample's map is clamped to, `(B,)`: `truncate`, or else the image's diagonal."""
    if truncate is not None:
        return spacing.new_full((len(mask),), truncate)
    extents = [spacing[:, axis] * size for axis, size in enumerate(mask.shape[2:])]
    return torch.stack(extents).square().sum(0).sqrt()


def _relax(lines: Tensor, steps: Tensor, band: int) -> Tensor:
    """One pass over `(B, L, N)` signed squared distances, with offers from `band` voxels away."""
    batch, count, length = lines.shape
    position = torch.arange(length, dtype=torch.float32, device=lines.device)
    signs = torch.ones_like(lines).copysign_(lines)
    narrow = 2 * band + 1 < length
    if narrow:  # the edge, repeated, offers nothing that it does not offer from nearer
        sources = F.pad(lines, [band, band], mode="replicate").unfold(2, 2 * band + 1, 1)
    else:
        sources = lines.unsqueeze(2).expand(-1, -1, length, -1)
    width = min(length, max(TILE // (batch * sources.shape[3]), 1))
    height = max(TILE // (batch * sources.shape[3] * width), 1)
    result = torch.empty_like(lines)
    for start in range(0, length, width):
        span = slice(start, start + width)
        gaps = position[: 2 * band + 1] - band if narrow else position[span, None] - position
        cost = ((gaps.abs() - 0.5).clamp_(min=0) * steps.view(-1, 1, 1, 1)).square_()
        for first in range(0, count, height):
            tile = (slice(None), slice(first, first + height), span)
            offers = (signs[tile].unsqueeze(3) * sources[tile]).clamp_(min=0).add_(cost)
            result[tile] = offers.amin(3)
    return result.copysign_(signs)
