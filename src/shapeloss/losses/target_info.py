"""Where each organ of a target lies, and whether it is whole, so that its modes mean something."""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.tensors import is_readable, matrix_product
from shapeloss.geometry.exposure import is_cut
from shapeloss.geometry.moments import Moments, ball_radius, measure_moments, quick_axes
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.regions import nearest_instance
from shapeloss.geometry.sampling import per_sample, sample_points
from shapeloss.losses.batch import Batch
from shapeloss.losses.model_stack import ModelStack

# By how much an organ may be wider or narrower than any in the fit: to count as the same organ,
# well beyond the 1.4 of scaling augmentation; and before it points to wrong units, of which the
# mildest, centimetres, give 10.
_SIZE_TOLERANCE, _ABSURD_SIZE = 2.5, 5.0
# Patches often hold small fragments, so it takes many absurdly small organs to blame the units.
_SMALL_ORGANS, _SMALL_PER_ORDINARY = 20, 4


class TargetStatus(IntEnum):
    """What a target shows of an organ."""

    WHOLE = 0
    ABSENT = 1  # no surface: an empty or a full mask
    CUT = 2  # by the image's border, or by ignored voxels
    MISFIT = 3  # in pieces, or unlike the model in shape or size


class TargetInfo(NamedTuple):
    """The `I` instances of each of `M` organs in each of `B` samples, `N` in all.

    Attributes:
        status: Each one's `TargetStatus`, `(B, M, I)`.
        whole: Whether `(B, M, I)` that is `WHOLE`.
        sizeable: Whether `(B, M, I)` enough of it is in view to have a pose.
        moments: Of the `N` masks.
        pose: The `N` poses that the moments give, each in the flip that fits its model best.
        spacing: `(N, D)`.
        regions: Booleans `(B, M, I, *S)` that divide the image among them; `None` if `I` is 1.
    """

    status: Tensor
    whole: Tensor
    sizeable: Tensor
    moments: Moments
    pose: Pose
    spacing: Tensor
    regions: Tensor | None


def inspect_target(stack: ModelStack, batch: Batch) -> TargetInfo:
    """Find and judge the organs of a batch's target, once for all terms."""
    learning = stack.training and torch.is_grad_enabled()
    return batch.share(("target_info", stack.key), lambda: _inspect(stack, batch, learning))


def by_instance(maps: Tensor, regions: Tensor | None) -> Tensor:
    """From `(B, M, *S)` to `(N, 1, *S)`, with zeros outside each instance's region."""
    maps = maps.unsqueeze(2)
    return (maps if regions is None else maps * regions).flatten(0, 2).unsqueeze(1)


@torch.no_grad()
def _inspect(stack: ModelStack, batch: Batch, learning: bool) -> TargetInfo:
    wholes, valid = stack.wholes(batch), batch.valid
    inside, truth = batch.inside(wholes), batch.truth(wholes)
    sdm = batch.distances(stack.structures(batch), max([model.reach for model in stack.models]))
    voxels = truth.flatten(2).sum(2)
    # A soft target is nowhere quite 0.
    hard = inside.to(truth.dtype) if batch.target.values.is_floating_point() else truth
    regions = _find_regions(stack, hard, voxels, batch.spacing)
    shape = (*inside.shape[:2], 1 if regions is None else regions.shape[2])
    spacing = batch.spacing[:, None, None].expand(*shape, -1).flatten(0, 2)
    moments = measure_moments(by_instance(truth, regions), spacing)
    scale = ball_radius(moments).view(shape) / stack.radius[:, None]
    pose, overlap = _orient(stack, sdm, batch.spacing, moments, scale)

    masks, contact, outside = by_instance(inside, regions), None, ~inside
    if valid is not None:
        touching = stack.per_model(sdm < per_sample(0.51 * batch.spacing.amax(1), sdm)).bool()
        contact, outside = by_instance(touching & ~valid, regions), outside & valid
    present = _any(masks).view(shape) & _any(outside)[:, :, None]
    cut = is_cut(masks, spacing, hidden_contact=contact).view(shape)
    alike = overlap >= stack.least_overlap[:, None]
    small, large = stack.smallest_scale[:, None] / scale, scale / stack.largest_scale[:, None]
    ordinary = torch.maximum(small, large) < _SIZE_TOLERANCE

    # Below 200 voxels a mask is label noise, which says nothing about units.
    telling = present & alike & ~cut & (voxels[:, :, None] > 200)
    absurd = telling & (torch.stack([small, large]) > _ABSURD_SIZE)
    _require_units(stack, batch, present & ordinary, absurd, learning)

    status = torch.where(alike & ordinary, int(TargetStatus.WHOLE), int(TargetStatus.MISFIT))
    status.masked_fill_(cut, int(TargetStatus.CUT)).masked_fill_(~present, int(TargetStatus.ABSENT))
    whole, sizeable = status == int(TargetStatus.WHOLE), present & (small < _SIZE_TOLERANCE)
    return TargetInfo(status, whole, sizeable, moments, pose, spacing, regions)


def _find_regions(
    stack: ModelStack, truth: Tensor, voxels: Tensor, spacing: Tensor
) -> Tensor | None:
    """There is always room for a second instance, so that a model of one kidney serves for both."""
    count = max([2] + [model.instances for model in stack.models])
    volumes = voxels * spacing.prod(1, keepdim=True) / stack.volume
    several = (volumes > stack.most_for_one).flatten()
    if is_readable(several) and not several.any():
        return None
    steps = spacing[:, None].expand(*voxels.shape, -1).flatten(0, 1)
    ranks = nearest_instance(truth.flatten(0, 1)[:, None], steps, count)
    ranks = ranks * per_sample(several, ranks)
    if is_readable(ranks) and (count := int(ranks.max()) + 1) == 1:
        return None
    ranks = F.interpolate(ranks, truth.shape[2:], mode="nearest-exact")
    slots = torch.arange(count, dtype=ranks.dtype, device=ranks.device)
    return (ranks == per_sample(slots, ranks[0])).unflatten(0, voxels.shape)


def _orient(
    stack: ModelStack, sdm: Tensor, spacing: Tensor, moments: Moments, scale: Tensor
) -> tuple[Pose, Tensor]:
    """Each model's orientation search at once: the poses, and how much of it each covers."""
    shape, dims = scale.shape, stack.dims
    axes = quick_axes(moments.covariance).unflatten(0, shape)
    centroid, size = moments.centroid.unflatten(0, shape), scale[..., None]
    points = matrix_product(axes * size[..., None], stack.points[:, None]) + centroid[..., None]
    points, size = stack.per_structure(points, 1), stack.per_structure(size, 1)
    steps = spacing[:, None].expand(*sdm.shape[:2], -1).flatten(0, 1)
    view = sample_points(sdm.flatten(0, 1)[:, None], steps, points.mT.flatten(2, 3).flatten(0, 1))
    truncation = stack.per_structure(stack.truncation)[:, None, None]
    depth = truncation - (view.view_as(points[:, :, :, 0]) / size).clamp(-truncation, truncation)

    templates = stack.templates.to(depth.dtype)
    agreement = torch.einsum("bkip,ktp->bkit", depth, templates)
    best = stack.per_model(agreement.sub_(stack.template_norms[:, None], alpha=0.5)).argmax(3)
    rows = torch.arange(len(templates), device=best.device)[:, None]
    expected = stack.per_model(templates[rows, stack.per_structure(best, 1)] > truncation).bool()
    covered = expected & stack.per_model(depth > truncation).bool()
    overlap = covered.sum(3) / expected.sum(3).clamp(min=1)
    rotation = matrix_product(axes, stack.rotations[best])
    if any([model.transformer.search is None for model in stack.models]):
        posed = stack.posed[:, None]
        identity = torch.eye(dims, dtype=axes.dtype, device=axes.device)
        rotation = torch.where(posed[..., None, None], rotation, identity)
        centroid = torch.where(posed[..., None], centroid, stack.origin[:, None])
        scale, overlap = torch.where(posed, scale, 1.0), torch.where(posed, overlap, 1.0)
    return Pose(rotation.flatten(0, 2), centroid.flatten(0, 2), scale.flatten()), overlap


def _require_units(
    stack: ModelStack, batch: Batch, ordinary: Tensor, absurd: Tensor, learning: bool
) -> None:
    """Blame the units for an absurd size only if it is the rule among these and the training's."""
    counts = torch.cat([ordinary[None], absurd]).flatten(1).sum(1)
    usual, small, large = stack.sizes_seen.add_(counts) if learning else stack.sizes_seen + counts
    mostly = torch.stack([small > _SMALL_ORGANS + _SMALL_PER_ORDINARY * usual, large > usual])
    finest = batch.spacing.amin().expand(2)
    batch.require(~(mostly & (counts[1:] > 0)), Problem.UNITS, finest, stack.models[0].frame.radius)


def _any(masks: Tensor) -> Tensor:
    return masks.flatten(2).view(torch.uint8).amax(2).view(torch.bool)
