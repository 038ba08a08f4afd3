"""The choice that principal axes leave open: which way up and round, and whether mirrored."""

import itertools
import math

import torch
from torch import Tensor, nn

from shapeloss.geometry.moments import Moments, ball_radius, principal_axes
from shapeloss.geometry.pose import Pose, rotated_by
from shapeloss.geometry.rotation import count_angles, rotation_matrix
from shapeloss.shape_model.frame import Frame

# Steps of 15°: what is left over is well within what the pose network and the match correct.
_STEPS_PER_HALF_CIRCLE = 12


class OrientationSearch(nn.Module):
    """Tries every flip of the principal axes, and rotations about each in case two are equal.

    The reference is rotated once, here, so a search costs one resampling and one matrix product.

    Attributes:
        rotations: The `R` candidates, `(R, D, D)`.
        templates: The reference in each, on the coarse grid, `(R, cells)`.
        part_templates: The same for the structures of a joint model, `(R, C * cells)`.
    """

    rotations: Tensor
    templates: Tensor
    part_templates: Tensor | None

    def __init__(self, frame: Frame, reference: Tensor, parts: Tensor | None = None) -> None:
        super().__init__()
        self.frame = frame
        rotations = _candidates(frame.dims).to(reference)

        def rotated(maps: Tensor) -> Tensor:
            copies, poses = maps.expand(len(rotations), *maps.shape), rotated_by(rotations.mT)
            return frame.align(copies, frame.step, poses, frame.coarse_grid).flatten(1)

        self.register_buffer("rotations", rotations, persistent=False)
        self.register_buffer("templates", rotated(reference[None]), persistent=False)
        joint = None if parts is None else rotated(parts)
        self.register_buffer("part_templates", joint, persistent=False)

    @torch.no_grad()
    def forward(self, sdm: Tensor, spacing: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        """Return the best rotation `(B, D, D)`, and the share `(B,)` of the reference it covers.

        `sdm` is the union's map `(B, 1, *S)`, or one map for each structure, which is surer.
        """
        axes = principal_axes(moments.covariance)
        upright = Pose(axes, moments.centroid, ball_radius(moments) / self.frame.radius)
        view = self.frame.align(sdm, spacing, upright, self.frame.coarse_grid).flatten(2)
        templates = self.templates if sdm.shape[1] == 1 else self.part_templates
        assert templates is not None
        # Measured from the plateau, the maps are mostly zero, and the sums keep their precision.
        view = self.frame.truncation - view
        templates = self.frame.truncation - templates.to(view.dtype)
        best = closest_template(view.flatten(1), templates)
        expected, inside = self.templates[best] < 0, view.amax(1) > self.frame.truncation
        covered = (expected & inside).sum(1) / expected.sum(1).clamp(min=1)
        return axes @ self.rotations[best].to(axes.dtype), covered


def closest_template(views: Tensor, templates: Tensor) -> Tensor:
    """For each of `views` `(B, N)`, the nearest of `templates` `(R, N)` in squared distance."""
    return (2 * views @ templates.mT - templates.square().sum(1)).argmax(1)


def _candidates(dims: int) -> Tensor:
    angles = torch.arange(1, _STEPS_PER_HALF_CIRCLE) * (math.pi / _STEPS_PER_HALF_CIRCLE)
    vectors = (angles[:, None, None] * torch.eye(count_angles(dims))).flatten(0, 1)
    rotations = torch.cat([torch.eye(dims)[None], rotation_matrix(vectors)])
    flips = torch.tensor(list(itertools.product([1.0, -1.0], repeat=dims)))
    return (rotations[:, None] * flips[None, :, None]).flatten(0, 1)
