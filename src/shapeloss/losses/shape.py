"""The whole criterion of paper B: a base loss plus the calibrated shape terms."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shapeloss._utils.checks import ValueChecks
from shapeloss._utils.logits import log_odds, read_logits
from shapeloss._utils.module import CheckedModule
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, to_float32
from shapeloss.losses.dice_ce import dice_cross_entropy_of
from shapeloss.losses.features import Norm, check_norm
from shapeloss.losses.shape_terms import GROUPS, HEAD_GROUPS, ShapeTerms
from shapeloss.losses.sighting import Sight
from shapeloss.losses.structures import Models, hold_spacing, read_structures
from shapeloss.losses.targets import Target, read_target
from shapeloss.losses.uncertainty import UncertaintyWeighting
from shapeloss.nn.distance_head import TwoHeadedOutput

DEFAULT_WEIGHTS = {"voxels": 0.15, "band": 0.1, "pose": 0.04, "modes": 0.002}
_PAPER_WEIGHTS = {"pose": 0.02, "modes": 0.02}


class ShapeLoss(CheckedModule):
    """Dice + cross-entropy, plus terms that compare the organ's surface, pose and shape.

    `loss = base + ramp · Σ over groups of weight · mean of (Lᵢ / σᵢ² + log σᵢ²)`

    | Group | Compares | Needs |
    |---|---|---|
    | `"voxels"` | the logits with the labels, mostly near the surface | |
    | `"band"` | the predicted with the true SDM, mostly near the surface | a second head |
    | `"sdm"` | the same, evenly over the image | a second head |
    | `"pose"` | translation, rotation and scale | a sizeable part of the organ in view |
    | `"modes"` | the PCA's coefficients | one whole organ in view |

    The ramp and the variances move only in training mode with gradients enabled, and are part of
    the `state_dict`. The loss may be negative: choose checkpoints by `terms["total"]`.

    Args:
        model: One `ShapeModel` for the whole foreground, or `{label or labels: ShapeModel}`.
        base: Any loss. It gets the logits and labels as they were passed. By default Dice + CE.
        spacing: The images' spacing; by default that of the fit.
        weights: The weight of each group to use. A group that is not named is left out. By
            default all but `"sdm"` are used, as far as the network has the heads for them.
        calibration: How the variances of eq. 6 are found: as `"running"` means, as the paper's
            `"learnable"` parameters, which the optimiser must be given, or not at all.
        norm: `"l1"` or `"l2"`, for all groups but `"voxels"`.
        ramp_steps: The training calls over which the shape terms fade in; 0 for none.
        ignore_index: The label of voxels to leave out.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(12)]
        >>> criterion = sl.ShapeLoss(sl.fit_shape_model(masks, spacing=(4, 4), stn_steps=20))
        >>> logits = torch.randn(1, 2, 32, 32, requires_grad=True)
        >>> criterion(logits, torch.tensor(masks[0])[None]).backward()
        >>> criterion.coverage()
        {'whole': 1.0, 'absent': 0.0, 'cut': 0.0, 'misfit': 0.0}
    """

    steps: Tensor
    _importance: Tensor
    _latest: Tensor
    _sightings: Tensor

    def __init__(
        self,
        model: Models,
        *,
        base: Callable[[Tensor, Tensor], Tensor] | None = None,
        spacing: Spacing | None = None,
        weights: Mapping[str, float] | None = None,
        calibration: Literal["running", "learnable"] | None = "running",
        norm: Norm = "l1",
        ramp_steps: int = 200,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        weights = _read_weights(DEFAULT_WEIGHTS if weights is None else weights)
        check_norm(norm)
        if calibration not in ("learnable", "running", None):
            raise ValueError(
                f"calibration must be None, 'learnable' or 'running', but is {calibration!r}."
            )
        if ramp_steps < 0:
            raise ValueError(f"ramp_steps must be 0 or more, but is {ramp_steps}.")
        structures = read_structures(model)
        parts = [ShapeTerms(structure, list(weights), norm) for structure in structures]
        if not all(part.names for part in parts):
            raise ValueError("A model fitted with pose='none' has no pose terms. Add other groups.")
        self.structures = nn.ModuleList(parts)
        self.spatial_dims = structures[0].model.frame.dims
        self.base, self.ramp_steps, self.ignore_index = base, ramp_steps, ignore_index
        self.spacing = hold_spacing(spacing, self.spatial_dims)
        self._prefixes = [structure.prefix for structure in structures]
        self._needs_head = all(group in HEAD_GROUPS for group in weights)

        groups = [group for part in parts for group in part.names.items()]
        self.names = tuple(name for _, names in groups for name in names)
        shares = [weights[g] / len(names) / len(parts) for g, names in groups for _ in names]
        self.weighting = calibration and UncertaintyWeighting(len(shares), mode=calibration)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("_sightings", torch.zeros(len(parts), len(Sight), dtype=torch.long))
        self.register_buffer("_importance", torch.tensor(shares), persistent=False)
        self.register_buffer("_latest", torch.zeros(2 + len(shares)), persistent=False)

    @classmethod
    def paper(cls, model: Models, **options: Any) -> "ShapeLoss":
        """The published form: pose and modes alone, with learnable variances.

        Use it with `WithDistanceHead`, and add its `parameters()` to the optimiser. It keeps the
        ramp and the scaling, without which small networks collapse.
        """
        return cls(model, **{"weights": _PAPER_WEIGHTS, "calibration": "learnable", **options})

    def forward(
        self, output: Tensor | TwoHeadedOutput, labels: Tensor, *, spacing: Spacing | None = None
    ) -> Tensor:
        """The loss of logits `(B, C, *S)`, or of a `TwoHeadedOutput`.

        Args:
            output: What the network returned.
            labels: `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like the logits.
            spacing: `(D,)` or `(B, D)`, in place of the constructor's.
        """
        passed, sdm = output if isinstance(output, TwoHeadedOutput) else (output, None)
        logits = read_logits(passed)
        checks = self._begin(logits)
        learning = self.training and torch.is_grad_enabled()
        sdm = self._read_output(logits, sdm, learning)
        target = read_target(labels, logits, self.ignore_index, checks)
        if logits.shape[1] <= 2 and not target.values.is_floating_point():
            # One channel of each, made once for all the terms.
            logits = log_odds(logits, (1,))
            target = target._replace(values=target.values.to(logits.dtype))
        if self.base is None:
            base = dice_cross_entropy_of(logits, target)
        else:
            base = _read_base(self.base(passed, labels))

        with autocast_off(logits.device):
            spacing = self.spacing if spacing is None else spacing
            terms, used = self._measure(logits, sdm, target, spacing, checks, learning)
            terms = checks.seal(terms)  # so that a bad batch stays out of the running means
            means = (terms * used).sum(0) / used.sum(0).clamp(min=1)
            calibrated = self.weighting.calibrate(terms, used) if self.weighting else means
            if learning:
                self.steps.add_(1)
            ramp = (self.steps / self.ramp_steps).clamp(max=1) if self.ramp_steps else 1.0
            base = checks.seal(base)
            total = base + (means * self._importance).sum()
            self._latest.copy_(torch.cat([torch.stack([total, base]), means]).detach())
            return base + ramp * (calibrated * self._importance).sum()

    @property
    def terms(self) -> dict[str, Tensor]:
        """The last call's plain terms by name, detached; 0 for one that no sample used.

        `"total"` is `"base"` plus each group's weight times its mean term. It has no ramp and no
        calibration in it, so it can be compared from epoch to epoch.
        """
        return dict(zip(("total", "base", *self.names), self._latest.clone().unbind(), strict=True))

    @property
    def term_weights(self) -> dict[str, Tensor]:
        """Each term's calibrated weight `1 / σ²` by name, detached."""
        weights = self.weighting.weights if self.weighting else torch.ones_like(self._importance)
        return dict(zip(self.names, weights.unbind(), strict=True))

    def coverage(self, *, reset: bool = False) -> dict[str, float]:
        """The shares of this rank's training samples with the organ whole, absent, cut or misfit.

        Only whole organs get every term. A misfit is in pieces, present twice, or unlike the model.
        This waits for the device, so call it once an epoch.

        Args:
            reset: Whether to start counting anew.
        """
        shares = (self._sightings / self._sightings.sum(1, keepdim=True).clamp(min=1)).tolist()
        if reset:
            self._sightings.zero_()
        return {
            prefix + sight.name.lower(): row[sight]
            for prefix, row in zip(self._prefixes, shares, strict=True)
            for sight in Sight
        }

    def _measure(
        self,
        logits: Tensor,
        sdm: Tensor | None,
        target: Target,
        spacing: Spacing | None,
        checks: ValueChecks,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        if len(logits) == 0:
            nothing = (logits.sum() if sdm is None else sdm.sum()).expand(0, len(self.names))
            return nothing, nothing > 0
        results = []
        for index, structure in enumerate(self.structures):
            assert isinstance(structure, ShapeTerms)
            steps = structure.model.read_spacing(spacing, logits, checks)
            channel = None if sdm is None else sdm[:, index : index + 1]
            results.append(structure(logits, channel, target, steps, checks))
        terms, used, sights = zip(*results, strict=True)
        if learning:
            kinds = torch.arange(self._sightings.shape[1], device=logits.device)
            self._sightings.add_((torch.stack(sights).unsqueeze(2) == kinds).sum(1))
        return torch.cat(terms, 1), torch.cat(used, 1)

    def _read_output(self, logits: Tensor, sdm: Tensor | None, learning: bool) -> Tensor | None:
        if logits.ndim != self.spatial_dims + 2:
            raise ValueError(
                f"The shape model is {self.spatial_dims}D, so logits must be (B, C, *S) with "
                f"{self.spatial_dims} spatial axes, but have the shape {tuple(logits.shape)}. "
                "For outputs stacked by depth, wrap the loss in DeepSupervision."
            )
        if sdm is None:
            if self._needs_head and learning:
                raise ValueError(
                    "The chosen groups all need a predicted SDM, but the network gave plain "
                    "logits. Wrap it in WithDistanceHead."
                )
            return None
        expected = (len(logits), len(self.structures), *logits.shape[2:])
        if sdm.shape != expected:
            raise ValueError(
                f"The predicted SDM must have one channel per shape model, {expected}, "
                f"but has the shape {tuple(sdm.shape)}."
            )
        return to_float32(sdm).to(logits.dtype)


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


def _read_base(value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(
            f"base must return a scalar, but gave the shape {tuple(value.shape)}. "
            "Build it with reduction='mean'."
        )
    return to_float32(value).reshape(())
