"""The pose that a prediction's moments give, against the target's."""

from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import average
from shapeloss.geometry.moments import Moments, central_moments, measure_moments, moment_difference
from shapeloss.geometry.pose import parameter_names
from shapeloss.losses._batch import Batch, Request
from shapeloss.losses._organs import Models
from shapeloss.losses._term import Measured, Norm, SegmentationLoss, magnitude, read_norm
from shapeloss.shape_model.structures import unite

# A class has no pose to speak of until it fills a cube of this many voxels a side.
_LEAST_SIDE = 4


class MomentPoseLoss(SegmentationLoss):
    """Compares the centroid, orientation and volume of the probabilities with the target's.

    This term is ours. It depends on every voxel, so it answers to stray blobs, and it holds for a
    cut organ too: both sides are cut alike. With the centroids `c`, the volumes `V`, the small
    rotation `θ` that best carries one covariance to the other, and the target's radius `r`,

        mean(|c_p - c_y| / r,  |θ|,  |log(V_p / V_y)| / D)

    It takes logits `(B, C, *S)` with `D` = 2 or 3 spatial axes, and labels or probabilities. A
    class that has under 4ᴰ voxels in a sample is skipped there.

    Args:
        model: By default there are three values, each a mean over the classes and the axes. With a
            `ShapeModel` or `{label or labels: ShapeModel}`, each model's labels count as one
            organ, with that model's radius and a value for each parameter.
        norm: `"l1"`, or `"l2"` for squared differences.
        spacing: `(D,)` or `(B, D)`. By default that of the fit, or 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Examples:
        >>> labels = torch.zeros(1, 1, 16, 16, dtype=torch.long)
        >>> labels[..., 4:12, 4:12] = 1
        >>> MomentPoseLoss()(60.0 * labels.roll(2, 3) - 30, labels).round(decimals=3)
        tensor(0.0720)
    """

    names: tuple[str, ...] = ("{}_centroid", "{}_orientation", "{}_volume")
    advice = "The moments need a class with at least 4 voxels a side. Check the labels."
    _radii: Tensor

    def __init__(
        self,
        model: Models | None = None,
        *,
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        self.norm = read_norm(norm)
        if model is not None:
            organs = self.hold(model)
            self.names = tuple(p + n for p in organs.prefixes for n in parameter_names(organs.dims))
            radii = torch.tensor([one.frame.radius for one in organs.models], dtype=torch.float32)
            self.register_state("_radii", radii, saved=False)

    def request(self, batch: Batch) -> Request:
        """The moments of every class."""
        if batch.raw.ndim not in (4, 5):
            raise ValueError(
                "Moments need logits (B, C, *S) with 2 or 3 spatial axes, but these have the shape "
                f"{tuple(batch.raw.shape)}. For outputs stacked by depth, use DeepSupervision."
            )
        return Request(moments=True)

    def compute(self, batch: Batch) -> Measured:
        """Each sample's values."""
        sums, dims = batch.sums(self.request(batch)), batch.raw.ndim - 2
        raw = self._by_organ(torch.stack([sums.predicted, sums.truth]), batch)
        count = raw.shape[1:3]
        spacing = batch.spacing[:, None].expand(2, *count, -1).flatten(0, 2)
        both: Any = [part.chunk(2) for part in central_moments(raw.flatten(0, 2), spacing)]
        predicted = Moments(*[halves[0] for halves in both])
        true = Moments(*[halves[1].detach() for halves in both])
        if self.organs is None:  # that of a ball with the same spread, so scattered classes suit
            spread = true.covariance.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
            radius = (spread * (1 + 2 / dims)).sqrt()
        else:
            radius = self._radii.expand(count).reshape(-1, 1)
        values = magnitude(moment_difference(predicted, true, radius), self.norm).unflatten(
            0, count
        )
        used = raw[1, :, :, :1, 0] >= _LEAST_SIDE**dims
        if self.organs is not None:
            return Measured(values.flatten(1), used.expand_as(values).flatten(1))
        values, counts = average(values, used, dim=1)
        parts = values.split([dims, values.shape[1] - dims - 1, 1], 1)
        return Measured(torch.stack([part.mean(1) for part in parts], 1), counts > 0)

    def _by_organ(self, raw: Tensor, batch: Batch) -> Tensor:
        """From the channels along axis 2 to the classes, or to each model's labels together."""
        raw = raw if batch.sigmoid else raw[:, :, 1:]
        if self.organs is None:
            return raw
        classes = raw.unbind(2)
        wholes = [[classes[n - 1] for n in unite(own)] for own in self.organs.by_model(batch)]
        return torch.stack([sum(parts[1:], parts[0]) for parts in wholes], 2)


def moment_pose_difference(
    probabilities: Tensor, target: Tensor, spacing: Tensor, radius: Tensor | float
) -> Tensor:
    """Translation, rotation and log scale `(N, 4 or 7)` from the masks `target` to `probabilities`.

    Both are floats `(N, 1, *S)`, `spacing` is `(N, D)`, and translations count in `radius`.
    """
    moments = [measure_moments(masks, spacing) for masks in (probabilities, target)]
    return moment_difference(moments[0], moments[1], radius)
