"""A preset: a base loss plus the calibrated shape terms, for a network with one head or two."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import join
from shapeloss.losses.base import Measured, SegmentationLoss
from shapeloss.losses.batch import Batch
from shapeloss.losses.checkpoints import migrate_models
from shapeloss.losses.composite import Calibration, CompositeLoss, Loss
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss
from shapeloss.losses.feature_terms import Norm, read_norm
from shapeloss.losses.linear_modes import LinearModeLoss
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.moment_pose import MomentPoseLoss
from shapeloss.losses.sdm_regression import SDMRegressionLoss
from shapeloss.losses.shape_feature import ShapeFeatureLoss
from shapeloss.losses.structures import Models
from shapeloss.losses.surface_cross_entropy import SurfaceCrossEntropyLoss
from shapeloss.losses.target_info import TargetStatus, inspect_target

GROUPS = ("voxels", "band", "sdm", "pose", "modes")
# A calibrated group pulls as a loss of its weight's size does, and a trained network's Dice + CE is
# 0.1 to 0.3. docs/results.md has each group's effect on validation patients.
DEFAULT_WEIGHTS = {"voxels": 0.15, "band": 0.1, "pose": 0.04, "modes": 0.002}
_PAPER_WEIGHTS = {"pose": 0.02, "modes": 0.02}
# Training calls without one whole organ, which chance would hardly give.
_PATIENCE = 100


class ShapeLoss(CompositeLoss):
    """Dice + cross-entropy, plus terms that compare the organ's surface, pose and shape.

    The defaults are ours, and `ShapeLoss.paper` is the loss of Boussaid et al. With one head, the
    largest gradient comes from `"voxels"`, which the paper lacks, and none from the STN or modes.

    | Group | With one head | With two |
    |---|---|---|
    | `"voxels"` | `SurfaceCrossEntropyLoss` | The same |
    | `"band"` | Idle | `SDMRegressionLoss(band=True)` |
    | `"sdm"` | Idle | `SDMRegressionLoss` |
    | `"pose"` | `MomentPoseLoss` | `ShapeFeatureLoss`, of the pose |
    | `"modes"` | `LinearModeLoss` if `weights` names it | `ShapeFeatureLoss`, of the modes |

    It is a `CompositeLoss`, and has its `terms`, `terms_by_group` and `term_weights`. The loss may
    be negative: choose checkpoints by `terms["total"]`.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        base: Any loss, or `False` for none. By default Dice + CE.
        spacing: The images' spacing; by default that of the fit.
        weights: The weight of each group to use. A group that is not named is left out. By
            default one head gets `"voxels"` and `"pose"`, and two get all but `"sdm"`.
        calibration: How the variances of eq. 6 are found: as `"running"` means, as the paper's
            `"learnable"` parameters, which the optimiser must be given, or not at all.
        norm: `"l1"` or `"l2"`, for all groups but `"voxels"`.
        ramp_steps: The training calls over which the shape terms fade in; 0 for none.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
        require_head: Whether plain logits are an error in training, as they are for `paper`.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> criterion = sl.ShapeLoss(sl.fit_shape_model(masks, spacing=(4, 4), stn_steps=20))
        >>> logits = torch.randn(1, 2, 32, 32, requires_grad=True)
        >>> criterion(logits, torch.tensor(masks[0])[None]).backward()
        >>> criterion.coverage()
        {'whole': 1.0, 'absent': 0.0, 'cut': 0.0, 'misfit': 0.0}
    """

    status_counts: Tensor
    _any_whole: Tensor

    def __init__(
        self,
        model: Models,
        *,
        base: Loss | Literal[False] | None = None,
        spacing: Spacing | None = None,
        weights: Mapping[str, float] | None = None,
        calibration: Calibration = "running",
        norm: Norm = "l1",
        ramp_steps: int = 200,
        ignore_index: int = -100,
        sigmoid: bool = False,
        require_head: bool = False,
    ) -> None:
        # With one head the mode terms cost time and gained nothing, so they must be asked for.
        linear_modes = weights is not None
        weights = _read_weights(DEFAULT_WEIGHTS if weights is None else weights)
        stack = ModelStack.of(model, spacing)
        if len(weights) > 1 and not stack.posed.any():
            weights.pop("pose", None)
        require_head = require_head or weights.keys() <= {"band", "sdm"}
        super().__init__(
            {g: _term(g, stack, read_norm(norm), require_head, linear_modes) for g in weights},
            weights=weights,
            base=DiceCrossEntropyLoss() if base is None else None if base is False else base,
            calibration=calibration,
            ramp_steps=ramp_steps,
            spacing=spacing,
            ignore_index=ignore_index,
            sigmoid=sigmoid,
        )
        self.stack, self.model_signature, self._calls = stack, stack.signature_for(model), 0
        counts = torch.zeros(len(stack.organs), len(TargetStatus), dtype=torch.long)
        self.register_state("status_counts", counts)
        self.register_state("_any_whole", torch.zeros((), dtype=torch.bool), saved=False)

    @classmethod
    def paper(cls, model: Models, **options: Any) -> "ShapeLoss":
        """The published form: pose and modes of a second head's SDM, with learnable variances.

        Use it with `WithDistanceHead`, and add its `parameters()` to the optimiser. It keeps the
        ramp and the scaling, without which small networks collapse.
        """
        published: dict[str, Any] = {
            "weights": _PAPER_WEIGHTS,
            "calibration": "learnable",
            "require_head": True,
        }
        return cls(model, **published | options)

    def evaluate(self, batch: Batch) -> Measured:
        """The loss of a batch that has been read."""
        measured = super().evaluate(batch)
        if self.learning and batch.logits.numel():
            self.status_counts.add_(join([_count(s, batch) for s in self.stack.turns(batch)]).T)
            if set(self.groups) <= {"pose", "modes"} and batch.sdm is not None:
                self._warn_if_never_whole()
        return measured

    def coverage(self, *, reset: bool = False) -> dict[str, float]:
        """The shares of this rank's training samples with the organ whole, absent, cut or misfit.

        Each instance of a paired organ counts. Only whole organs get every term; a misfit is in
        pieces, or unlike the model. This waits for the device, so call it once an epoch.

        Args:
            reset: Whether to start counting anew.
        """
        counts = self.status_counts
        shares = (counts / counts.sum(1, keepdim=True).clamp(min=1)).tolist()
        if reset:
            counts.zero_()
        return {
            organ.prefix + status.name.lower(): row[status]
            for organ, row in zip(self.stack.organs, shares, strict=True)
            for status in TargetStatus
        }

    def from_model_order(self, values: Tensor) -> Tensor:
        """Reorder one value per term, listed model by model, to group by group."""
        if len(values) != len(self.names):
            raise RuntimeError(
                f"The checkpoint calibrates {len(values)} terms, but this loss has "
                f"{len(self.names)}. Build the loss as it was in that training."
            )
        prefixes = [organ.prefix for organ in self.stack.organs]
        owners = [prefixes.index(name[: name.rfind("/") + 1]) for name in self.names]
        return values[torch.tensor(owners).argsort(stable=True).argsort()]

    def _warn_if_never_whole(self) -> None:
        """This waits for the device, but only once in a run."""
        if torch.compiler.is_compiling():
            return
        self._any_whole.logical_or_(self.status_counts[:, int(TargetStatus.WHOLE)].any())
        self._calls += 1
        if self._calls == _PATIENCE and not self._any_whole:
            warnings.warn(
                f"No target of {_PATIENCE} training calls showed a whole organ, so the shape "
                "features have taught the network nothing. See coverage(). Check the spacing and "
                "the labels, use larger patches, or add a voxelwise group such as 'band'.",
                stacklevel=2,
            )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Format 1 held the models themselves, and listed the terms model by model."""
        models = {f"structures.{n}.model.": model for n, model in enumerate(self.stack.models)}
        if migrate_models(self, state_dict, prefix, models):
            state_dict[prefix + "status_counts"] = state_dict.pop(prefix + "_sightings")
            for key in [key for key in state_dict if key.startswith(prefix + "weighting.")]:
                state_dict[key] = self.from_model_order(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _ByHeads(SegmentationLoss):
    """One term for a network with two heads, and another, or none, for plain logits."""

    def __init__(self, two_heads: Any, one_head: SegmentationLoss | None) -> None:
        super().__init__()
        self.two_heads, self.one_head = two_heads, one_head
        for name in ("names", "norm", "reach", "spatial_dims"):
            setattr(self, name, getattr(two_heads, name))

    def compute(self, batch: Batch) -> Measured:
        term = self.one_head if batch.sdm is None else self.two_heads
        return self.idle(batch) if term is None else term.compute(batch)

    def combine(self, values: Tensor) -> Tensor:
        return self.two_heads.combine(values)

    def default_spacing(self) -> Spacing | None:
        return self.two_heads.default_spacing()


def _count(stack: ModelStack, batch: Batch) -> Tensor:
    """How many instances have each status, `(4, M)`."""
    status = inspect_target(stack, batch).status
    found = status == torch.arange(len(TargetStatus), device=status.device).view(-1, 1, 1, 1)
    found[int(TargetStatus.ABSENT), :, :, 1:].zero_()  # the room for further instances
    return found.sum((1, 3))


def _term(
    group: Any, stack: ModelStack, norm: Norm, require_head: bool, linear_modes: bool
) -> SegmentationLoss:
    if group == "voxels":
        return SurfaceCrossEntropyLoss(stack)
    if group in ("band", "sdm"):
        regression = SDMRegressionLoss(stack, band=group == "band", norm=norm)
        return regression if require_head else _ByHeads(regression, None)
    features = ShapeFeatureLoss(stack, features=[group], norm=norm)
    if require_head:
        return features
    if group == "pose":
        return _ByHeads(features, MomentPoseLoss(stack, norm=norm))
    return _ByHeads(features, LinearModeLoss(stack, norm=norm) if linear_modes else None)


def _read_weights(weights: Mapping[str, float]) -> dict[str, float]:
    for group, weight in weights.items():
        if group not in GROUPS or not 0 <= weight < math.inf:
            raise ValueError(
                f"weights maps any of {GROUPS} to a finite weight of 0 or more, "
                f"but holds {group!r}: {weight}."
            )
    if not any(weights.values()):
        raise ValueError("weights leaves no shape term. Use the base loss alone instead.")
    return {group: weights[group] for group in GROUPS if weights.get(group)}
