"""Regression of a second head's signed distances."""

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import per_channel
from shapeloss.losses._batch import Batch
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import (
    Measured,
    Norm,
    SegmentationLoss,
    magnitude,
    read_norm,
    read_reach,
)
from shapeloss.shape_model.structures import unite

# What a voxel beyond the band counts for. Far voxels outnumber near ones by about its inverse.
_FAR_WEIGHT = 0.02


class SDMRegressionLoss(SegmentationLoss):
    """The mean error of a second head's SDM.

    The even mean is the baseline of Boussaid et al., table 2, and the `band` is ours. With the
    target's map `d` truncated at `reach`, and `u` as the model's truncation or else `reach`,

        Σ w |d̂ - d| / (u Σ w),    w = 1,  or in a band  w = 0.02 + (1 - |d| / reach)²

    It takes a `TwoHeadedOutput`, and labels or probabilities. Plain logits are an error in
    training, and count for nothing in validation.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`, for the structures and their
            sizes. By default one map is of the whole foreground, and several are of each class.
        band: Whether to count mostly the voxels near the surface.
        reach: By default each `model.reach`, or 10.
        norm: `"l1"`, or `"l2"` for squared errors.
        spacing: `(D,)` or `(B, D)`. By default that of the fit, or 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> import shapeloss as sl
        >>> output = sl.TwoHeadedOutput(torch.zeros(1, 2, 1, 2), sdm=torch.zeros(1, 1, 1, 2))
        >>> SDMRegressionLoss(reach=5)(output, torch.tensor([[[0, 1]]]))
        tensor(0.1000)
    """

    _lengths: Tensor

    def __init__(
        self,
        model: Models | Organs | None = None,
        *,
        band: bool = False,
        reach: float | None = None,
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        self.band, self.norm = band, read_norm(norm)
        reaches = units = [read_reach(reach)]
        if model is not None:
            organs = self.hold(model)
            self.names = tuple(prefix + "{}" for prefix in organs.structure_prefixes)
            if reach is None:
                reaches = organs.per_structure([one.reach for one in organs.models])
                units = organs.per_structure([one.frame.truncation for one in organs.models])
        self.reach = max(reaches)
        self.register_state("_lengths", torch.tensor([reaches, units]).float(), saved=False)

    def compute(self, batch: Batch) -> Measured:
        """Each sample's value for each structure."""
        if batch.sdm is None:
            return self.without_head(batch)
        if self.organs is not None:
            structures = self.organs.structures(batch)
        else:
            structures = (unite(batch.classes),) if batch.sdm.shape[1] == 1 else batch.classes
        sdm, known = batch.predicted_distances(len(structures)), batch.known(structures)
        reach, unit = (per_channel(lengths, sdm) for lengths in self._lengths)
        if known is None:
            wanted = target = batch.distances(structures, self.reach).clamp(-reach, reach)
        else:  # ignored voxels may be organ or not, so any distance between the two cases is right
            inside = batch.inside(structures)
            target = batch.distances_of(inside, self.reach).clamp(-reach, reach)
            lowest = batch.distances_of(inside | ~known, self.reach).clamp(-reach, reach)
            wanted = sdm.detach().clamp(lowest, target)
        weights = target.new_ones(()).expand_as(target)
        if self.band:
            weights = _FAR_WEIGHT + (1 - target.abs() / reach).square()
        values = sdm_regression((sdm - wanted) / unit, batch.mask(weights, structures), self.norm)
        return Measured(values.mean(1, keepdim=True) if self.organs is None else values, batch.seen)


def sdm_regression(errors: Tensor, weights: Tensor, norm: Norm = "l1") -> Tensor:
    """The weighted mean `(B, K)` of `|errors|` or `errors²`, both `(B, K, *S)`; 0 without weight.

    Examples:
        >>> sdm_regression(torch.tensor([[[1.0, -5.0]]]), torch.tensor([[[3.0, 1.0]]]))
        tensor([[2.]])
    """
    sums = (magnitude(errors, norm) * weights).flatten(2).sum(2)
    return sums / weights.flatten(2).sum(2).clamp(min=1e-6)
