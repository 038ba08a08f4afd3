"""Maps W that say where errors matter most: 1 in ordinary places, up to `peak` in hard ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss._utils.tensors import as_tensor, autocast_off

KERNEL_RADIUS = 4.0  # in standard deviations, as in SciPy


def band_weight_map(
    width: int,
    *,
    peak: float = 8.0,
    band: tuple[float, float] = (0.25, 0.75),
    sigma: float = 1 / 16,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """The paper's map (eq. 3): `peak` in a band of columns and 1 outside it, blurred.

    A column counts by the part of it that lies in the band, and the blur repeats the edge value.
    So a central band is symmetric under flips at any width, and the edges are not dimmed.

    Args:
        width: The number of columns.
        peak: The weight ω inside the band.
        band: Where the band begins and ends, as fractions of the width.
        sigma: The blur's standard deviation, as a fraction of the width.
        dtype: The map's type.
        device: The map's device.

    Returns:
        A tensor of shape `(width,)`.

    Examples:
        >>> band_weight_map(6, peak=3.0, sigma=0.0)
        tensor([1., 2., 3., 3., 2., 1.])
    """
    require_band(peak, band, sigma)
    if width < 1:
        raise ValueError(f"width must be at least 1, but is {width}.")
    left = torch.arange(width, dtype=torch.promote_types(dtype, torch.float32), device=device)
    inside = (band[1] * width - left).clamp(0, 1) - (band[0] * width - left).clamp(0, 1)
    return (1 + (peak - 1) * _blur(inside, [sigma * width])).to(dtype)


def region_weight_map(
    region: Tensor | np.ndarray,
    *,
    peak: float,
    sigma: float,
    spacing: Spacing | None = None,
    batched: bool = False,
) -> Tensor:
    """Eq. 3 for any region: `peak` inside it and 1 outside, blurred.

    A region that is narrow beside `sigma` does not reach the peak.

    Args:
        region: A 2D or 3D mask, or memberships from 0 to 1.
        peak: The weight inside the region.
        sigma: The blur's standard deviation, in the units of `spacing`.
        spacing: A voxel's size along each axis, the same for all samples. By default 1.
        batched: Whether `region` is `(B, *S)`, a region for each sample.

    Returns:
        Floats of the region's shape, on its device.

    Examples:
        >>> region_weight_map(torch.tensor([[0, 1, 1, 0]]), peak=5.0, sigma=1.0, spacing=(1, 2))
        tensor([[1.4269, 4.5721, 4.5721, 1.4269]])
    """
    _require_peak(peak)
    inside = _memberships(as_tensor(region).detach())
    sigmas = _sigmas(sigma, spacing, inside.shape[1:] if batched else inside.shape)
    return 1 + (peak - 1) * _blur(inside, sigmas)


def error_weight_map(
    predictions: Tensor | np.ndarray,
    targets: Tensor | np.ndarray,
    *,
    peak: float,
    sigma: float,
    spacing: Spacing | None = None,
    pool_axes: Sequence[int] = (),
    ignore_index: int = -100,
) -> Tensor:
    """A map from a network's mistakes: `peak` where it errs most often, and 1 where it never does.

    The rate of error over the cases is blurred, and mapped linearly to that range. The cases
    must share one grid, on which a position means the same in each, as in fovea-centred scans.
    Use validation cases, since a network has learnt its training cases by heart.

    Args:
        predictions: Predicted labels `(N, *S)`, or foreground probabilities if they are floats.
        targets: True labels `(N, *S)`; only 0 and 1 if the predictions are probabilities.
        peak: The weight of the worst place.
        sigma: The blur's standard deviation, in the units of `spacing`.
        spacing: A voxel's size along each axis of `S`. By default 1.
        pool_axes: Axes of `S` to average over, which get length 1. For B-scans, `(0,)` gives a
            weight to each column, at whatever depth the retina lies.
        ignore_index: The label of voxels to leave out.

    Returns:
        Floats of shape `S`, all 1 if there is no mistake.

    Examples:
        >>> targets = torch.zeros(1, 2, 3, dtype=torch.long)
        >>> predictions = torch.tensor([[[0, 1, 1], [0, 1, 0]]])
        >>> error_weight_map(predictions, targets, peak=5.0, sigma=0.0, pool_axes=(0,))
        tensor([[1., 5., 3.]])
    """
    _require_peak(peak)
    predicted, truth = as_tensor(predictions).detach(), as_tensor(targets).detach()
    if predicted.shape != truth.shape or predicted.numel() == 0:
        raise ValueError(
            "predictions and targets must have one shape (N, *S), with no channel axis and at "
            f"least one case, but have {tuple(predicted.shape)} and {tuple(truth.shape)}."
        )
    sigmas = _sigmas(sigma, spacing, truth.shape[1:])
    if not all(-len(sigmas) <= axis < len(sigmas) for axis in pool_axes):
        raise ValueError(f"pool_axes must be among a case's {len(sigmas)} axes: {pool_axes}.")
    truth = truth.to(predicted.device, torch.float32)
    valid = truth != ignore_index
    if predicted.is_floating_point():
        errors = (_memberships(predicted) - _memberships(truth * valid)).abs()
    else:
        errors = (predicted != truth.round()).float()
    pooled = [0, *(1 + axis % len(sigmas) for axis in pool_axes)]
    # Nothing was seen beyond the border. Repeating the edge would count its errors many times.
    mistakes, seen = (
        _blur(counts.sum(pooled, keepdim=True, dtype=errors.dtype)[0], sigmas, "constant")
        for counts in (errors * valid, valid)
    )
    tiny = torch.finfo(errors.dtype).tiny
    rate = mistakes / seen.clamp_min(tiny)
    return 1 + (peak - 1) * (rate / rate.amax().clamp_min(tiny))


def require_band(peak: float, band: Sequence[float], sigma: float) -> None:
    """Refuse what `band_weight_map` cannot draw."""
    _require_peak(peak)
    if len(band) != 2 or not 0 <= band[0] < band[1] <= 1:
        raise ValueError(f"band must be two rising fractions of the width, but is {band}.")
    if not 0 <= sigma <= 1:
        raise ValueError(f"sigma is a fraction of the width, from 0 to 1, but is {sigma}.")


def _require_peak(peak: float) -> None:
    """Refuse a peak that would make a weight negative or infinite."""
    if not 0 <= peak < math.inf:
        raise ValueError(f"peak must be finite and not negative, but is {peak}.")


def _memberships(values: Tensor) -> Tensor:
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values * deferred_check((values >= 0) & (values <= 1), Problem.MEMBERSHIP, values)


def _sigmas(sigma: float, spacing: Spacing | None, size: Sequence[int]) -> list[float]:
    """The blur along each axis, in voxels."""
    if len(size) not in (2, 3):
        raise ValueError(
            f"A weight map is built on 2 or 3 spatial axes, but got {tuple(size)}. "
            "Index away a channel axis."
        )
    steps = spacing_tuple(spacing, len(size))
    extent = max(step * length for step, length in zip(steps, size, strict=True))
    if not 0 <= sigma <= extent:
        raise ValueError(
            f"sigma must be from 0 to the image's extent, {extent:g}, but is {sigma:g}. "
            "Give it in the units of spacing."
        )
    return [sigma / step for step in steps]


def _blur(values: Tensor, sigmas: Sequence[float], mode: str = "replicate") -> Tensor:
    """Filter the last axes with Gaussians. `mode` pads them, as for `F.pad`."""
    for axis, sigma in enumerate(sigmas, start=values.ndim - len(sigmas)):
        radius = int(KERNEL_RADIUS * sigma + 0.5)
        if radius == 0 or values.shape[axis] == 1 or values.numel() == 0:
            continue
        offsets = torch.arange(-radius, radius + 1, dtype=values.dtype, device=values.device)
        lines = values.movedim(axis, -1)
        padded = F.pad(lines.reshape(1, -1, lines.shape[-1]), (radius, radius), mode=mode)
        with autocast_off(values.device):
            kernel = (-0.5 * (offsets / sigma) ** 2).softmax(0).expand(padded.shape[1], 1, -1)
            blurred = F.conv1d(padded, kernel, groups=padded.shape[1])
        values = blurred.reshape(lines.shape).movedim(-1, axis)
    return values.clamp(min=0).contiguous()
