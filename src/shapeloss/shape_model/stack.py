"""The STNs and PCAs of several models, padded to one size so that one operation serves them all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import is_readable, matrix_product
from shapeloss.geometry.moments import (
    Moments,
    ball_radius,
    measure_moments,
    quick_axes,
    rotation_between,
)
from shapeloss.geometry.pose import Pose, parameter_names, pose_from_parameters
from shapeloss.geometry.rotation import rotation_matrix
from shapeloss.geometry.sampling import Grid, centred_positions, per_sample, resample_distances
from shapeloss.shape_model.alignment import NETWORK_PASSES, occupancy
from shapeloss.shape_model.fitted import FittedModel


class Frames(NamedTuple):
    """Facts `(N,)` of each map's model; see `Frame` and `Limits`."""

    radius: Tensor
    step: Tensor
    truncation: Tensor
    smallest_scale: Tensor
    largest_scale: Tensor
    least_overlap: Tensor


class ModelStack(Module):
    """`ShapeModel.encode` for `M` models of up to `Q` structures at once.

    Its methods take `N` maps `(N, Q, *S)`, which cycle through the models, and their spacing
    `(N, D)`. A structure that a model lacks is an empty map.
    """

    _frames: Tensor  # (M, facts)
    _origins: Tensor  # (M, D), for models of aligned data
    _posed: Tensor  # (M,), false for those
    _points: Tensor  # (M, D, P)
    _modes: Tensor  # (M, modes, Q P), each divided by its deviation
    _coarse_points: Tensor  # (M, D, cells)
    _references: Tensor  # (M, cells), in truncations
    _templates: Tensor  # (M, rotations, Q cells): the reference's depth below the plateau
    _template_norms: Tensor  # (M, rotations)
    _rotations: Tensor  # (rotations, D, D)

    def __init__(self, models: list[FittedModel]) -> None:
        super().__init__()
        self.models, self.dims = models, models[0].frame.dims
        for name, tensor in _tables(models).items():
            self.register_state(name, tensor, saved=False)

    def frames(self, like: Tensor) -> Frames:
        """The facts of each of the maps `like`."""
        return Frames(*self._cycle(self._frames, like).unbind(1))

    @torch.no_grad()
    def orient(self, sdm: Tensor, spacing: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        """`OrientationSearch`: the best rotations, and the share of the reference they cover."""
        frames, axes = self.frames(sdm), quick_axes(moments.covariance)
        upright = Pose(axes, moments.centroid, ball_radius(moments) / frames.radius)
        view = self._align_coarsely(sdm, spacing, upright, frames)
        depth = (1 - view).flatten(1)
        templates = self._templates.to(depth.dtype)
        agreement = torch.einsum("rmp,mtp->rmt", self._by_model(depth), templates)
        best = agreement.sub_(self._template_norms, alpha=0.5).argmax(2)
        chosen = templates[torch.arange(len(templates), device=best.device), best].flatten(0, 1)
        expected, inside = (depths.view_as(view).amax(1) > 1 for depths in (chosen, depth))
        overlap = (expected & inside).sum(1) / expected.sum(1).clamp(min=1)
        rotation = matrix_product(axes, self._rotations[best.flatten()].to(axes.dtype))
        return rotation, torch.where(self._cycle(self._posed, sdm) > 0, overlap, 1.0)

    def place(
        self, sdm: Tensor, spacing: Tensor, centre: Tensor, covariance: Tensor, rotation: Tensor,
        *, as_published: bool,
    ) -> Pose:  # fmt: skip
        """Eq. 3: the poses of maps near an organ whose `covariance` and `rotation` are known.

        Keeping that organ's flip makes the pose a continuous function of `sdm`. `centre` is where
        the maps lie in their images. Unless `as_published`, the network corrects the moments'
        pose only once, and no gradient passes through it.
        """
        frames = self.frames(sdm)
        moments = measure_moments(occupancy(sdm, per_sample(frames.step, sdm)), spacing)
        turn = rotation_matrix(rotation_between(covariance, moments.covariance))
        scale = ball_radius(moments) / frames.radius
        pose = Pose(matrix_product(turn, rotation), moments.centroid, scale)
        if any([model.transformer.network is not None for model in self.models]):
            union = sdm if sdm.shape[1] == 1 else sdm.amin(1, keepdim=True)
            for _ in range(NETWORK_PASSES if as_published else 1):
                with torch.set_grad_enabled(as_published and torch.is_grad_enabled()):
                    correction = self._correction(union, spacing, pose, frames)
                pose = pose.compose(correction)
        if all([model.transformer.origin is None for model in self.models]):
            return pose
        posed, identity = self._cycle(self._posed, sdm) > 0, torch.ones_like(centre).diag_embed()
        return Pose(
            torch.where(posed[:, None, None], pose.rotation, identity),
            torch.where(posed[:, None], pose.translation, self._cycle(self._origins, sdm) - centre),
            torch.where(posed, pose.scale, 1.0),
        )

    def align(self, sdm: Tensor, spacing: Tensor, pose: Pose, needed: Tensor) -> Tensor:
        """`STN(y)` of eq. 4: maps `(N, Q, P)` in their frames. The CPU skips those not `needed`."""
        truncation = self.frames(sdm).truncation
        if not (is_readable(needed) and 0 < needed.sum() < len(needed)):
            return _align(sdm, spacing, pose, self._cycle(self._points, sdm), truncation)
        rows = needed.nonzero()[:, 0]
        points = self._points[rows % len(self.models)].to(sdm.dtype)
        some = _align(sdm[rows], spacing[rows], pose.select(rows), points, truncation[rows])
        return some.new_zeros(len(sdm), *some.shape[1:]).index_copy_(0, rows, some)

    def project(self, change: Tensor) -> Tensor:
        """How a change of aligned maps moves the coefficients `(N, modes)`, in deviations."""
        modes = self._modes.to(change.dtype)
        return torch.einsum("rmp,mkp->rmk", self._by_model(change.flatten(1)), modes).flatten(0, 1)

    def _align_coarsely(self, sdm: Tensor, spacing: Tensor, pose: Pose, frames: Frames) -> Tensor:
        """On the coarse grid, in truncations."""
        points, truncation = self._cycle(self._coarse_points, sdm), frames.truncation
        return _align(sdm, spacing, pose, points, truncation) / truncation[:, None, None]

    def _correction(self, union: Tensor, spacing: Tensor, pose: Pose, frames: Frames) -> Pose:
        """Each model has a network of its own, so this loop remains."""
        aligned = self._align_coarsely(union, spacing, pose, frames)[:, 0]
        views, parameters = self._by_model(aligned).unbind(1), []
        for model, view, reference in zip(self.models, views, self._references, strict=True):
            network, shape = model.transformer.network, model.frame.coarse_grid.shape
            if network is None:
                parameters.append(view.new_zeros(len(view), len(parameter_names(self.dims))))
                continue
            model.move_to(view)
            view, reference = (m[..., : math.prod(shape)] for m in (view[:, None], reference))
            parameters.append(network(view.unflatten(2, shape), reference.view(shape)))
        return pose_from_parameters(
            torch.stack(parameters, 1).flatten(0, 1), frames.radius[:, None]
        )

    def _cycle(self, table: Tensor, like: Tensor) -> Tensor:
        """From a row for each model to one for each map."""
        return table.to(like.dtype).expand(len(like) // len(table), *table.shape).flatten(0, 1)

    def _by_model(self, values: Tensor) -> Tensor:
        return values.unflatten(0, (-1, len(self.models)))


def _align(sdm: Tensor, spacing: Tensor, pose: Pose, points: Tensor, truncation: Tensor) -> Tensor:
    """`Frame.align`, at any points."""
    limit = truncation[:, None, None]
    return resample_distances(sdm, spacing, pose, points).flatten(2).clamp(-limit, limit)


def stack_padded(tensors: Sequence[Tensor], fill: float = 0) -> Tensor:
    """Stack tensors on the CPU, padding each at the end of every axis."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [size - own for size, own in zip(largest, tensor.shape, strict=True)]
        padded.append(F.pad(tensor.cpu(), [n for m in missing[::-1] for n in (0, m)], value=fill))
    return torch.stack(padded)


def _tables(models: list[FittedModel]) -> dict[str, Tensor]:
    rows = [_describe(model) for model in models]
    tables = {name: stack_padded([row[name].float() for row in rows]) for name in rows[0]}
    return tables | {
        "_posed": tables["_posed"][:, 0],
        "_modes": tables["_modes"].flatten(2),
        "_templates": tables["_templates"].flatten(2),
        "_template_norms": tables["_templates"].square().sum((2, 3)),
        "_rotations": max((row["_rotations"] for row in rows), key=len).float().cpu(),
    }


def _describe(model: FittedModel) -> dict[str, Tensor]:
    frame, basis, transformer = model.frame, model.basis, model.transformer
    search, structures = transformer.search, basis.shape[0]
    facts = vars(frame) | vars(model.limits)
    modes = basis.modes.reshape(model.num_modes, structures, -1)
    row = {
        "_frames": torch.tensor([facts[name] for name in Frames._fields]),
        "_origins": torch.zeros(frame.dims) if transformer.origin is None else transformer.origin,
        "_posed": torch.tensor([search is not None]),
        "_points": _points(frame.grid),
        "_modes": modes / basis.deviations[:, None, None],
        "_coarse_points": _points(frame.coarse_grid),
        "_references": frame.coarsen(transformer.reference).flatten() / frame.truncation,
        "_templates": torch.zeros(1, structures, math.prod(frame.coarse_grid.shape)),
        "_rotations": torch.eye(frame.dims)[None],
    }
    if search is not None:
        maps = search.templates if search.part_templates is None else search.part_templates
        row["_templates"] = (1 - maps / frame.truncation).unflatten(1, (structures, -1))
        row["_rotations"] = search.rotations
    return row


def _points(grid: Grid) -> Tensor:
    axes = [centred_positions(size, torch.zeros(())) * grid.spacing for size in grid.shape]
    return torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
