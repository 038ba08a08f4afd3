"""Regression of a second head's signed distances: the baseline in Boussaid et al., table 2."""

from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import per_channel
from shapeloss.losses.base import Measured
from shapeloss.losses.batch import Batch
from shapeloss.losses.feature_terms import Norm, magnitude, read_norm
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.structures import Models, unite
from shapeloss.losses.voxel_terms import VoxelLoss

# What a voxel beyond the band counts for. Far voxels outnumber near ones by about its inverse.
_FAR_WEIGHT = 0.02


def sdm_regression(errors: Tensor, weights: Tensor, norm: Norm = "l1") -> Tensor:
    """The weighted mean `(B, K)` of `|errors|` or `errors²`, both `(B, K, *S)`; 0 without weight.

    Examples:
        >>> import torch
        >>> sdm_regression(torch.tensor([[[1.0, -5.0]]]), torch.tensor([[[3.0, 1.0]]]))
        tensor([[2.]])
    """
    sums = (magnitude(errors, norm) * weights).flatten(2).sum(2)
    return sums / weights.flatten(2).sum(2).clamp(min=1e-6)


class SDMRegressionLoss(VoxelLoss):
    """The mean error of a second head's SDM, against the target's truncated at `reach`.

    The even mean is the baseline of Boussaid et al. The `band` is ours: it weights each voxel by
    `0.02 + (1 - |d| / reach)²`. Errors count in the model's truncation, or else in `reach`. Plain
    logits are an error in training, and count for nothing in validation.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`, for the structures and their
            sizes. By default one map is of the whole foreground, and several are of each class.
        band: Whether to count mostly the voxels near the surface.
        reach: By default `model.reach`, or 10.
        norm: `"l1"`, or `"l2"` for squared errors.
        spacing: `(D,)` or `(B, D)`. By default that of the fit, or 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import torch, shapeloss as sl
        >>> output = sl.TwoHeadedOutput(torch.zeros(1, 2, 1, 2), sdm=torch.zeros(1, 1, 1, 2))
        >>> SDMRegressionLoss(reach=5)(output, torch.tensor([[[0, 1]]]))
        tensor(0.1000)
    """

    def __init__(
        self,
        model: Models | ModelStack | None = None,
        *,
        band: bool = False,
        reach: float | None = None,
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(model, reach, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        self.band, self.norm = band, read_norm(norm)

    def compute(self, batch: Batch) -> Measured:
        """Each sample's value for each structure."""
        if batch.sdm is None:
            return self.without_head(batch)
        structures = batch.classes if self.stack is None else self.stack.structures(batch)
        if self.stack is None and batch.sdm.shape[1] == 1:
            structures = (unite(structures),)
        sdm = batch.predicted_distances(len(structures))
        reach = per_channel(self.reaches, sdm)
        wanted = target = batch.distances(structures, self.reach).clamp(-reach, reach)
        if (valid := batch.valid) is not None:
            # Ignored voxels may be organ or not, so any distance between the two cases is right.
            widest = batch.share(
                ("widest", structures, self.reach),
                lambda: batch.distances_of(batch.inside(structures) | ~valid, self.reach),
            )
            wanted = sdm.detach().clamp(widest.clamp(-reach, reach), target)
        weights = target.new_ones(()).expand_as(target)
        if self.band:
            weights = _FAR_WEIGHT + (1 - target.abs() / reach).square()
        errors = (sdm - wanted) / per_channel(self.units, sdm)
        values = sdm_regression(errors, batch.mask(weights), self.norm)
        return Measured(values.mean(1, keepdim=True) if self.stack is None else values, batch.seen)
