"""Dividing an image among the instances of an organ, without waiting for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.geometry.sampling import centred_positions
from shapeloss.organs.finder import LARGE_SHARE

# Cells along each axis on which pieces are found. Two kidneys in a whole scan leave one or more
# empty between them.
CELLS = {2: 48, 3: 24}
# Each round joins the pieces that touch, and doubles a cell's reach towards its root five times.
# That joined each of 190 random winding curves, and three jumps did not.
_ROUNDS, _JUMPS = 3, 5


@torch.no_grad()
def nearest_instance(shares: Tensor, spacing: Tensor, count: int) -> Tensor:
    """Which of the `count` largest pieces of each mask a cell belongs to, or is nearest.

    Args:
        shares: How much of a mask each cell of a coarse grid holds, `(N, 1, *G)`.
        spacing: The cells' size, `(N, D)`.
        count: The most instances to find.

    Returns:
        Their ranks by size, as `uint8` of that shape.
    """
    coarse = shares > 0
    pieces = _label_pieces(coarse)
    shares = shares.flatten(1)
    volumes = torch.zeros_like(shares).scatter_add_(1, pieces, shares)
    volumes, roots = volumes.topk(min(count, volumes.shape[1]))
    members = (pieces[:, None] == roots[:, :, None]) * shares[:, None]

    axes = [centred_positions(cells, spacing) for cells in coarse.shape[2:]]
    points = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1) * spacing[:, None, :, None]
    centres = (points * members[:, :, None]).sum(3, keepdim=True) / volumes[:, :, None, None]
    distances = (points - centres).square_().sum(2).masked_fill_(members > 0, -1)
    distances.masked_fill_((volumes <= LARGE_SHARE * volumes[:, :1])[:, :, None], torch.inf)
    return distances.min(1).indices.to(torch.uint8).view_as(coarse)


def _label_pieces(mask: Tensor) -> Tensor:
    """For each cell `(N, cells)`, the last cell of its connected piece."""
    pool = F.max_pool2d if mask.ndim == 4 else F.max_pool3d
    inside = mask.flatten(1)
    roots = torch.arange(inside.shape[1], device=mask.device).expand_as(inside)
    for _ in range(_ROUNDS):
        offers = pool((roots * inside).float().view_as(mask), 3, 1, 1).flatten(1).long() * inside
        roots = roots.scatter_reduce(1, roots, offers, "amax")
        for _ in range(_JUMPS):
            roots = roots.gather(1, roots)
    return roots
