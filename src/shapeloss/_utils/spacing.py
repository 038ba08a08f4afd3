"""Voxel spacing, from whatever users hold it in to one tensor layout."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, deferred_check, error_for
from shapeloss._utils.tensors import numbers, strip_metadata

Spacing: TypeAlias = Sequence[float] | Sequence[Sequence[float]] | np.ndarray | Tensor
"""A voxel's size along each array axis: `(D,)`, or `(B, D)` for one row per sample."""


def spacing_tuple(spacing: Any, dims: int) -> tuple[float, ...]:
    """Read one spacing on the host, as Python floats. `None` means 1 on every axis."""
    if spacing is None:
        return (1.0,) * dims
    steps = spacing.tolist() if isinstance(spacing, (Tensor, np.ndarray)) else spacing
    if not isinstance(steps, Sequence) or len(steps) != dims or not all(map(_is_number, steps)):
        raise ValueError(f"spacing must hold {dims} numbers, one per axis, but is {spacing!r}.")
    for step in steps:
        if not 0 < step < math.inf:
            raise error_for(Problem.SPACING, step)
    return tuple(float(step) for step in steps)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0


def _holds_array_scalars(spacing: Any) -> bool:
    """As from nibabel's `get_zooms`. To the compiler they are tensors, and no numbers."""
    steps = spacing if isinstance(spacing, Sequence) else ()
    return any([not isinstance(step, (int, float, Sequence)) and step.ndim == 0 for step in steps])


def read_spacing(spacing: Spacing | None, like: Tensor, record: Tensor | None = None) -> Tensor:
    """Return `(B, D)` floats on the device of `like`, a `(B, C, *S)` tensor, without a stall.

    Where a bad value cannot raise at once, all are NaN.
    """
    batch, dims = like.shape[0], like.ndim - 2
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if isinstance(spacing, np.ndarray):
        spacing = torch.as_tensor(spacing.copy())
    elif torch.compiler.is_compiling() and _holds_array_scalars(spacing):
        spacing = torch.stack([torch.as_tensor(step) for step in spacing])  # type: ignore[union-attr]
    if isinstance(spacing, Tensor):
        steps = strip_metadata(spacing).detach()
        steps = steps.to(like.device, dtype, non_blocking=like.device.type == "cuda")
        steps = steps * deferred_check(
            (steps > 0) & steps.isfinite(), Problem.SPACING, steps, record
        )
    else:
        steps = _fill(spacing, dims, dtype, like.device)
    if steps.shape not in ((dims,), (batch, dims)):
        raise ValueError(
            f"spacing must have the shape ({dims},) or ({batch}, {dims}) for an input of shape "
            f"{tuple(like.shape)}, but has {tuple(steps.shape)}."
        )
    return steps.expand(batch, dims)


def finest_step(spacing: Any) -> float | None:
    """The smallest step of a checked spacing, if that can be known without asking a device."""
    if spacing is None:
        return 1.0
    if torch.compiler.is_compiling():  # a number in the graph would tie it to this spacing
        return None
    if isinstance(spacing, (Tensor, np.ndarray)):
        on_host = not isinstance(spacing, Tensor) or spacing.is_cpu
        return spacing.min().item() if on_host and 0 not in spacing.shape else None
    if not isinstance(spacing, Sequence):
        return float(spacing)
    steps = [finest_step(part) for part in spacing]
    known = [step for step in steps if step is not None]
    return min(known) if len(known) == len(steps) else None


def hold_spacing(spacing: Spacing | None) -> Any:
    """Check a constructor's spacing, and keep it as Python floats, which belong to no device."""
    if spacing is None:
        return None
    rows = spacing.tolist() if isinstance(spacing, (np.ndarray, Tensor)) else spacing
    if not isinstance(rows, Sequence):
        raise ValueError(f"spacing must hold one number per axis, but is {spacing!r}.")
    if any(np.ndim(row) > 0 for row in rows):
        return tuple(spacing_tuple(row, np.size(rows[0])) for row in rows)
    return spacing_tuple(rows, len(rows))


def _fill(spacing: Any, dims: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(spacing, Sequence) and len(spacing) > 0:
        if isinstance(spacing[0], Tensor) and spacing[0].ndim > 0:
            # A DataLoader collates tuples axis by axis, and a square list could be either.
            raise ValueError(
                "spacing is a list of tensors, which may run over axes or over samples. Stack it "
                "to (B, D): torch.stack(spacing, dim=1) if a DataLoader collated it from tuples."
            )
        if isinstance(spacing[0], (Sequence, np.ndarray)):
            return torch.stack([_fill(row, dims, dtype, device) for row in spacing])
    return numbers(spacing_tuple(spacing, dims), torch.empty(0, dtype=dtype, device=device))
