"""The shape feature loss between two signed distance maps (Boussaid et al., eq. 2 to 5)."""

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.module import CheckedModule
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.losses.features import Norm, check_norm, feature_names, magnitude, map_differences
from shapeloss.losses.sighting import sight_target
from shapeloss.losses.structures import hold_spacing, require_model
from shapeloss.shape_model.model import ShapeModel


class ShapeFeatureLoss(CheckedModule):
    """`‖φ(sdm) - φ(target_sdm)‖₁`, where `φ` is the STN's pose and the PCA's coefficients.

    Translations count in the model's radius, rotations in radians, the scale as a logarithm, and
    coefficients in their standard deviations. A sample whose target is not one whole organ is
    skipped. The features leave most of a map free, so train with `ShapeLoss`, which pairs them
    with voxelwise terms.

    Args:
        model: The shape model.
        spacing: The maps' spacing; by default that of the fit.
        norm: `"l1"`, or `"l2"` for squared differences.

    Attributes:
        names: The names of the terms: 7 for the pose (4 in 2D, none for aligned data), then `K`.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> model = sl.fit_shape_model(masks, spacing=(4, 4), modes=3, pose="moments")
        >>> sdm = sl.signed_distance(torch.tensor(masks[0])[None, None], spacing=(4, 4))
        >>> criterion = sl.ShapeFeatureLoss(model)
        >>> shifted = criterion.terms(sdm.roll(2, dims=3), sdm)
        >>> criterion.names[shifted.argmax()]
        'translation_1'
    """

    def __init__(
        self, model: ShapeModel, *, spacing: Spacing | None = None, norm: Norm = "l1"
    ) -> None:
        super().__init__()
        check_norm(norm)
        self.model, self.norm = require_model(model), norm
        self.spacing = hold_spacing(spacing, model.frame.dims)
        self.names = tuple(name for group in feature_names(model).values() for name in group)

    def forward(self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None) -> Tensor:
        """The sum of the terms, averaged over the samples not skipped. Maps are `(B, 1, *S)`."""
        terms, used = self.measure(sdm, target_sdm, spacing=spacing)
        return terms.sum() / used[:, 0].sum().clamp(min=1)

    def terms(self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None) -> Tensor:
        """Eq. 5: one term per feature, `(B, 7 + K)`, zero for a skipped sample."""
        return self.measure(sdm, target_sdm, spacing=spacing)[0]

    def measure(
        self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None
    ) -> tuple[Tensor, Tensor]:
        """The terms, and booleans for those not skipped: what `UncertaintyWeighting` takes."""
        sdm = self.model.read_map(sdm, "sdm")
        target_sdm = self.model.read_map(target_sdm, "target_sdm").detach().to(sdm.dtype)
        if target_sdm.shape != sdm.shape:
            raise ValueError(
                f"sdm and target_sdm must have one shape, but have {tuple(sdm.shape)} and "
                f"{tuple(target_sdm.shape)}."
            )
        checks = self._begin(sdm)
        if len(sdm) == 0:
            terms = sdm.sum().expand(0, len(self.names))
            return terms, terms > 0
        # A mask has nothing below zero, so every sample would be skipped as empty.
        lowest = target_sdm.amin().reshape(1)
        checks.require(lowest != 0, Problem.MASK_AS_SDM, lowest)
        with autocast_off(sdm.device):
            steps = self.model.read_spacing(
                self.spacing if spacing is None else spacing, sdm, checks
            )
            target = sight_target(self.model, target_sdm, steps, checks)
            differences = map_differences(self.model, sdm, target_sdm, steps, target)
            groups = [group for group, names in feature_names(self.model).items() if names]
            terms = magnitude(torch.cat([differences[g].values for g in groups], 1), self.norm)
        used = target.whole[:, None].expand_as(terms)
        return checks.seal(terms * used), used


def shape_feature_loss(
    sdm: Tensor,
    target_sdm: Tensor,
    model: ShapeModel,
    *,
    spacing: Spacing | None = None,
    norm: Norm = "l1",
) -> Tensor:
    """`ShapeFeatureLoss` as a function."""
    return ShapeFeatureLoss(model, norm=norm)(sdm, target_sdm, spacing=spacing)
