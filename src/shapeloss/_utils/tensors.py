"""The precision that the library computes in, and when it may look at a value."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CACHED_VALUES = 1 << 20
"""A CPU passes over this many floats several times as fast as over far more, which leave its cache
and which the allocator maps afresh, page by page."""


def strip_metadata(tensor: Tensor) -> Tensor:
    """Drop the metadata of MONAI's `MetaTensor`, which would ride along on every operation."""
    return tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor


def to_float32(tensor: Tensor) -> Tensor:
    """Return a plain tensor in float32, or in float64 if it came so."""
    tensor = strip_metadata(tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_integers(mask: Tensor) -> Tensor:
    """Booleans for operations that refuse them: as bytes, but torch 2.6 miscompiles those."""
    return mask.int() if torch.compiler.is_compiling() else mask.view(torch.uint8)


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


def numbers(values: Sequence[float], like: Tensor) -> Tensor:
    """A few Python numbers, in the type and on the device of `like`.

    Unlike `torch.tensor`, this copies nothing from the host, so the device need not wait. Unlike
    `torch.full`, it does not tie a compiled graph to the values.
    """
    one = like.new_ones(())
    return torch.stack([one * value for value in values])


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    """Likewise for any number of whole numbers from -1 up, in two launches."""
    every = torch.arange(-1, max(values) + 1, device=device)
    return torch.stack([every[value + 1] for value in values])


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Shape `values` `(C,)` to broadcast over the channels of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2))


def softplus(values: Tensor) -> Tensor:
    """`log(1 + exp(values))`. Torch's usual threshold of 20 is exact only in float32."""
    return F.softplus(values, threshold=40)


def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` over a short axis, in full precision: TF32 rounds the inputs of a matmul."""
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def average(values: Tensor, used: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """The means along `dim` of the values that are `used`, and their counts. Any NaN shows."""
    counts = used.sum(dim)
    return (values * used).sum(dim) / counts.clamp(min=1), counts


def join(parts: list[Tensor]) -> Tensor:
    """Concatenate channels, with no copy if there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def require_tensor(image: Tensor, name: str) -> None:
    """Refuse an argument `name` that is no tensor."""
    if not isinstance(image, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but is a {type(image).__name__}. "
            f"For one array, pass torch.as_tensor({name})[None, None]."
        )


def read_maps(image: Tensor, name: str, dims: int, channels: int | None = None) -> Tensor:
    """Check that the argument `name` is a batch `(B, channels, *S)`, and return it as floats."""
    require_tensor(image, name)
    if image.ndim != dims + 2 or channels not in (None, image.shape[1]):
        raise ValueError(
            f"This is a {dims}D model, so {name} must have the shape (B, {channels or 'C'}, *S) "
            f"with {dims} spatial axes, but has {tuple(image.shape)}."
        )
    return to_float32(image)
