"""Whether a device's results are those of the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str:
    """Hold the norm of each error against the norm of what was expected, and name the worst."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        assert ours.shape == theirs.shape, f"the shape is {ours.shape}, not {theirs.shape}"
        errors.append((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
    assert expected[-1].any(), "the reference is all zeros, so this would show nothing"
    listed = ", ".join(f"{error:.1e}" for error in errors)
    worst = torch.stack(errors).max()  # unlike Python's, this keeps a NaN
    assert worst <= tolerance, f"the relative errors are {listed}, but {tolerance:g} is allowed"
    return f"error {worst:.0e}"
