"""Whether an organ is whole, or runs out of view."""

from enum import IntEnum

import torch
from torch import Tensor

from shapeloss._utils.tensors import count_voxels

# The widest cut that still counts as whole, as a share of the side of a cube of the organ's
# volume. On a ball it shaves off about a twentieth of the radius.
_WIDEST_CUT = 0.33


class Status(IntEnum):
    """What an image shows of an organ."""

    WHOLE = 0
    ABSENT = 1  # no surface: an empty or a full mask
    CUT = 2  # by the image's border, or by ignored voxels
    MISFIT = 3  # in pieces, or unlike the model in shape or size


def is_cut(mask: Tensor, spacing: Tensor, *, hidden_contact: Tensor | None = None) -> Tensor:
    """Whether `(B,)` each organ meets the image's border, or hidden voxels, by more than a graze.

    Args:
        mask: Booleans `(B, 1, *S)`.
        spacing: `(B, D)`.
        hidden_contact: Booleans like `mask`: the hidden voxels that touch the organ.
    """
    dims = mask.ndim - 2
    voxel = spacing.prod(1)
    # A stride of one less than the size picks the first and the last slice.
    ends = [mask.movedim(2 + a, 1)[:, :: max(n - 1, 1)] for a, n in enumerate(mask.shape[2:])]
    area = (torch.stack([end.sum(tuple(range(1, end.ndim))) for end in ends], 1) / spacing).sum(1)
    if hidden_contact is not None:
        area = area + count_voxels(hidden_contact) / spacing.amax(1)
    return (area * voxel) ** (dims / (dims - 1)) > count_voxels(mask) * voxel * _WIDEST_CUT**dims
