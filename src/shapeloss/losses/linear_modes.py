"""The mode terms of a network with one head. They are ours, and not in Boussaid et al."""

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import is_readable
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import nearest_cells, per_sample
from shapeloss.losses.batch import Batch
from shapeloss.losses.feature_terms import FeatureLoss, Norm
from shapeloss.losses.model_stack import ModelStack, stack_padded
from shapeloss.losses.structures import Models
from shapeloss.losses.target_info import TargetInfo, inspect_target


def linear_mode_difference(errors: Tensor, cells: Tensor, slopes: Tensor, instances: int) -> Tensor:
    """`Σ (p - y) · slope(cell)` over the voxels, for each mode: `(B, K, instances, modes)`.

    Sampling a fine image on the model's grid would skip most voxels. Here each is added to its
    nearest cell, so each counts once and gets a gradient.

    Args:
        errors: `p - y` of `K` structures, `(B, K, *S)`.
        cells: Of that shape and in `int32`: each voxel's cell, plus `G` times its instance.
        slopes: How each of `G` cells moves each coefficient, `(K, modes, G)`.
        instances: How many there may be.
    """
    batch, count, size = *errors.shape[:2], instances * slopes.shape[2]
    first = torch.arange(0, batch * count * size, size, dtype=cells.dtype, device=cells.device)
    index = (cells.flatten(0, 1).flatten(1) + first[:, None]).flatten()
    excess = errors.new_zeros(batch * count * size).index_add(0, index, errors.flatten())
    return torch.einsum("bkig,kfg->bkif", excess.view(batch, count, instances, -1), slopes)


class LinearModeLoss(FeatureLoss):
    """Compares the PCA's coefficients to first order, from the probabilities.

    This term is ours. It stands in for the mode terms of Boussaid et al. where a network predicts
    no SDM, and no gradient passes through the STN. A cell's worth of excess probability counts as
    pushing the target's surface out by one cell, which lowers its aligned SDM by one step all the
    way across the band. Its value is the mean of the coefficients' changes, in standard deviations.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        norm: `"l1"`, or `"l2"` for squared differences.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
    """

    _slopes: Tensor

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
            model, ["modes"], norm, spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid
        )
        slopes: list[Tensor] = []
        for organ in self.stack.organs:
            frame, basis = organ.model.frame, organ.model.basis
            modes = basis.modes * per_sample(-2 * frame.truncation / basis.deviations, basis.modes)
            slopes += modes.reshape(len(modes), organ.size, -1).unbind(1)
        self.register_state("_slopes", stack_padded(slopes), saved=False)

    def compare(self, stack: ModelStack, batch: Batch) -> tuple[Tensor, Tensor]:
        """The coefficients of each whole organ."""
        target = inspect_target(stack, batch)
        errors, shape = batch.errors(stack.structures(batch)), target.status.shape
        if is_readable(errors) and not target.whole.any():  # as in most patches
            return 0 * errors.sum().expand(*shape, 1), target.whole
        step = stack.step[:, None] * target.pose.scale.view(shape)
        cells = stack.per_structure(self._cells(stack, target, errors.shape[2:], step), 1)
        changes = linear_mode_difference(
            errors, cells, self._slopes[stack.rows].to(errors.dtype), shape[2]
        )
        cells_per_voxel = target.spacing.prod(1).view(shape) / step**stack.dims
        # The scale of an empty target is arbitrary, and would make its values huge.
        cells_per_voxel = torch.where(target.whole, cells_per_voxel, 0.0)
        return stack.per_model(changes) * cells_per_voxel[..., None], target.whole

    def _cells(
        self, stack: ModelStack, target: TargetInfo, size: torch.Size, step: Tensor
    ) -> Tensor:
        shape = target.status.shape
        grid = stack.grid[:, None].expand(*shape, -1).flatten(0, 2)
        pose = Pose(target.pose.rotation, target.pose.translation, step.flatten())
        cells = nearest_cells(size, target.spacing, pose, grid).unflatten(0, shape)
        if target.regions is None:
            return cells[:, :, 0]
        count = self._slopes.shape[2]
        first = torch.arange(0, shape[2] * count, count, dtype=cells.dtype, device=cells.device)
        cells.add_(per_sample(first, cells[0, 0])).mul_(target.regions)
        return cells.sum(2, dtype=cells.dtype)
