"""The shape feature loss: Boussaid et al., "Shape Feature Loss for Kidney Segmentation in 3D
Ultrasound Images", eq. 2 to 5."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import average
from shapeloss.geometry.pose import pose_difference
from shapeloss.losses.base import Measured
from shapeloss.losses.batch import Batch, TwoHeadedOutput
from shapeloss.losses.checkpoints import migrate_models
from shapeloss.losses.feature_terms import Feature, FeatureLoss, Norm
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.structures import Models
from shapeloss.losses.target_info import inspect_target
from shapeloss.shape_model.inputs import read_maps
from shapeloss.shape_model.model import ShapeModel


def feature_differences(
    model: ShapeModel, sdm: Tensor, target_sdm: Tensor, spacing: Tensor
) -> dict[Feature, Tensor]:
    """`φ(sdm) - φ(target_sdm)` of maps `(N, structures, *S)`, through the STN and the PCA."""
    frame, basis = model.frame, model.basis
    with torch.no_grad():
        target = model.transformer(target_sdm, spacing)
    pose = model.transformer(sdm, spacing, like=target).pose
    change = frame.align(sdm, spacing, pose, frame.grid)
    change = change - frame.align(target_sdm, spacing, target.pose, frame.grid)
    moved = pose_difference(pose, target.pose, frame.radius)
    return {
        "pose": moved[:, :0] if model.transformer.method == "none" else moved,
        "modes": basis.project_change(change) / basis.deviations,
    }


class ShapeFeatureLoss(FeatureLoss):
    """The loss of Boussaid et al.: `‖φ(sdm) - φ(target_sdm)‖₁`, of the STN's pose and the modes.

    Translations count in the model's radius, rotations in radians, the scale as a logarithm, and
    coefficients in their standard deviations. An organ that the target does not show whole is
    skipped. The features leave most of a map free, so pair them with a voxelwise term.

    Called alone, it takes two SDMs and sums over the features, as the paper does. As a term of a
    `CompositeLoss`, it takes the second head's SDM and the labels, and their mean is weighted.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        features: Which of them to compare.
        norm: `"l1"`, or `"l2"` for squared differences.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Attributes:
        names: The names of the terms: 7 for the pose (4 in 2D, none for aligned data), then `K`.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(4, 4), modes=3, pose="moments")
        >>> sdm = sl.signed_distance(torch.tensor(masks[0])[None, None], spacing=(4, 4))
        >>> criterion = sl.ShapeFeatureLoss(shape_model)
        >>> shifted = criterion.terms(sdm.roll(2, dims=3), sdm)
        >>> criterion.names[shifted.argmax()]
        'translation_1'
    """

    def __init__(
        self,
        model: Models | ModelStack,
        *,
        features: Sequence[Feature] = ("pose", "modes"),
        norm: Norm = "l1",
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        if not features or not set(features) <= {"pose", "modes"}:
            raise ValueError(f"features must list 'pose', 'modes' or both, but is {features!r}.")
        super().__init__(
            model, features, norm, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid
        )
        self.features = tuple(features)

    def forward(  # type: ignore[override]
        self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The sum of the terms, each averaged over the samples not skipped.

        Args:
            sdm: The predicted maps, `(B, one per structure, *S)`.
            target_sdm: The true ones, negative inside.
            spacing: In place of the constructor's.
        """
        return average(*self.measure(sdm, target_sdm, spacing=spacing))[0].sum()

    def terms(self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None) -> Tensor:
        """Eq. 5: one term per feature, `(B, 7 + K)`, zero for a skipped sample."""
        return self.measure(sdm, target_sdm, spacing=spacing)[0]

    def measure(
        self, sdm: Tensor, target_sdm: Tensor, *, spacing: Spacing | None = None
    ) -> tuple[Tensor, Tensor]:
        """The terms, and booleans for those not skipped: what `UncertaintyWeighting` takes."""
        sdm, target_sdm = self._read_maps(sdm, target_sdm)
        self.follow(sdm)
        spacing = self.default_spacing() if spacing is None else spacing
        # Each map is the channel of one structure, whatever its labels are.
        output, inside = TwoHeadedOutput(sdm.detach(), sdm), (target_sdm < 0).to(sdm.dtype)
        batch = Batch(output, inside, spacing=spacing, sigmoid=True, record=self._fault)
        batch.take_distances(target_sdm)
        # A mask has nothing below zero, so every sample would be skipped as empty.
        lowest = target_sdm.flatten(1).amin(1).amin(0, keepdim=True) if len(sdm) else sdm
        batch.require(lowest != 0, Problem.MASK_AS_SDM, lowest)
        values, used = self.evaluate(batch).spread(len(sdm))
        return batch.checked(values), used

    def compute(self, batch: Batch) -> Measured:
        """As a term of a composite, it compares the second head's maps with the labels'."""
        return self.without_head(batch) if batch.sdm is None else super().compute(batch)

    def compare(self, stack: ModelStack, batch: Batch) -> tuple[Tensor, Tensor]:
        """The features of each whole organ."""
        by_model = batch.share(("features", stack.key), lambda: self._encode(stack, batch))
        rows = [torch.cat([found[feature] for feature in self.features], 1) for found in by_model]
        width = max([row.shape[1] for row in rows])
        padded = [F.pad(row, [0, width - row.shape[1]]) for row in rows]
        differences = torch.stack([row.unflatten(0, (len(batch.logits), -1)) for row in padded], 1)
        return differences, inspect_target(stack, batch).whole

    def _encode(self, stack: ModelStack, batch: Batch) -> list[dict[Feature, Tensor]]:
        """Each model has a network of its own, so this loop remains."""
        structures = stack.structures(batch)
        regions, sizes = inspect_target(stack, batch).regions, [o.size for o in stack.organs]
        target = batch.distances(structures, self.reach)
        sdm = batch.predicted_distances(len(self.stack.model_of))[:, stack.rows]
        sdm = sdm if batch.valid is None else torch.where(batch.valid, sdm, target)
        results = []
        by_model = zip(stack.models, sdm.split(sizes, 1), target.split(sizes, 1), strict=True)
        for index, (model, *maps) in enumerate(by_model):
            model.follow(sdm)
            spacing = batch.spacing
            if regions is not None:
                own = regions[:, index, :, None]
                maps = [torch.where(own, m[:, None], self.reach).flatten(0, 1) for m in maps]
                spacing = spacing[:, None].expand(-1, own.shape[1], -1).flatten(0, 1)
            results.append(feature_differences(model, maps[0], maps[1], spacing))
        return results

    def _read_maps(self, sdm: Tensor, target_sdm: Tensor) -> tuple[Tensor, Tensor]:
        dims, count = self.stack.dims, len(self.stack.model_of)
        if isinstance(sdm, TwoHeadedOutput):
            raise TypeError("For a network's output and labels, use this loss in a CompositeLoss.")
        sdm = read_maps(sdm, "sdm", dims, count)
        target_sdm = read_maps(target_sdm, "target_sdm", dims, count)
        if target_sdm.shape != sdm.shape:
            raise ValueError(
                f"sdm and target_sdm must have one shape, but have {tuple(sdm.shape)} and "
                f"{tuple(target_sdm.shape)}."
            )
        return sdm, target_sdm.detach().to(sdm.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        migrate_models(self, state_dict, prefix, {"model.": self.stack.models[0]})
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def shape_feature_loss(
    sdm: Tensor,
    target_sdm: Tensor,
    model: ShapeModel,
    *,
    spacing: Spacing | None = None,
    norm: Norm = "l1",
) -> Tensor:
    """`ShapeFeatureLoss` as a function. It prepares the model anew, so in a loop use the module."""
    return ShapeFeatureLoss(model, norm=norm)(sdm, target_sdm, spacing=spacing)
