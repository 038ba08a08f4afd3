"""How the kernels see a tensor: as `(B, C, voxels)`, through three strides."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


def flatten(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """The tensor and its strides, 0 where it broadcasts. Only a crop or a transpose is copied."""
    flat = tensor.flatten(2)
    by_sample, by_channel, by_voxel = (flat.stride(a) * (flat.shape[a] > 1) for a in range(3))
    return flat, by_sample, by_channel, by_voxel


@contextmanager
def writable(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as `(B, C, voxels)`, for a kernel to fill."""
    flat = tensor.flatten(2)
    yield flat
    if flat.data_ptr() != tensor.data_ptr():
        tensor.copy_(flat.view_as(tensor))
