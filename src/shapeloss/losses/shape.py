"""A preset: a base loss plus the calibrated shape terms, for any network."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.losses._batch import Batch
from shapeloss.losses._checkpoints import ModelSignature
from shapeloss.losses._encoder import Align, Encoder
from shapeloss.losses._migrations import migrate_format_1
from shapeloss.losses._organs import Models, Organs
from shapeloss.losses._term import Loss, Norm, SegmentationLoss
from shapeloss.losses.composite import Calibration, CompositeLoss, check_weights
from shapeloss.losses.dice_ce import DiceCrossEntropyLoss
from shapeloss.losses.moment_pose import MomentPoseLoss
from shapeloss.losses.sdm_regression import SDMRegressionLoss
from shapeloss.losses.shape_feature import ShapeFeatureLoss
from shapeloss.losses.surface_cross_entropy import SurfaceCrossEntropyLoss

GROUPS = ("voxels", "moments", "band", "sdm", "pose", "modes")
FEATURES = ("pose", "modes")
# A calibrated group pulls as a loss of its weight's size does, and a trained network's Dice + CE is
# 0.1 to 0.3. docs/results.md has the validation runs behind the features' weights.
DEFAULT_WEIGHTS = {"voxels": 0.15, "moments": 0.04, "pose": 0.01, "modes": 0.02}
_PAPER_WEIGHTS = {"pose": 0.02, "modes": 0.02}


class ShapeLoss(CompositeLoss):
    """Dice + cross-entropy, plus terms that compare the organs' surfaces, poses and shapes.

    `ShapeLoss.paper` is the loss of Boussaid et al., section 3. The defaults are ours:

        base + ramp · Σ weight · mean(L / σ² + log σ²)

    | Group | Its values `L` | Needs | Default weight |
    |---|---|---|--:|
    | `"voxels"` | `SurfaceCrossEntropyLoss`, of every class | | 0.15 |
    | `"moments"` | `MomentPoseLoss`, of every class | | 0.04 |
    | `"pose"` | `ShapeFeatureLoss`, through the STN | A model | 0.01 |
    | `"modes"` | `ShapeFeatureLoss`, through the STN and the PCA | A model | 0.02 |
    | `"band"`, `"sdm"` | `SDMRegressionLoss`, near the surface or evenly | A second head | |

    It takes logits `(B, C, *S)` or a `TwoHeadedOutput`, and labels or probabilities. It is a
    `CompositeLoss`, and has its `terms` and `coverage`. The loss may be negative: choose
    checkpoints by `terms["total"]`.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}` for any of the labels.
        base: Any loss, or `False` for none. By default Dice + CE.
        spacing: The images' spacing; by default that of the fit, or 1.
        weights: The weight of each group to use. A group that is not named is left out.
        calibration: How the variances are found: as `"running"` means, as the paper's
            `"learnable"` parameters, which the optimiser must be given, or not at all.
        align: For the features; see `ShapeFeatureLoss`.
        norm: `"l1"` or `"l2"`, for all groups but `"voxels"`. By default `"l1"`, but `"l2"` for
            modes that the target's pose aligns.
        anchor: For a second head; see `CompositeLoss`.
        ramp_steps: The training calls over which the groups fade in; 0 for none.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
        require_head: Whether plain logits are an error in training, as they are for `paper`.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> logits = torch.randn(1, 2, 32, 32, requires_grad=True)
        >>> sl.ShapeLoss()(logits, torch.tensor(masks[0])[None]).backward()
        >>> criterion = sl.ShapeLoss(sl.fit_shape_model(masks, spacing=(4, 4), stn_steps=20))
        >>> criterion(logits, torch.tensor(masks[0])[None]).backward()
        >>> criterion.coverage()
        {'whole': 1.0, 'absent': 0.0, 'cut': 0.0, 'misfit': 0.0}
    """

    def __init__(
        self,
        model: Models | None = None,
        *,
        base: Loss | Literal[False] | None = None,
        spacing: Spacing | None = None,
        weights: Mapping[str, float] | None = None,
        calibration: Calibration = "running",
        align: Align = "target",
        norm: Norm | None = None,
        anchor: float = 1.0,
        ramp_steps: int = 200,
        ignore_index: int = -100,
        sigmoid: bool = False,
        require_head: bool = False,
    ) -> None:
        encoder = None if model is None else Encoder(Organs(model), align)
        weights = _read_weights(weights, encoder)
        if require_head and weights.keys() <= {"voxels", "moments"}:
            raise ValueError("require_head is set, but no group reads a second head. Pass a model.")
        super().__init__(
            {group: _term(group, encoder, norm, require_head) for group in weights},
            weights=weights,
            base=DiceCrossEntropyLoss() if base is None else None if base is False else base,
            calibration=calibration,
            anchor=anchor,
            ramp_steps=ramp_steps,
            spacing=spacing,
            ignore_index=ignore_index,
            sigmoid=sigmoid,
        )
        self.encoder, self.align, self.norm, self.require_head = encoder, align, norm, require_head
        if encoder is not None:
            self.model_signature = ModelSignature(self.hold(encoder.organs).models)

    @classmethod
    def paper(cls, model: Models, **options: Any) -> "ShapeLoss":
        """The published form: eq. 2 to 6 on a second head's SDM, with learnable variances.

        Use it with `WithDistanceHead`, and add its `parameters()` to the optimiser. It keeps the
        ramp, the scaling and the anchor, without which small networks collapse.
        """
        published: dict[str, Any] = {
            "weights": _PAPER_WEIGHTS,
            "calibration": "learnable",
            "align": "own",
            "require_head": True,
        }
        return cls(model, **published | options)

    def compute(self, batch: Batch) -> Tensor:
        """The sum. Even without the features, `coverage` counts the whole organs."""
        if self.encoder is not None and not (self._features or batch.coarse) and batch.raw.numel():
            with autocast_off(batch.raw.device):
                self.encoder.targets(batch, self.encoder.organs.by_model(batch))
        return super().compute(batch)

    def _saved_state(self, prefix: str) -> dict[str, Tensor]:
        counts = {prefix + "status_counts": self.encoder.coverage.counts} if self.encoder else {}
        return super()._saved_state(prefix) | counts

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        migrate_format_1(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _term(
    group: Any, encoder: Encoder | None, norm: Norm | None, require_head: bool
) -> SegmentationLoss:
    organs = None if encoder is None else encoder.organs
    norm = norm or ("l2" if group == "modes" and encoder and encoder.align == "target" else "l1")
    if group == "voxels":
        return SurfaceCrossEntropyLoss(organs)
    if group == "moments":
        return MomentPoseLoss(norm=norm)
    if group in ("band", "sdm"):
        return SDMRegressionLoss(organs, band=group == "band", norm=norm)
    if encoder is None:
        raise ValueError(f"The group {group!r} needs a shape model. Pass one, or leave it out.")
    return ShapeFeatureLoss(encoder, features=[group], norm=norm, require_head=require_head)


def _read_weights(weights: Mapping[str, float] | None, encoder: Encoder | None) -> dict[str, float]:
    if weights is None:
        weights = {g: w for g, w in DEFAULT_WEIGHTS.items() if encoder or g not in FEATURES}
    check_weights(weights, GROUPS)
    chosen = {group: weights[group] for group in GROUPS if weights.get(group)}
    if not chosen:
        raise ValueError("weights leaves no shape term. Use the base loss alone instead.")
    aligned = encoder and all(one.transformer.method == "none" for one in encoder.organs.models)
    if aligned and len(chosen) > 1:  # as in the paper's table 3
        chosen.pop("pose", None)
    return chosen
