"""The precision that the library computes in, and when it may look at a value."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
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


def as_tensor(values: Any) -> Tensor:
    """A plain tensor of a tensor, an array or a list."""
    return strip_metadata(values) if isinstance(values, Tensor) else torch.tensor(np.array(values))


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Shape `values` `(C,)` to broadcast over the channels of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2))


def softplus(values: Tensor) -> Tensor:
    """`log(1 + exp(values))`. Torch's usual threshold of 20 is exact only in float32."""
    return F.softplus(values, threshold=40)


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` over a short axis, in full precision: TF32 rounds the inputs of a matmul."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
