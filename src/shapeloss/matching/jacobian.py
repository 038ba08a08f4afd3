"""How an aligned map changes with its pose."""

import torch
from torch import Tensor

from shapeloss.geometry.rotation import count_angles, skew
from shapeloss.geometry.sampling import centred_positions


def pose_jacobian(maps: Tensor, step: float, radius: float) -> Tensor:
    """The derivative `(B, 4 or 7, *G)` of aligned `maps` `(B, *G)` by each pose parameter."""
    dims = maps.ndim - 1
    slopes = torch.stack(torch.gradient(maps, spacing=step, dim=list(range(1, dims + 1))), 1)
    axes = [centred_positions(size, maps) * step for size in maps.shape[1:]]
    points = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
    slopes = slopes.flatten(2)
    generators = skew(torch.eye(count_angles(dims), dtype=maps.dtype, device=maps.device))
    rotating = (slopes.unsqueeze(1) * (generators @ points)).sum(2)
    # Distances are divided by the scale too, except on the plateau, where the slope is zero.
    growing = (slopes * points).sum(1) - maps.flatten(1) * slopes.square().sum(1).sqrt()
    return torch.cat([slopes * radius, rotating, growing.unsqueeze(1)], 1).unflatten(
        2, maps.shape[1:]
    )
