"""Cross-entropy that counts most near the true surfaces."""

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import per_channel, softplus
from shapeloss.losses._batch import Batch, Request
from shapeloss.losses._classes import weigh_classes
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import Measured, SegmentationLoss, read_reach

# What a voxel beyond the reach counts for, beside one on the surface: a false blob still costs.
_FAR_WEIGHT = 0.1
# Few labels lead to masks that are too small. Doubling the inside cost Dice with many labels.
_INSIDE_WEIGHT = 1.3


class SurfaceCrossEntropyLoss(SegmentationLoss):
    """Cross-entropy, mostly near the surfaces between the target's labels.

    This term is ours, after the weight map of Ronneberger et al.'s U-Net. With `d` as a voxel's
    distance to the nearest one of another label, and `f` as 1 in the foreground,

        mean (1 + 0.3 f) (1 - 0.9 min(d / reach, 1)) CE(p, y)

    It takes logits `(B, C, *S)`, and labels or probabilities. With a sigmoid, each region has its
    own `d` and `f`.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`. The sum is then taken per volume
            of the typical organs, and not per voxel, so it is the same in any field of view.
        reach: The distance at which the weight levels off: by default 10, or the models' mean.
        spacing: `(D,)` or `(B, D)`. By default that of the fit, or 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> SurfaceCrossEntropyLoss()(torch.zeros(1, 2, 1, 2), torch.tensor([[[0, 1]]]))
        tensor(0.7612)
    """

    def __init__(
        self,
        model: Models | Organs | None = None,
        *,
        reach: float | None = None,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        reaches = [] if model is None else [one.reach for one in self.hold(model).models]
        self.reach = read_reach(reach, reaches)

    def request(self, batch: Batch) -> Request:
        """The cross-entropy under this term's weights."""
        return Request(0.0, batch.share(("surface", self.reach), lambda: self._weights(batch)))

    def compute(self, batch: Batch) -> Measured:
        """Each sample's value."""
        sums = batch.sums(self.request(batch))
        errors = weigh_classes(sums.error, sums.background_error, None, batch).sum(1, keepdim=True)
        if self.organs is None:
            counts = batch.voxels.expand_as(sums.error) if batch.sigmoid else batch.voxels
            return Measured(errors / counts.sum(1, keepdim=True).clamp(min=1), batch.seen)
        self.organs.by_model(batch)  # refuses wrong labels and units
        volume = sum([model.frame.volume for model in self.organs.models])
        return Measured(errors * batch.spacing.prod(1, keepdim=True) / volume, batch.seen)

    @torch.no_grad()
    def _weights(self, batch: Batch) -> Tensor:
        if batch.sigmoid:
            inside = batch.inside(batch.classes)
            return _weights(batch.distances(batch.classes, self.reach).abs(), inside, self.reach)
        values = batch.target.values
        labels = values.max(1, keepdim=True).indices if values.is_floating_point() else values
        # Two labels differ in some bit, so a map for each bit finds every surface exactly.
        bits = 2 ** torch.arange(len(batch.classes).bit_length(), device=labels.device)
        masks = (labels & per_channel(bits.to(labels.dtype), labels)).bool()
        distance = None
        # The CPU saves memory by one map at a time, and an accelerator launches by all at once.
        for part in masks.split(1 if masks.is_cpu else len(bits), 1):
            maps = batch.distances_of(part, self.reach, batch.valid).abs_()
            nearest = maps if maps.shape[1] == 1 else maps.amin(1, keepdim=True)
            distance = nearest if distance is None else distance.clamp_(max=nearest)
        assert distance is not None
        return _weights(distance, labels.bool(), self.reach)


def surface_cross_entropy(
    log_odds: Tensor,
    truth: Tensor,
    target_sdm: Tensor,
    reach: Tensor | float,
    valid: Tensor | None = None,
) -> Tensor:
    """The sums `(B, K)` of `SurfaceCrossEntropyLoss`, for `K` structures that each stand alone.

    Args:
        log_odds: Of `p`, `(B, K, *S)`.
        truth: `y`, as booleans or from 0 to 1.
        target_sdm: Its signed distances.
        reach: One length, or a tensor that broadcasts to those.
        valid: Booleans that broadcast likewise: the voxels to count.

    Examples:
        >>> zeros = torch.zeros(1, 1, 2)
        >>> surface_cross_entropy(zeros, zeros, torch.tensor([[[0.0, 9.0]]]), 5.0)  # 1.1 ln 2
        tensor([[0.7625]])
    """
    truth = truth.detach().to(log_odds.dtype)
    weights = _weights(target_sdm.detach().abs(), truth, reach) * (1 if valid is None else valid)
    return (weights * (softplus(log_odds) - log_odds * truth)).flatten(2).sum(2)


def _weights(distance: Tensor, inside: Tensor, reach: Tensor | float) -> Tensor:
    """In the place of `distance`."""
    weights = distance.mul_((_FAR_WEIGHT - 1) / reach).add_(1).clamp_(min=_FAR_WEIGHT)
    return weights.addcmul_(weights, inside, value=_INSIDE_WEIGHT - 1)
