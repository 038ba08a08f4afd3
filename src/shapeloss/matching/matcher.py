"""The plausible shape that best matches a network's probabilities, in any pose or mirror image.

`encode` trusts its input. A prediction may have holes, stray blobs or a part out of view, so this
is a robust fit instead.
"""

from __future__ import annotations  # torch 2.6 cannot trace the annotations of inner functions

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss._utils.tensors import autocast_off
from shapeloss.geometry.moments import Moments, measure_moments, quick_axes
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import centred_positions, resample
from shapeloss.matching.settings import Matching
from shapeloss.matching.solver import Likelihood, Solver
from shapeloss.matching.space import Shape, ShapeSpace
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.orientation import closest_template

# The prior's standard deviation of the log scale, nnU-Net's augmentation included.
_SCALE_DEVIATION = 0.2
# Keeps a step short where the surface does not pin the pose down, as on a ball.
_DAMPING = 0.01
# The share of a full step that is taken. Full ones swing about a thin wall.
_RATE = 0.7
# The search moves from a seed to the centroid in a few shifts of a window, whose half width is in
# half lengths of the frame: enough for a whole ring, or less to keep a second organ out.
_SHIFTS, _WINDOW, _NARROW_WINDOW = 3, 1.0, 0.75

BAND = 0.8
"""No cell further than this from the surface counts, in truncations. The maps level off at 1."""


class Overlap(NamedTuple):
    """Volumes `(B, C)` of each structure within the model's frame, in cells.

    Attributes:
        whole: Of the match.
        visible: Of the part of it that is in view.
        predicted: Of the probabilities.
        shared: Of both.
    """

    whole: Tensor
    visible: Tensor
    predicted: Tensor
    shared: Tensor

    def dice(self) -> Tensor:
        """`(B,)`, of all structures together, as far as they are in view."""
        return 2 * self.shared.sum(1) / (self.visible + self.predicted).sum(1).clamp(min=1)


class Matcher(Module):
    """Fits a model to probabilities `p`. With `v` as the share of a cell that is in view,

        ρ(φ) ∝ p · max(φ, 0) + (v - p) · max(-φ, 0),    Λ = σ² · prior_precision + damping

    So a cell costs its distance on the wrong side of the surface, which makes `Σ ρ` half the mean
    squared shift between the two surfaces. Distances count only within a band, so that a leak pulls
    no harder for being long. If an image has `several` organs, it looks less far around a seed.

    Attributes:
        least_dice: A match that overlaps the prediction less than this has failed.
    """

    _rotations: Tensor
    _templates: Tensor

    def __init__(self, model: FittedModel, settings: Matching, *, several: bool = False) -> None:
        super().__init__()
        self.settings, search = settings, model.transformer.search
        self.posed = search is not None
        self.least_dice = settings.agreement * float(np.median(model.summary.held_out_dice))
        length = max(model.frame.shape) * model.frame.step / 2
        self._window = length * (_NARROW_WINDOW if several else _WINDOW)
        with autocast_off(torch.device("cpu")):
            self.space = space = ShapeSpace.of(model, coarse=settings.coarse)
            metric, self._share = space.surface_metric()
            damping = _DAMPING * (torch.arange(len(metric)) < space.pose_size)
            precision = settings.noise**2 * prior_precision(space) + damping.diag()
            self.solver = Solver(space, precision, metric)
            mean = self._inside(space.mean).view(1, space.channels, *space.grid.shape)
            steps = mean.new_full((1, space.frame.dims), space.step)
            self._extent = _extent(measure_moments(mean.amax(1, keepdim=True), steps)).item()
            if search is not None:
                maps = search.templates if search.part_templates is None else search.part_templates
                templates = (maps.cpu().float() / -space.frame.step).sigmoid()
                self.register_state("_templates", templates, saved=False)
                self.register_state("_rotations", search.rotations.cpu().float(), saved=False)

    @torch.no_grad()
    def forward(
        self,
        probability: Tensor,
        spacing: Tensor,
        *,
        seed: Tensor | None = None,
        visible: Tensor | None = None,
        log_scale: Tensor | float = 0.0,
    ) -> tuple[Shape, Overlap]:
        """The match, and how it overlaps the prediction.

        Args:
            probability: Of each structure, `(B, C, *S)`; 0 wherever `visible` is.
            spacing: `(B, D)`.
            seed: `(B, 1, *S)`, highest in the organ. Without it, all of `probability` is the organ.
            visible: `(B, 1, *S)`: 1 where the probabilities count, and 0 where anything may be.
            log_scale: The size to expect.
        """
        space, pose = self.space, self._first_guess(probability, spacing, seed)
        visible = torch.ones_like(probability[:, :1]) if visible is None else visible
        # Beyond the border nothing is in view.
        image = F.pad(torch.cat([probability, visible], 1), [1, 1] * space.frame.dims)

        def align(shape: Shape) -> tuple[Tensor, Tensor]:
            view = resample(image, spacing, shape.pose, space.grid).flatten(2)
            return view[:, :-1].flatten(1), view[:, -1:].expand_as(view[:, :-1]).flatten(1)

        shape = Shape(pose, image.new_zeros(len(image), space.num_modes))
        shape = self.solver(
            lambda shape: self._likelihood(*align(shape)),
            shape,
            alignments=self.settings.alignments,
            log_scale=log_scale,
        )
        inside, (seen, in_view) = self._inside(space.distances(shape)), align(shape)
        expected = inside * in_view
        volumes = torch.stack([inside, expected, seen, torch.minimum(expected, seen)])
        return shape, Overlap(*volumes.unflatten(2, (space.channels, -1)).sum(3).unbind())

    def _likelihood(self, seen: Tensor, in_view: Tensor) -> Likelihood:
        band, step = BAND * self.space.frame.truncation, self.space.step
        seen, in_view = seen * self._share, in_view * self._share

        def derivatives(sdm: Tensor) -> tuple[Tensor, Tensor]:
            distance = sdm.abs()
            excess = (seen - in_view * self._inside(sdm)) * (distance < band)
            # The curvature is a spike on the surface, here spread over a cell on either side.
            return excess, in_view * (distance < step) / (2 * step * _RATE)

        return derivatives

    def _inside(self, sdm: Tensor) -> Tensor:
        """The share of each cell that lies inside."""
        return (0.5 - sdm / self.space.step).clamp(0, 1)

    def _first_guess(self, probability: Tensor, spacing: Tensor, seed: Tensor | None) -> Pose:
        """The mean shape at the centroid, axes and size of the organ, in its best rotation."""
        frame, union = self.space.frame, probability.amax(1, keepdim=True)
        if seed is None:
            moments = measure_moments(union, spacing)
        else:
            moments = _moments_near(seed, union, spacing, self._window)
        scale = (_extent(moments) / self._extent).clamp(*self.space.scales)
        if not self.posed:
            return Pose(torch.ones_like(spacing).diag_embed(), moments.centroid, scale)
        upright = Pose(quick_axes(moments.covariance), moments.centroid, scale)
        view = resample(probability, spacing, upright, frame.coarse_grid).flatten(1)
        rotation = upright.rotation @ self._rotations[closest_template(view, self._templates)]
        return Pose(rotation, moments.centroid, scale)


def prior_precision(space: ShapeSpace) -> Tensor:
    """Of the unknowns, `(P, P)`. A radius or a radian is one standard deviation."""
    precision = torch.eye(len(space.jacobian), dtype=torch.float64)
    precision[space.pose_size - 1] /= _SCALE_DEVIATION**2
    return precision


def _extent(moments: Moments) -> Tensor:
    """The radius of gyration. Unlike the volume, it tells a ring's size whatever its thickness."""
    return moments.covariance.diagonal(dim1=1, dim2=2).sum(1).sqrt()


def _moments_near(seed: Tensor, mass: Tensor, spacing: Tensor, window: float) -> Moments:
    """Mean shift from the highest voxel of `seed`, in a soft cube of this half width."""
    sizes = mass.shape[2:]
    axes = [centred_positions(n, mass) * spacing[:, axis, None] for axis, n in enumerate(sizes)]
    index, first = seed.flatten(1).argmax(1, keepdim=True), []
    for positions in axes[::-1]:
        first.append(positions.gather(1, index % positions.shape[1]))
        index = index // positions.shape[1]
    centre = torch.cat(first[::-1], 1)
    for _ in range(_SHIFTS):
        near = mass
        for axis, positions in enumerate(axes):
            offsets = ((positions - centre[:, axis, None]) / window).square().square()
            shape = [-1 if other == axis else 1 for other in range(len(axes))]
            near = near * (-offsets.clamp(max=20)).exp().view(len(near), 1, *shape)
        moments = measure_moments(near, spacing)
        centre = moments.centroid
    return moments
