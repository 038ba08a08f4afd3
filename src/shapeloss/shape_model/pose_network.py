"""The spatial transformer's localisation network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapeloss.geometry.pose import parameter_names

# Small, since it runs twice in every step of the losses that use it.
_WIDTHS = (16, 32)


class PoseNetwork(nn.Module):
    """A small residual network that reads how far a roughly aligned map is from the reference.

    It has no normalisation and no dropout, so training and evaluation mode are the same.

    Args:
        shape: The size of its input maps, 2D or 3D.
        generator: The source of its initial weights.

    Examples:
        >>> maps = torch.zeros(5, 1, 9, 7, 5)
        >>> PoseNetwork((9, 7, 5))(maps, maps[0]).shape
        torch.Size([5, 7])
    """

    def __init__(self, shape: tuple[int, ...], generator: torch.Generator | None = None) -> None:
        super().__init__()
        dims = len(shape)
        stages = zip((2, *_WIDTHS[:-1]), _WIDTHS, strict=True)
        self.stages = nn.Sequential(*(_Stage(dims, *widths, generator) for widths in stages))
        cells = math.prod(math.ceil(size / 2 ** len(_WIDTHS)) for size in shape)
        # Zeros, so that training starts from the pose that the moments gave.
        self.readout = nn.Parameter(torch.zeros(len(parameter_names(dims)), cells * _WIDTHS[-1]))

    def forward(self, view: Tensor, reference: Tensor) -> Tensor:
        """From maps `(B, 1, *shape)` in [-1, 1] to pose parameters `(B, 4)` or `(B, 7)`."""
        features = self.stages(torch.cat([view - reference, view], dim=1)).flatten(1)
        return F.linear(features, self.readout.to(view.dtype)) / math.sqrt(features.shape[1])

    def freeze(self) -> None:
        """Turn the weights into buffers, out of reach of optimisers, DDP and `requires_grad_`."""
        for module in self.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, weight.detach())


class _Stage(nn.Module):
    """Halve the resolution, then apply one residual block."""

    def __init__(self, dims: int, inputs: int, width: int, generator: torch.Generator | None):
        super().__init__()
        self.down = _Convolution(dims, inputs, width, 2, generator)
        self.first = _Convolution(dims, width, width, 1, generator)
        self.second = _Convolution(dims, width, width, 1, generator)

    def forward(self, features: Tensor) -> Tensor:
        features = self.down(features)
        return features + self.second(F.silu(self.first(F.silu(features))))


class _Convolution(nn.Module):
    """A convolution that computes in its input's precision, and leaves the global seed alone."""

    def __init__(
        self, dims: int, inputs: int, outputs: int, stride: int, generator: torch.Generator | None
    ):
        super().__init__()
        weight = torch.randn(outputs, inputs, *[3] * dims, generator=generator)
        self.weight = nn.Parameter(weight / math.sqrt(inputs * 3**dims))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        convolve = F.conv2d if features.ndim == 4 else F.conv3d
        weight, bias = self.weight.to(features.dtype), self.bias.to(features.dtype)
        return convolve(features, weight, bias, stride=self.stride, padding=1)
