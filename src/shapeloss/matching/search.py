"""The plausible shape that best matches a network's probabilities.

`encode` trusts its input. A prediction may have holes, stray blobs or a part out of view, so this
is a robust fit instead: Gauss-Newton steps on pose and modes together, in which no piece of the
surface pulls harder for being further off than a narrow band. Nothing here waits for the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.geometry.linear import solve_positive
from shapeloss.geometry.moments import measure_moments
from shapeloss.geometry.pose import Pose, concatenate_poses, pose_from_parameters
from shapeloss.geometry.sampling import Grid, per_sample, resample, resample_distances
from shapeloss.matching.jacobian import pose_jacobian
from shapeloss.matching.start import find_window, first_guesses
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.limits import Limits

# Every flip gets a rough fit, and the best a fine one. More steps gain nothing on validation scans.
_ROUGH_MODES, _ROUGH_STEPS, _FINE_STEPS = 8, 5, 3
# The bands' half widths, as shares of the model's truncation: nearly all that the maps can tell at
# first, then less, so that a leak or a bite pulls less.
_ROUGH_BAND, _FINE_BAND = 0.9, 0.6
# Moving the whole surface by this share of its misfit costs as much as one standard deviation. So a
# clean prediction is followed closely, and a ragged one is held near the mean.
_STIFFNESS, _LEAST_MISFIT = 0.5, 0.02
# Keeps a step short where the surface does not pin the pose down, as on a ball.
_DAMPING = 0.01


class _Candidate(NamedTuple):
    """A pose, and coefficients `(B, K)` in standard deviations."""

    pose: Pose
    deviations: Tensor


@torch.no_grad()
def match_shape(
    model: FittedModel,
    probability: Tensor,
    spacing: Tensor,
    visible: Tensor | None = None,
    centre: Tensor | float = 0.0,
    *,
    stiffness: float = _STIFFNESS,
) -> Tensor:
    """The distance maps `(B, C, *S)` of the best match, in units of the truncation.

    Args:
        model: On the device of the rest.
        probability: Of each structure, `(B, C, *S)`; 0 wherever `visible` is.
        spacing: `(B, D)`.
        visible: `(B, 1, *S)`: 1 where the probabilities count, and 0 where anything may be.
        centre: Where the centre `(B, D)` of a crop lies in its image, for models without a pose.
        stiffness: How firmly the match is held near the mean.
    """
    transformer, basis, limits = model.transformer, model.basis, model.limits
    frame, batch = transformer.frame, len(probability)
    # The last channel says what is in view; beyond the border nothing is known.
    visible = torch.ones_like(probability[:, :1]) if visible is None else visible
    evidence = F.pad(torch.cat([probability, visible], 1), [1, 1] * frame.dims)
    mean = basis.mean.to(probability.dtype).view(basis.shape)
    modes = (basis.modes * per_sample(basis.deviations, basis.modes)).to(mean.dtype)
    modes = modes.view(-1, *basis.shape)
    fine = _Descent(transformer, limits, frame.grid, mean, modes, _FINE_BAND, stiffness)
    if transformer.search is None:
        moments = measure_moments(visible, spacing)
        pose = transformer(visible, spacing, moments=moments).pose
        pose = Pose(pose.rotation, pose.translation - centre, pose.scale)
        start = fine.run(
            _Candidate(pose, mean.new_zeros(batch, 0)), evidence, spacing, _ROUGH_STEPS
        )
    else:
        mean, modes = frame.coarsen(mean), frame.coarsen(modes[:_ROUGH_MODES])
        rough = _Descent(
            transformer, limits, frame.coarse_grid, mean, modes, _ROUGH_BAND, stiffness
        )
        window = find_window(frame, limits, evidence, spacing)
        guesses = first_guesses(transformer.search, limits, window)
        views, steps = (
            torch.cat([part] * len(guesses)) for part in (window.evidence, window.spacing)
        )
        tries = _Candidate(concatenate_poses(guesses), mean.new_zeros(len(views), 0))
        tries = rough.run(tries, views, steps, _ROUGH_STEPS)
        winner = rough.cost(tries, views, steps).view(len(guesses), batch).argmin(0)
        rows = winner * batch + torch.arange(batch, device=winner.device)
        pose = tries.pose.select(rows)
        pose = Pose(pose.rotation, pose.translation + window.centre, pose.scale)
        start = _Candidate(pose, tries.deviations[rows])
    match = fine.run(start, evidence, spacing, _FINE_STEPS)
    aligned = fine.distances(match).view(batch, *basis.shape)
    image = Grid(tuple(probability.shape[2:]), spacing)
    sdm = resample_distances(aligned, frame.step, match.pose.inverse(), image)
    return sdm / per_sample(match.pose.scale * frame.truncation, sdm)


class _Descent:
    """The fit at one resolution. `modes` are one standard deviation long, and lengths in radii."""

    def __init__(
        self,
        transformer: SpatialTransformer,
        limits: Limits,
        grid: Grid,
        mean: Tensor,
        modes: Tensor,
        band: float,
        stiffness: float,
    ) -> None:
        frame = transformer.frame
        assert isinstance(grid.spacing, float)
        self.grid, self.step, self.radius = grid, grid.spacing, frame.radius
        self.mean, self.modes = mean.flatten(), modes.flatten(1)
        self.band, self.scales = band * frame.truncation, limits.plausible_scales
        self.stiffness = stiffness
        by_pose = pose_jacobian(mean, self.step, frame.radius).transpose(0, 1)
        if transformer.search is None:
            by_pose = torch.zeros_like(by_pose)
        self.pose_size = len(by_pose)
        self.slopes = torch.cat([-by_pose, modes]).flatten(1) / frame.radius
        # Averages over the band. Across it, a difference in occupancy sums to a displacement.
        self.share = 1 / (mean.abs() < self.band).sum().clamp(min=1).to(mean.dtype)
        self.width = 2 * self.band / frame.radius
        precisions = [
            mean.new_zeros(self.pose_size - 1),
            mean.new_full((1,), limits.scale_spread**-2),
            mean.new_ones(len(modes)),
        ]
        self.precisions = torch.cat(precisions)
        self.damping = F.pad(mean.new_full((self.pose_size,), _DAMPING), [0, len(modes)])

    def run(self, start: _Candidate, evidence: Tensor, spacing: Tensor, steps: int) -> _Candidate:
        """Improve `start`, whose missing modes begin at zero."""
        missing = len(self.modes) - start.deviations.shape[1]
        now = _Candidate(start.pose, F.pad(start.deviations, [0, missing]))
        for _ in range(steps):
            sdm, inside, seen, visible = self._compare(now, evidence, spacing)
            weight = (sdm.abs() < self.band) * self.share
            excess = inside * visible - seen
            prior = self._prior(excess)
            pull = (weight * excess * self.width) @ self.slopes.mT - prior * self._departures(now)
            curvature = ((weight * visible)[:, None] * self.slopes) @ self.slopes.mT
            curvature = curvature + torch.diag_embed(prior + self.damping)
            change = solve_positive(curvature, pull[..., None])
            move, deform = change[..., 0].split([self.pose_size, len(self.modes)], 1)
            pose = now.pose.compose(pose_from_parameters(move, self.radius))
            pose = Pose(pose.rotation, pose.translation, pose.scale.clamp(*self.scales))
            now = _Candidate(pose, now.deviations + deform)
        return now

    def cost(self, candidate: _Candidate, evidence: Tensor, spacing: Tensor) -> Tensor:
        """The volume that differs, up to a constant of each image, plus the prior: `(B,)`."""
        _, inside, seen, visible = self._compare(candidate, evidence, spacing)
        differing = (inside * (visible - 2 * seen)).sum(1)
        differing = differing * candidate.pose.scale ** len(self.grid.shape)
        prior = self._prior(inside * visible - seen) * self._departures(candidate).square()
        return differing * self.share * self.width**2 + prior.sum(1)

    def distances(self, candidate: _Candidate) -> Tensor:
        """The flattened aligned maps."""
        return self.mean + candidate.deviations @ self.modes

    def _compare(
        self, candidate: _Candidate, evidence: Tensor, spacing: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        sdm = self.distances(candidate)
        view = resample(evidence, spacing, candidate.pose, self.grid)
        seen, visible = view[:, :-1], view[:, -1:].expand_as(view[:, :-1])
        return sdm, (0.5 - sdm / self.step).clamp(0, 1), seen.flatten(1), visible.flatten(1)

    def _prior(self, excess: Tensor) -> Tensor:
        """The weight of each squared departure. Squaring `excess` discounts mere softness."""
        misfit = excess.square().sum(1, keepdim=True) * self.share * self.width
        return self.precisions * (self.stiffness * (misfit + _LEAST_MISFIT)).square()

    def _departures(self, candidate: _Candidate) -> Tensor:
        """From the typical organ, which may lie anywhere and at any angle."""
        size = F.pad(candidate.pose.scale.log()[:, None], [self.pose_size - 1, 0])
        return torch.cat([size, candidate.deviations], 1)
