"""Affine and intensity augmentation of whole batches, for dense and for sparse labels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.geometry.rotation import count_angles, rotation_matrix

UNLABELLED = -100


class Augmentation(NamedTuple):
    """Random changes for images with cubic voxels and standardised intensities.

    Attributes:
        flips: The spatial axes that may be mirrored.
        degrees: The largest rotation about each axis.
        zoom: The largest enlargement; its inverse is the largest reduction.
        shift: The largest shift, as a share of the image's size.
        unwarped: The share of samples that are only flipped. Resampling smooths a voxel's own
            speckle away, and a network that has never seen it fails on a raw scan.
    """

    flips: tuple[int, ...] = ()
    degrees: float = 20.0
    zoom: float = 1.2
    shift: float = 0.06
    unwarped: float = 0.0

    def __call__(
        self, images: Tensor, labels: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Change `images` and `labels`, both `(B, 1, *S)` on the CPU.

        The labels come back as int64, and are `UNLABELLED` where the view leaves the image.
        """
        matrix, offset = self._draw(images, generator)
        half = torch.tensor(images.shape[2:]) / 2
        theta = torch.cat([matrix * half / half[:, None], (offset / half)[..., None]], 2)
        # affine_grid counts the axes backwards.
        theta = torch.cat([theta[..., :-1].flip(1, 2), theta[..., -1:].flip(1)], 2)
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        moved = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        shifted = labels.float() - UNLABELLED  # so that the padding of 0 means unlabelled
        pulled = F.grid_sample(shifted, grid, mode="nearest", align_corners=False)
        pulled = pulled.long() + UNLABELLED
        if (labels == UNLABELLED).float().mean() > 0.5:
            _restore_lost_labels(pulled, labels, matrix, offset)
        return _change_intensities(moved, generator), pulled

    def _draw(self, images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The map from a new voxel to its source, about the image's centre."""
        batch, dims = len(images), images.ndim - 2
        angles = _uniform((batch, count_angles(dims)), generator) * math.radians(self.degrees)
        matrix = rotation_matrix(angles) * self.zoom ** _uniform((batch, 1, 1), generator)
        still = torch.zeros(batch, dtype=torch.bool)
        if self.unwarped:
            still = torch.rand(batch, generator=generator) < self.unwarped
        matrix[still] = torch.eye(dims)
        for axis in self.flips:
            matrix[:, axis] *= torch.where(_uniform((batch, 1), generator) < 0, -1, 1)
        offset = _uniform((batch, dims), generator) * self.shift * torch.tensor(images.shape[2:])
        return matrix, offset * ~still[:, None]


def _restore_lost_labels(pulled: Tensor, labels: Tensor, matrix: Tensor, offset: Tensor) -> None:
    """Resampling skips some voxels, and a click is only one. So carry each label forwards too."""
    found = (labels[:, 0] != UNLABELLED).nonzero()
    sample, source = found[:, 0], found[:, 1:]
    size = torch.tensor(labels.shape[2:])
    centred = source - (size - 1) / 2 - offset[sample]
    target = ((matrix.inverse()[sample] * centred[:, None]).sum(2) + (size - 1) / 2).round().long()
    in_view = ((target >= 0) & (target < size)).all(1)
    where = (sample[in_view], 0, *target[in_view].T)
    carried = labels[(sample[in_view], 0, *source[in_view].T)].long()
    pulled[where] = torch.where(pulled[where] == UNLABELLED, carried, pulled[where])


def _change_intensities(images: Tensor, generator: torch.Generator) -> Tensor:
    """Gamma, contrast, brightness and noise, in about nnU-Net's ranges."""
    each = (len(images), *[1] * (images.ndim - 1))
    low, high = (bound.view(each) for bound in images.flatten(1).aminmax(dim=1))
    span = (high - low).clamp(min=1e-6)
    images = ((images - low) / span) ** (1.4 ** _uniform(each, generator)) * span + low
    images = images * 1.25 ** _uniform(each, generator) + 0.2 * _uniform(each, generator)
    noise = torch.randn(images.shape, generator=generator)
    return images + 0.1 * _uniform(each, generator).abs() * noise


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return 2 * torch.rand(shape, generator=generator) - 1
