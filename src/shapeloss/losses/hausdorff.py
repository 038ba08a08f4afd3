"""The Hausdorff loss of Karimi and Salcudean."""

import math

from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.distance.border import with_border_as_surface
from shapeloss.losses._batch import Batch
from shapeloss.losses._term import Measured, SegmentationLoss


def hausdorff_errors(errors: Tensor, sdm: Tensor, target_sdm: Tensor, alpha: float = 2.0) -> Tensor:
    """`(p - y)² (|d_p|^α + |d_y|^α)` at each voxel, from `p - y` and the SDMs of both masks.

    Examples:
        >>> import torch
        >>> hausdorff_errors(torch.tensor([0.5]), torch.tensor([-1.0]), torch.tensor([3.0]))
        tensor([2.5000])
    """
    weights = sdm.detach().abs().pow_(alpha).add_(target_sdm.detach().abs().pow_(alpha))
    return errors.square() * weights


class HausdorffLoss(SegmentationLoss):
    """Each squared error counts by its distance from both surfaces.

    Karimi and Salcudean, "Reducing the Hausdorff distance in medical image segmentation with
    convolutional neural networks" (2019). Over the voxels and the foreground classes,

        mean (p - y)² (|d_p|^α + |d_y|^α)

    `d_p` is the SDM of `p > 0.5`, and has no gradient. Where a mask has no surface in the patch,
    `d` is the distance to the patch's border, the nearest that a surface could be. The loss grows
    with the square of `spacing`, so give it a small weight beside Dice + CE, or calibrate it.

    It takes logits `(B, C, *S)`, and labels or probabilities.

    Args:
        alpha: How much more a far error counts. 2 is usual.
        spacing: `(D,)` or `(B, D)`. By default 1.
        ignore_index: The label of voxels to leave out. No distance is measured to them.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import torch
        >>> logits = torch.tensor([[[[-99.0, 99.0, 99.0, 99.0]]]])
        >>> HausdorffLoss(spacing=(2, 2))(logits, torch.tensor([[[0, 0, 1, 1]]]))
        tensor(0.5000)
    """

    reach = math.inf

    def __init__(
        self,
        *,
        alpha: float = 2.0,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        if not 0 < alpha < math.inf:
            raise ValueError(f"alpha must be positive and finite, but is {alpha}.")
        self.alpha = alpha

    def compute(self, batch: Batch) -> Measured:
        """Each sample's mean."""
        classes, spacing = batch.classes, batch.spacing
        predicted = batch.distances_of(batch.probabilities(classes) > 0.5, known=batch.valid)
        errors = hausdorff_errors(
            batch.errors(classes),
            with_border_as_surface(predicted, spacing),
            with_border_as_surface(batch.distances(classes), spacing),
            self.alpha,
        )
        return Measured(batch.mean(errors), batch.seen)
