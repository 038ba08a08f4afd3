"""The choice that principal axes leave open: which way up, which way round, and which hand."""

import itertools
import math

import torch
from torch import Tensor, nn

from shapeloss.geometry.moments import Moments, principal_axes
from shapeloss.geometry.pose import Pose, rotated_by
from shapeloss.geometry.rotation import count_angles, rotation_matrix
from shapeloss.shape_model.frame import Frame

_TURNS_PER_HALF_CIRCLE = 12


class OrientationSearch(nn.Module):
    """Tries every flip of the principal axes, and turns about each in case two are equally long.

    The reference is turned once, here, so a search costs one resampling and one matrix product.
    """

    turns: Tensor
    templates: Tensor

    def __init__(self, frame: Frame, reference: Tensor) -> None:
        super().__init__()
        self.frame = frame
        turns = _candidate_turns(frame.dims).to(reference)
        copies = reference.expand(len(turns), 1, *frame.shape)
        templates = frame.align(copies, frame.step, rotated_by(turns.mT), frame.coarse_grid)
        self.register_buffer("turns", turns, persistent=False)
        self.register_buffer("templates", templates.flatten(1), persistent=False)

    @torch.no_grad()
    def forward(self, sdm: Tensor, spacing: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        """Return the best rotation `(B, D, D)`, and the share `(B,)` of the reference it covers."""
        axes = principal_axes(moments.covariance)
        upright = Pose(axes, moments.centroid, moments.radius / self.frame.radius)
        view = self.frame.align(sdm, spacing, upright, self.frame.coarse_grid).flatten(1)
        # Measured from the plateau, the maps are mostly zero, and the sums keep their precision.
        view = self.frame.truncation - view
        templates = self.frame.truncation - self.templates.to(view.dtype)
        best = (2 * view @ templates.mT - templates.square().sum(1)).argmax(1)
        expected = self.templates[best] < 0
        covered = (expected & (view > self.frame.truncation)).sum(1) / expected.sum(1).clamp(min=1)
        return axes @ self.turns[best].to(axes.dtype), covered


def _candidate_turns(dims: int) -> Tensor:
    angles = torch.arange(1, _TURNS_PER_HALF_CIRCLE) * (math.pi / _TURNS_PER_HALF_CIRCLE)
    vectors = (angles[:, None, None] * torch.eye(count_angles(dims))).flatten(0, 1)
    turns = torch.cat([torch.eye(dims)[None], rotation_matrix(vectors)])
    flips = torch.tensor(list(itertools.product([1.0, -1.0], repeat=dims)))
    return (turns[:, None] * flips[None, :, None]).flatten(0, 1)
