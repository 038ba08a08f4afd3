"""Where a target holds each model's organs, and a box of fixed size around each.

The features are computed in these boxes, so their cost depends neither on the image's size nor on
the number of classes. Nothing here waits for the device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.tensors import as_integers, is_readable, numbers
from shapeloss.losses._batch import Batch
from shapeloss.organs.regions import CELLS, nearest_instance

# A box's cells along each axis: about as fine as a model's own grid. A larger organ is subsampled.
_SIDE = {2: 128, 3: 40}


class Views(NamedTuple):
    """A box of `P` cells for each of `I` instances of `M` organs in `B` samples; `N` in all.

    Attributes:
        shape: The cells along each axis.
        layout: `(B, I, M)`.
        spacing: The cells' size, `(N, D)`.
        centre: Each box's centre, measured from the image's, `(N, D)`.
        voxels: The flat index of each cell's voxel, `(B, I, M, 1, P)`; `None` for whole images.
        own: Whether a cell is nearest to this instance, of that shape; `None` if `I` is 1.
    """

    shape: tuple[int, ...]
    layout: tuple[int, int, int]
    spacing: Tensor
    centre: Tensor
    voxels: Tensor | None
    own: Tensor | None


def take(views: Views, volume: Tensor, channels: Tensor) -> Tensor:
    """Read `volume` `(B, C, *S)` at each model's `channels` `(M, X)`. A lone channel serves all.

    Returns:
        Values that broadcast to `(B, I, M, X, P)`.
    """
    flat, voxels = volume.flatten(2), views.voxels
    if flat.shape[1] == 1:
        if voxels is None:
            return flat[:, None, None]
        return flat[:, 0].gather(1, voxels.flatten(1)).view_as(voxels)
    channels = channels.clamp(min=0)
    if voxels is None:
        return flat.index_select(1, channels.flatten()).unflatten(1, channels.shape)[:, None]
    samples = torch.arange(len(flat), device=flat.device).view(-1, 1, 1, 1, 1)
    return flat[samples, channels[:, :, None], voxels]


def as_images(views: Views, values: Tensor, elsewhere: float | bool) -> Tensor:
    """From `(B, I, M, X, P)` to `(N, X, *shape)`, with `elsewhere` beyond each instance's cells."""
    values = values if views.own is None else torch.where(views.own, values, elsewhere)
    return values.expand(*views.layout, -1, -1).flatten(0, 2).unflatten(2, views.shape)


@torch.no_grad()
def find_views(
    batch: Batch, labels: Tensor, most_for_one: Tensor, instances: int, margin: Tensor | None
) -> Views:
    """The boxes around a target's organs.

    Args:
        batch: The input.
        labels: Those of each model, `(M, X)`, padded with -1.
        most_for_one: The volume above which a model's pieces are several organs, `(M,)`.
        instances: The most organs of one model in an image.
        margin: How far each model's box reaches beyond its organ, `(M,)`; `None` for whole images.
    """
    size, spacing = tuple(batch.raw.shape[2:]), batch.spacing
    grid = [min(length, CELLS[len(size)]) for length in size]
    axes = [torch.arange(length, dtype=torch.int32, device=spacing.device) for length in size]
    cells = _flat_index([axis * n // len(axis) for axis, n in zip(axes, grid, strict=True)], grid)
    counts = _count_in_cells(batch, labels, cells, math.prod(grid)).unflatten(2, grid)
    several = counts.flatten(2).sum(2) * spacing.prod(1, keepdim=True) > most_for_one
    ranks = _rank_instances(counts, several, spacing, size, instances)
    if ranks is None:
        instances = 1
    elif is_readable(ranks):
        instances = int(ranks.max()) + 1

    layout = (len(spacing), instances, len(labels))
    slots = torch.arange(instances, device=spacing.device).view(-1, 1, 1)
    spacing = spacing[:, None, None].expand(*layout, -1)
    shape = size if margin is None else tuple(min(n, _SIDE[len(size)]) for n in size)
    voxels, centre = None, torch.zeros_like(spacing)
    if margin is not None and shape != size:
        occupied = counts.flatten(2)[:, None] > 0
        occupied = occupied if ranks is None else occupied & (ranks[:, None] == slots)
        margins = margin[:, None] / spacing
        voxels, stride, centre = _boxes(occupied.unflatten(3, grid), margins, size, shape)
        spacing, centre = spacing * stride, spacing * centre

    own = None
    if ranks is not None and instances > 1:
        at = cells if voxels is None else cells[voxels].movedim(1, 2).flatten(2)
        own = (
            ranks.gather(2, at.long().expand(*layout[::2], -1))
            .unflatten(2, (-1, math.prod(shape)))
            .movedim(2, 1)
        )
        own = (own == slots)[:, :, :, None]
    return Views(shape, layout, spacing.flatten(0, 2), centre.flatten(0, 2), voxels, own)


def _count_in_cells(batch: Batch, labels: Tensor, cells: Tensor, total: int) -> Tensor:
    """How many voxels of each model `(B, M, total)` lie in each cell of a coarse grid."""
    values, channels = batch.target.values.flatten(2), len(batch.classes) + 1
    counts = batch.spacing.new_zeros(len(values), channels, total)
    if values.is_floating_point():
        inside = batch.inside(batch.classes).flatten(2).to(counts.dtype)
        counts[:, 1:].scatter_add_(2, cells.long().expand_as(inside), inside)
    else:
        first = torch.arange(0, counts.numel(), channels * total, device=cells.device).int()
        index = (cells + first[:, None]).add_(values[:, 0], alpha=total).flatten()
        counts.view(-1).index_add_(0, index, counts.new_ones(()).expand_as(index))
    return (counts[:, labels.clamp(min=0)] * (labels > 0)[:, :, None]).sum(2)


def _rank_instances(
    counts: Tensor, several: Tensor, spacing: Tensor, size: tuple[int, ...], instances: int
) -> Tensor | None:
    """The instance `(B, M, cells)` that each cell is nearest; `None` if known to be the first."""
    if is_readable(several) and not several.any():
        return None
    widths = numbers([n / cells for n, cells in zip(size, counts.shape[2:], strict=True)], spacing)
    steps = (spacing * widths)[:, None].expand(*several.shape, -1)
    ranks = nearest_instance(counts.flatten(0, 1)[:, None], steps.flatten(0, 1), instances)
    return ranks.view(*several.shape, -1) * several[:, :, None]


def _boxes(
    occupied: Tensor, margins: Tensor, size: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes in the image around the cells `(B, I, M, *G)`: their voxels, strides and centres."""
    ends = []
    for axis in range(3, occupied.ndim):
        along = as_integers(occupied.movedim(axis, 3).flatten(4)).amax(4)
        ends.append(torch.stack([along, along.flip(3)]).argmax(4))
    length, side, cells = (numbers(n, margins) for n in (size, shape, occupied.shape[3:]))
    before, after = torch.stack(ends, 4) * (length / cells)  # the empty voxels at either end
    stride = torch.minimum(length - before - after + 2 * margins, length).div(side).clamp(min=1)
    room = length - stride * side
    start = torch.minimum((room + before - after) / 2, room).floor().clamp(min=0)
    offsets = torch.arange(0.5, max(shape), dtype=start.dtype, device=start.device)
    places = torch.addcmul(start[..., None], stride[..., None], offsets).nan_to_num().long()
    indices = [places[..., axis, :n] for axis, n in enumerate(shape)]
    return _flat_index(indices, list(size))[:, :, :, None], stride, start - room / 2


def _flat_index(indices: list[Tensor], size: list[int]) -> Tensor:
    """From indices `(..., n)` along each axis to those of their whole grid, `(..., cells)`."""
    flat = indices[0]
    for index, length in zip(indices[1:], size[1:], strict=True):
        flat = index.unsqueeze(-2).add(flat.unsqueeze(-1), alpha=length).flatten(-2)
    return flat
