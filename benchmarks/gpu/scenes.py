"""Synthetic batches, and shape models of their organ."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss import ShapeModel, fit_shape_model, signed_distance
from shapeloss.synthetic import kidney_shape

Shape = tuple[int, ...]

SMALL = {2: (45, 38), 3: (26, 22, 19)}
"""For the checks: no side is a multiple of a kernel's tile."""

_FIELD = 160.0  # every image's width in millimetres, along every axis


class Scene(NamedTuple):
    """Two samples: what a network with two heads gives, and what it should have given."""

    logits: Tensor
    sdm: Tensor
    labels: Tensor
    spacing: tuple[float, ...]

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Scene":
        """A copy whose outputs take gradients."""
        logits, sdm = (x.detach().to(device, dtype, copy=True).requires_grad_() for x in self[:2])
        return Scene(logits, sdm, self.labels.to(device, copy=True), self.spacing)


def scene(
    shape: Shape, classes: int = 3, device: torch.device | str = "cpu", seed: int = 0
) -> Scene:
    """A noisy and misplaced prediction. No voxel is so unsure that rounding decides its class."""
    truth, spacing = labels(shape, classes, seed).to(device), _spacing(shape)
    predicted = truth.roll(max(shape[0] // 20, 1), 2)
    predicted[:, :, : shape[0] // 8, : shape[1] // 8] = 1  # what no shape explains
    random = torch.Generator(device).manual_seed(seed)
    logits = torch.rand(2, classes, *shape, device=device, generator=random)
    logits.scatter_add_(
        1, predicted.long(), torch.full_like(logits[:, :1], 1.5 + math.log(classes))
    )
    sdm = 1.1 * signed_distance(predicted == 1, spacing=spacing)
    return Scene(logits.requires_grad_(), sdm.requires_grad_(), truth, spacing)


def labels(shape: Shape, classes: int, seed: int = 0) -> Tensor:
    """`(2, 1, *shape)` in nnU-Net's type. A kidney is label 1, and each further label a box."""
    number, inside = torch.tensor(0), torch.tensor(True)
    for size in shape:  # five boxes along each axis, with gaps
        place = torch.arange(size) * 5 / size
        number, inside = 5 * number[..., None] + place.long(), inside[..., None] & (place % 1 > 0.4)
    boxes = (number + 2) * (inside & (number + 2 < classes))
    kidneys = torch.stack([_kidney(shape, 100 + 2 * seed + sample) for sample in range(2)])
    return torch.where(kidneys, 1, boxes)[:, None].short()


@functools.cache
def kidney_model(dims: int, full_size: bool = False) -> ShapeModel:
    """A quick fit. At `full_size` it costs a loss what a default one does: 32 modes, all cells."""
    shape = (48,) * dims if full_size else SMALL[dims]
    masks = [_kidney(shape, seed) for seed in range(34 if full_size else 8)]
    modes, cells = (32, None) if full_size else (4, 10**dims * 4)
    return fit_shape_model(
        masks, spacing=_spacing(shape), modes=modes, cells=cells, stn_steps=5, progress=False
    )


@functools.cache
def _kidney(shape: Shape, seed: int) -> Tensor:
    return torch.as_tensor(kidney_shape(seed, shape=shape, spacing=_spacing(shape)).mask)


def _spacing(shape: Shape) -> tuple[float, ...]:
    return tuple(_FIELD / size for size in shape)
