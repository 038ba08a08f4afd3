"""The boundary loss of Kervadec et al."""

import math

from torch import Tensor

from shapeloss.distance.border import with_border_as_surface
from shapeloss.losses._batch import Batch
from shapeloss.losses._term import Measured, SegmentationLoss


def boundary_errors(probabilities: Tensor, target_sdm: Tensor) -> Tensor:
    """`(p - y) d` at each voxel, where `d` is the target's SDM and `y` is 1 inside it.

    Examples:
        >>> import torch
        >>> boundary_errors(torch.tensor([0.5, 0.5]), torch.tensor([-1.0, 3.0]))
        tensor([0.5000, 1.5000])
    """
    return probabilities * target_sdm - target_sdm.clamp(max=0)


class BoundaryLoss(SegmentationLoss):
    """Each error counts by its distance from the true surface.

    Kervadec et al., "Boundary loss for highly unbalanced segmentation" (2019). With the target's
    SDM `d`, over the voxels and the foreground classes,

        mean (p - y) d

    The paper drops `y d`, which has no gradient; with it, a perfect prediction costs 0. Where a
    class has no surface in the patch, `d` is the distance to the patch's border, the nearest that
    a surface could be. Use it beside a loss such as Dice + CE, not alone.

    It takes logits `(B, C, *S)`, and labels or probabilities.

    Args:
        spacing: `(D,)` or `(B, D)`. By default 1.
        ignore_index: The label of voxels to leave out. No distance is measured to them.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import torch
        >>> BoundaryLoss(spacing=(2, 2))(torch.zeros(1, 2, 1, 4), torch.tensor([[[0, 0, 1, 1]]]))
        tensor(1.)
    """

    reach = math.inf

    def compute(self, batch: Batch) -> Measured:
        """Each sample's mean."""
        sdm = with_border_as_surface(batch.distances(batch.classes), batch.spacing)
        errors = boundary_errors(batch.probabilities(batch.classes), sdm)
        return Measured(batch.mean(errors), batch.seen)
