"""The precision that the library computes in, and when it may look at a value."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def strip_metadata(tensor: Tensor) -> Tensor:
    """Drop the metadata of MONAI's `MetaTensor`, which would ride along on every operation."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def to_float32(tensor: Tensor) -> Tensor:
    """Return a plain tensor in float32, or in float64 if it came so."""
    tensor = strip_metadata(tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def count_voxels(mask: Tensor) -> Tensor:
    """The number `(B,)` of true values in each sample."""
    return mask.flatten(1).sum(1, dtype=torch.int32)


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    """Keep the enclosed operations in the precision of their inputs."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on this tensor without stalling a device or breaking a graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()
