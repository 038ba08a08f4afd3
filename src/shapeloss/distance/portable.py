"""The transform in plain torch, for any device: every offer along an axis, a tile at a time."""

import torch
from torch import Tensor

TILE = 1 << 22
"""The most offers that exist at once."""


def portable_distance(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """The map of a contiguous bool `(B, C, *S)` mask, at a float32 `(B, D)` spacing."""
    result = mask.new_empty(mask.shape, dtype=torch.float32)
    limits = sample_limits(mask, spacing, truncate)
    for sample, steps, limit, sdm in zip(mask, spacing, limits, result, strict=True):
        squared = torch.where(sample, -torch.inf, torch.inf).float()
        for axis, step in enumerate(steps, start=1):
            lines = squared.movedim(axis, -1)
            relaxed = _relax(lines.reshape(-1, lines.shape[-1]), step)
            squared = relaxed.view(lines.shape).movedim(-1, axis)
        torch.copysign(squared.abs().sqrt_().clamp_(max=limit), squared, out=sdm)
    return result


def sample_limits(mask: Tensor, spacing: Tensor, truncate: float | None) -> Tensor:
    """What each sample's map is clamped to, `(B,)`: `truncate`, or else the image's diagonal."""
    if truncate is not None:
        return spacing.new_full((len(mask),), truncate)
    extents = [spacing[:, axis] * size for axis, size in enumerate(mask.shape[2:])]
    return torch.stack(extents).square().sum(0).sqrt()


def _relax(lines: Tensor, step: Tensor) -> Tensor:
    """One pass over `(L, N)` signed squared distances."""
    length = lines.shape[1]
    position = torch.arange(length, dtype=torch.float32, device=lines.device)
    width = min(length, max(TILE // length, 1))
    height = max(TILE // (width * length), 1)
    result = torch.empty_like(lines)
    for start in range(0, length, width):
        span = slice(start, start + width)
        cost = (((position[span, None] - position).abs() - 0.5).clamp(min=0) * step).square()
        for source, target in zip(lines.split(height), result.split(height), strict=True):
            sign = torch.where(source[:, span].signbit(), -1.0, 1.0).float()
            offers = (sign[:, :, None] * source[:, None, :]).clamp_(min=0).add_(cost)
            target[:, span] = offers.amin(-1).copysign_(sign)
    return result
