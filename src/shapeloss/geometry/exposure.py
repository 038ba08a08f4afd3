"""Whether an organ is whole, or runs out of view."""

import torch
from torch import Tensor

from shapeloss._utils.tensors import count_voxels

# The widest cut that still counts as whole, as a share of the side of a cube of the organ's
# volume. On a ball it shaves off about a twentieth of the radius.
_WIDEST_CUT = 0.33


def is_cut(mask: Tensor, spacing: Tensor, *, hidden_contact: Tensor | None = None) -> Tensor:
    """Whether `(B,)` each organ meets the image's border, or hidden voxels, by more than a graze.

    Args:
        mask: Booleans `(B, 1, *S)`.
        spacing: `(B, D)`.
        hidden_contact: Booleans like `mask`: the hidden voxels that touch the organ.
    """
    dims = mask.ndim - 2
    voxel = spacing.prod(1)
    faces = [
        count_voxels(mask.select(2 + axis, 0)) + count_voxels(mask.select(2 + axis, -1))
        for axis in range(dims)
    ]
    area = (torch.stack(faces, 1) / spacing).sum(1) * voxel
    if hidden_contact is not None:
        area = area + count_voxels(hidden_contact) * voxel / spacing.amax(1)
    return area ** (1 / (dims - 1)) > _WIDEST_CUT * (count_voxels(mask) * voxel) ** (1 / dims)
