"""Distances in a patch that shows no surface."""

from functools import reduce

import torch
from torch import Tensor

from shapeloss._utils.tensors import is_readable
from shapeloss.geometry.sampling import centred_positions, per_sample


def with_border_as_surface(sdm: Tensor, spacing: Tensor) -> Tensor:
    """Replace each map `(B, K, *S)` of an empty or a full mask by the distance to the border."""
    lowest, highest = sdm.flatten(2).amin(2), sdm.flatten(2).amax(2)
    flat = (lowest > 0) | (highest < 0)
    if is_readable(flat) and not flat.any():
        return sdm
    gaps = []
    for axis, size in enumerate(sdm.shape[2:]):
        if size == 1 < max(sdm.shape[2:]):  # one slice of a volume
            continue
        gap = (size / 2 - centred_positions(size, sdm).abs()).view(-1, *[1] * (sdm.ndim - 3 - axis))
        gaps.append(gap * per_sample(spacing[:, axis], sdm))
    shape = (*flat.shape, *[1] * (sdm.ndim - 2))
    return torch.where(flat.view(shape), reduce(torch.minimum, gaps).copysign(sdm), sdm)
