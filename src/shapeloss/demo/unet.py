"""A U-Net small enough to train on one CPU core."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

_CONVOLUTION = {2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
_NORM = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


class UNet(nn.Module):
    """A 2D or 3D U-Net that maps images `(B, C, *S)` of any size to logits of the same size.

    Each level halves the grid with a strided convolution. The finest level, which would cost most,
    has only one convolution before it and none after; `head` is the last layer.

    Args:
        dims: 2 or 3.
        in_channels: The image's channels.
        out_channels: The logits' channels.
        widths: The channels at each level, finest first.

    Examples:
        >>> UNet(3, 1, 2)(torch.zeros(1, 1, 20, 17, 16)).shape
        torch.Size([1, 2, 20, 17, 16])
    """

    def __init__(
        self,
        dims: int,
        in_channels: int = 1,
        out_channels: int = 2,
        widths: Sequence[int] = (8, 16, 32, 64),
    ) -> None:
        super().__init__()
        if dims not in _CONVOLUTION:
            raise ValueError(f"dims must be 2 or 3, but is {dims}.")
        levels = list(pairwise(widths))
        self.stem = _block(dims, in_channels, widths[0])
        self.down = nn.ModuleList(
            nn.Sequential(_block(dims, fine, coarse, stride=2), _block(dims, coarse, coarse))
            for fine, coarse in levels
        )
        self.up = nn.ModuleList(_TRANSPOSED[dims](coarse, fine, 2, 2) for fine, coarse in levels)
        self.merge = nn.ModuleList(
            [nn.ReLU(), *(_block(dims, width, width) for width in widths[1:-1])]
        )
        self.head = _CONVOLUTION[dims](widths[0], out_channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        features = self.stem(images)
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for level, skip in reversed(list(enumerate(skips))):
            # An axis of odd length comes back one voxel longer.
            enlarged = self.up[level](features)[(..., *map(slice, skip.shape[2:]))]
            features = self.merge[level](torch.add(enlarged, skip))
        return self.head(features)


def _block(dims: int, inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        _CONVOLUTION[dims](inputs, outputs, 3, stride, padding=1, bias=False),
        _NORM[dims](outputs),
        nn.ReLU(inplace=True),
    )
