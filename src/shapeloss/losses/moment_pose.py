"""The pose terms of a network with one head. They are ours, and not in Boussaid et al."""

from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.geometry.moments import Moments, measure_moments, moment_difference
from shapeloss.losses.batch import Batch
from shapeloss.losses.feature_terms import FeatureLoss, Norm
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.structures import Models
from shapeloss.losses.target_info import by_instance, inspect_target


def moment_pose_difference(
    probabilities: Tensor, target: Moments, spacing: Tensor, radius: Tensor | float
) -> Tensor:
    """Translation, rotation and log scale `(N, 4 or 7)` from `target` to masks `(N, 1, *S)`."""
    return moment_difference(measure_moments(probabilities, spacing), target, radius)


class MomentPoseLoss(FeatureLoss):
    """Compares the centroid, orientation and volume of the probabilities with the target's.

    This term is ours. It stands in for the pose terms of Boussaid et al. where a network predicts
    no SDM, and no gradient passes through the STN. The moments are of all that is in view, so it
    answers to stray blobs, and it holds for a cut organ too: both sides are cut alike. Its value is
    the mean of the parameters' differences, in radii, radians and the logarithm of the size.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        norm: `"l1"`, or `"l2"` for squared differences.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
    """

    def __init__(
        self,
        model: Models | ModelStack,
        *,
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(
            model, ["pose"], norm, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid
        )

    def compare(self, stack: ModelStack, batch: Batch) -> tuple[Tensor, Tensor]:
        """The parameters of each organ of which a sizeable part is in view."""
        target = inspect_target(stack, batch)
        masks = by_instance(batch.probabilities(stack.wholes(batch)), target.regions)
        radius = stack.radius[:, None].expand_as(target.status).reshape(-1, 1)
        differences = moment_pose_difference(masks, target.moments, target.spacing, radius)
        return differences.unflatten(0, target.status.shape), target.sizeable
