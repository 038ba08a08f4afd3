"""Whether a target shows one whole organ, whose pose and modes mean something."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, ValueChecks
from shapeloss.geometry.exposure import is_cut
from shapeloss.geometry.moments import Moments
from shapeloss.geometry.sampling import per_sample
from shapeloss.shape_model.alignment import Placement
from shapeloss.shape_model.model import ShapeModel

# By how much an organ may be wider or narrower than any in the fit: to count as the same organ,
# and before only wrong units can explain it.
_SIZE_TOLERANCE, _ABSURD_SIZE = 2.5, 5.0


class Sight(IntEnum):
    """What a target shows."""

    WHOLE = 0
    ABSENT = 1  # no surface: an empty or a full mask
    CUT = 2  # by the image's border, or by ignored voxels
    MISFIT = 3  # in pieces, present twice, or unlike the model in shape or size


class Sighting(NamedTuple):
    """A target's placement, its `Sight` `(B,)`, and whether `(B,)` a sizeable part is in view."""

    placement: Placement
    sight: Tensor
    sizeable: Tensor

    @property
    def whole(self) -> Tensor:
        """Booleans `(B,)`."""
        return self.sight == int(Sight.WHOLE)


@torch.no_grad()
def sight_target(
    model: ShapeModel,
    sdm: Tensor,
    spacing: Tensor,
    checks: ValueChecks,
    *,
    valid: Tensor | None = None,
    moments: Moments | None = None,
) -> Sighting:
    """Place and judge the target maps `sdm`, in which ignored voxels count as background."""
    placement = model.transformer(sdm, spacing, moments=moments)
    inside, limits = sdm < 0, model.limits
    contact, outside = None, sdm.flatten(1).amax(1) > 0
    if valid is not None:
        contact = ~valid & (sdm < per_sample(0.51 * spacing.amax(1), sdm))
        outside = (valid & ~inside).flatten(1).any(1)
    present = outside & (sdm.flatten(1).amin(1) < 0)
    cut = is_cut(inside, spacing, hidden_contact=contact)
    alike = placement.overlap >= limits.least_overlap

    scale = placement.moments.radius / model.frame.radius
    too_small, too_large = limits.smallest_scale / scale, scale / limits.largest_scale
    # A speck of label noise is tiny too, but says nothing about units.
    voxels = placement.moments.volume / spacing.prod(1)
    telling = present & ~cut & alike & (voxels > max(200, 0.002 * sdm[0].numel()))
    absurd = telling & (torch.maximum(too_small, too_large) > _ABSURD_SIZE)
    checks.require(~absurd, Problem.UNITS, spacing.amin(1), model.frame.radius)

    fits = alike & (torch.maximum(too_small, too_large) < _SIZE_TOLERANCE)
    sight = torch.where(fits, int(Sight.WHOLE), int(Sight.MISFIT))
    sight = torch.where(present, torch.where(cut, int(Sight.CUT), sight), int(Sight.ABSENT))
    return Sighting(placement, sight, present & (too_small < _SIZE_TOLERANCE))
