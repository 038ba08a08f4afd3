"""The checked entry point, and the operator that picks a backend."""

import math

import torch
from torch import Tensor

from shapeloss._utils.cuda import triton_works
from shapeloss._utils.spacing import Spacing, finest_step, read_spacing
from shapeloss._utils.tensors import is_readable, strip_metadata
from shapeloss.distance.portable import portable_distance

MAX_SIDE = 1 << 16
MAX_VOXELS = 1 << 30

_OPERATOR = "shapeloss::distance_map"


def signed_distance(
    mask: Tensor, *, spacing: Spacing | None = None, truncate: float | None = None
) -> Tensor:
    """The exact signed Euclidean distance from each voxel's centre to the surface of a mask.

    The surface is made of the faces between voxels inside and outside; the image's border is no
    part of it. With `k` running over the voxels of the other class, and `a` over the axes,

        |sdm[i]|² = min_k Σ_a (spacing[a] * max(|i[a] - k[a]| - 1/2, 0))²

    and `sdm < 0` is exactly the mask. An empty mask gives `truncate` everywhere, or without it the
    length of the image's diagonal; a full mask gives the negative of that.

    Args:
        mask: `(B, C, *S)` with 2 or 3 spatial axes; each channel is a mask of its own. Inside are
            true bools, positive integers, and floats above 0.5. One mask may have 65,536
            voxels along an axis, and 2³⁰ in all.
        spacing: A voxel's size along each axis, `(D,)` or `(B, D)`. The default is 1.
        truncate: Clamp the map to `[-truncate, truncate]`, in the units of `spacing`. This is
            faster, since only a band around the surface is searched.

    Returns:
        Float32 `(B, C, *S)` on the device of `mask`, without a gradient. A spacing tensor that is
        not positive gives NaN where reading it would stall: on an accelerator, or when compiled.

    Examples:
        >>> mask = torch.tensor([[[[0, 0, 1, 1, 1]]]])
        >>> signed_distance(mask, spacing=(1, 2))
        tensor([[[[ 3.,  1., -1., -3., -5.]]]])
    """
    _check_mask(mask)
    if truncate is not None and not 0 < truncate < math.inf:
        raise ValueError(f"truncate must be a positive finite length or None, but is {truncate}.")
    mask = strip_metadata(mask)
    steps = read_spacing(spacing, mask)
    inside = mask > 0.5 if mask.dtype.is_signed else mask.bool()
    sdm = distance_map(inside, steps, truncate and float(truncate), finest_step(spacing))
    if hasattr(spacing, "shape") and not is_readable(steps):
        return sdm + 0 * steps.sum().float()  # a bad spacing has become NaN
    return sdm


def distance_map(
    mask: Tensor, spacing: Tensor, truncate: float | None, finest: float | None = None
) -> Tensor:
    """`signed_distance` of a bool mask at a `(B, D)` spacing on its device. It checks no values.

    `finest` is the smallest step, if the host knows it: plain torch needs it to search only a band.
    """
    return torch.ops.shapeloss.distance_map(mask, spacing.detach(), truncate, finest)


def _check_mask(mask: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"mask must be a tensor of shape (B, C, *S), but is a {type(mask).__name__}. "
            "For one array, pass torch.as_tensor(mask)[None, None]."
        )
    if mask.ndim not in (4, 5):
        raise ValueError(
            f"mask must have the shape (B, C, *S) with 2 or 3 spatial axes, but has "
            f"{tuple(mask.shape)}. If the channel axis is missing, as in (B, H, W), pass "
            "mask[:, None]. For one image or volume, pass mask[None, None]."
        )
    grid = tuple(mask.shape[2:])
    if any(size > MAX_SIDE for size in grid) or math.prod(grid) > MAX_VOXELS:
        raise ValueError(
            f"A mask may have {MAX_SIDE:,} voxels along an axis and {MAX_VOXELS:,} in all, but "
            f"this one has the shape {grid}. Crop it to the object, or resample it."
        )


def _compute(mask: Tensor, spacing: Tensor, truncate: float | None, finest: float | None) -> Tensor:
    if mask.numel() == 0:
        return _allocate(mask)
    if mask.dtype != torch.bool or spacing.shape != (len(mask), mask.ndim - 2):
        raise ValueError(  # the kernels check no bounds
            f"distance_map needs a bool mask and a (B, D) spacing, but got {mask.dtype} of shape "
            f"{tuple(mask.shape)} and {tuple(spacing.shape)}. signed_distance converts both."
        )
    mask, spacing = mask.contiguous(), spacing.float().contiguous()
    if mask.is_cpu:
        from shapeloss.distance.cpu import cpu_distance

        return cpu_distance(mask, spacing, truncate)
    if mask.is_cuda and triton_works(mask.device):
        from shapeloss.distance.gpu import triton_distance

        return triton_distance(mask, spacing, truncate)
    return portable_distance(mask, spacing, truncate, finest)


def _allocate(mask: Tensor, *_: object) -> Tensor:
    return mask.new_empty(mask.shape, dtype=torch.float32)


# A custom operator, so that torch.compile keeps the kernels in its graph. It is spelled out because
# the torch.library.custom_op decorator imports the compiler on its first call, which takes seconds.
torch.library.define(
    _OPERATOR, "(Tensor mask, Tensor spacing, float? truncate, float? finest) -> Tensor"
)
torch.library.impl(_OPERATOR, "default", _compute)
torch.library.register_fake(_OPERATOR, _allocate)
