"""The network that nnU-Net plans for a patch of 128³."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTHS = (32, 64, 128, 256, 320, 320)


class UNet(nn.Module):
    """Takes `(B, 1, *S)` in 3D, and gives logits at each level of its decoder, finest first."""

    def __init__(self, classes: int, widths: Sequence[int] = WIDTHS) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.stem = _stage(1, widths[0])
        self.down = nn.ModuleList(_stage(fine, coarse, stride=2) for fine, coarse in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.merge = nn.ModuleList(_stage(2 * fine, fine) for fine, _ in pairs)
        self.heads = nn.ModuleList(nn.Conv3d(fine, classes, 1) for fine, _ in pairs)

    def forward(self, images: Tensor) -> list[Tensor]:
        skips = [self.stem(images)]
        for stage in self.down:
            skips.append(stage(skips[-1]))
        features, outputs = skips.pop(), []
        for level in reversed(range(len(skips))):
            features = self.merge[level](torch.cat([self.up[level](features), skips.pop()], 1))
            outputs.append(self.heads[level](features))
        return outputs[::-1]


def _stage(channels: int, width: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for convolution in nn.Conv3d(channels, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1):
        layers += [convolution, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)
