"""What every segmentation loss has in common, alone and as a term of a composite."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shapeloss._utils.logits import require_logits
from shapeloss._utils.module import Module, snapshot
from shapeloss._utils.spacing import Spacing, hold_spacing, spacing_tuple
from shapeloss._utils.tensors import autocast_off, average, to_float32
from shapeloss.losses._batch import Batch, Request, TwoHeadedOutput
from shapeloss.losses._checkpoints import ModelSignature
from shapeloss.losses._organs import Models, Organs

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Norm: TypeAlias = Literal["l1", "l2"]

# Without a model. In millimetres, this is about where the model of a kidney truncates.
DEFAULT_REACH = 10.0
# A term's activity is a running mean, from 1, of the share of samples that it used. It falls under
# `_SELDOM` within its `patience` of training calls if that share is under about 5%.
MOMENTUM, _SELDOM = 0.03, 0.1


class Measured(NamedTuple):
    """What a term finds in a batch.

    Attributes:
        values: One scalar, or `(B, N)` for each sample and each of the term's `names`.
        used: Booleans that broadcast to `values`: which of them count. `None` means all.
    """

    values: Tensor
    used: Tensor | None = None


class Result(NamedTuple):
    """A call's scalar, and the means `(N,)` over `counts` samples that it was made of."""

    total: Tensor
    means: Tensor
    counts: Tensor


class SegmentationLoss(Module):
    """The base of every loss on logits and labels. A subclass writes `compute`.

    It then works alone, under `DeepSupervision`, and as a term of `CompositeLoss`, where it shares
    one `Batch` with the others.

    Args:
        spacing: `(D,)` or `(B, D)`. By default that of the shape model's fit, or else 1.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.

    Attributes:
        names: One for each value that `compute` gives. In one, `{}` stands for the term's name.
        reach: The distance up to which it reads the target's SDM.
        spatial_dims: 2 or 3, if it takes only one of them.
        takes_weight_map: Whether it reads `batch.weight_map`.
        advice: What to do if it seldom acts.
        patience: After this many training calls, it warns of that.

    Examples:
        >>> class VolumeError(SegmentationLoss):
        ...     def compute(self, batch):
        ...         return Measured(batch.mean(batch.errors(batch.classes)).abs(), batch.seen)
        >>> VolumeError()(torch.zeros(1, 2, 4, 4), torch.ones(1, 4, 4))
        tensor(0.5000)
    """

    names: tuple[str, ...] = ("{}",)
    reach = 0.0
    spatial_dims: int | None = None
    takes_weight_map = False
    advice = "Check the labels."
    patience = 100
    _activity: Tensor  # one number, or one for each name

    def __init__(
        self, *, spacing: Spacing | None = None, ignore_index: int = -100, sigmoid: bool = False
    ) -> None:
        super().__init__()
        self.spacing, self.ignore_index, self.sigmoid = hold_spacing(spacing), ignore_index, sigmoid
        self.organs: Organs | None = None
        self.register_state("_activity", torch.ones((), dtype=torch.float32), saved=False)
        self._calls, self._warned = 0, False
        # While `evaluate` runs: its batch, and what `forward` made of it.
        self._outer: Batch | None = None
        self._result: Result | None = None

    def compute(self, batch: Batch) -> Measured | Tensor:
        """The term's values on a batch that is not empty. Autocast is off."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(batch).")

    def request(self, batch: Batch) -> Request:
        """What `compute` will ask of `batch.sums`. Saying so lets terms share one pass."""
        return Request()

    def combine(self, values: Tensor) -> Tensor:
        """One scalar from the `(N,)` values, linearly: by default their mean."""
        return values.mean()

    def forward(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        *,
        spacing: Spacing | None = None,
        weight_map: Any = None,
    ) -> Tensor:
        """The loss, a scalar.

        Args:
            output: Logits `(B, C, *S)`, or a `TwoHeadedOutput`.
            labels: `(B, *S)` or `(B, 1, *S)`, or probabilities shaped like the logits.
            spacing: In place of the constructor's.
            weight_map: For the amplified losses, in place of the constructor's.
        """
        batch = self._batch(output, labels, spacing, weight_map)
        values, used = self._measure(batch)
        if used is None:
            means = values.mean(0) if values.ndim else values[None]
            counts = torch.full_like(means, len(batch.raw), dtype=torch.long)
        else:
            rows = values.expand(max(len(batch.raw), 1), len(self.names))
            means, counts = average(rows, used.expand_as(rows))
            if self.learning and not batch.coarse:
                samples = counts if self._activity.ndim else counts.amax()
                self._activity.lerp_((samples / len(rows)).to(self._activity.dtype), MOMENTUM)
        total = self._total(means) if values.ndim or used is not None else values
        if batch is not self._outer:
            total, means = batch.checked(total), batch.checked(means)
        if self._outer is not None:
            self._result = Result(total, means, counts)
        elif self.learning and not torch.compiler.is_compiling():
            self._calls += 1
            if self._calls == self.patience:  # this waits for the device, but only once in a run
                self._warn_if_idle()
        return total

    def evaluate(self, batch: Batch) -> Result:
        """Call this loss on a batch that has been read, so that its hooks and `forward` run."""
        self._outer = batch
        try:
            total, own = self(*batch.passed), self._result
        finally:
            self._outer = self._result = None
        if own is not None and total is own.total:
            return own
        if total.numel() != 1:
            raise ValueError(
                f"A base or a term must return a scalar, but one gave the shape "
                f"{tuple(total.shape)}. Build it with reduction='mean'."
            )
        total = to_float32(total).reshape(())
        if own is None or len(own.means) == 1:
            return Result(total, total[None], torch.ones_like(total[None], dtype=torch.long))
        # A hook or a subclass changed the scalar, so each value changes in proportion.
        scale = total / torch.where(own.total == 0, 1.0, own.total)
        return Result(total, own.means * scale, own.counts)

    def coarse(
        self,
        logits: Tensor,
        labels: Tensor,
        finest: Sequence[int],
        spacing: Spacing | None = None,
        weight_map: Any = None,
    ) -> Tensor:
        """For `DeepSupervision`: the loss of an output that is coarser than the size `finest`."""
        batch = self.read(logits, labels, spacing=spacing, weight_map=weight_map, finest=finest)
        return batch.checked(self.evaluate(batch).total)

    def read(self, output: Tensor | TwoHeadedOutput, labels: Tensor, **options: Any) -> Batch:
        """Check a call's input, and follow it to its device. `options` are for the `Batch`."""
        logits = output.logits if isinstance(output, TwoHeadedOutput) else output
        require_logits(logits)
        self.move_to(logits)
        if self.spatial_dims not in (None, logits.ndim - 2):
            raise ValueError(
                f"The shape model is {self.spatial_dims}D, so logits must be (B, C, *S) with "
                f"{self.spatial_dims} spatial axes, but have the shape {tuple(logits.shape)}. "
                "For outputs stacked by depth, wrap the loss in DeepSupervision."
            )
        if options.get("spacing") is None:
            options["spacing"] = self.default_spacing()
        own = {"ignore_index": self.ignore_index, "sigmoid": self.sigmoid, "reach": self.reach}
        batch = Batch(output, labels, record=self._fault, **{**own, **options})
        if batch.raw.numel():
            batch.planned = self.request(batch)
        return batch

    def hold(self, model: Models | Organs) -> Organs:
        """For a constructor: keep shape models, and tie the checkpoints to them if they are new."""
        self.organs = organs = model if isinstance(model, Organs) else Organs(model)
        self.spatial_dims = organs.dims
        if (steps := self.spacing) is not None:
            spacing_tuple(steps[0] if isinstance(steps[0], tuple) else steps, organs.dims)
        if organs is not model:
            self.model_signature = ModelSignature(organs.models)
        return organs

    def default_spacing(self) -> Spacing | None:
        """The spacing of a call that gives none."""
        if self.spacing is None and self.organs is not None:
            return self.organs.spacing()
        return self.spacing

    def idle(self, batch: Batch) -> Measured:
        """Zeros that do not count. They stay in the graph, or DDP would wait for a gradient."""
        outputs = [batch.raw] if batch.sdm is None else [batch.raw, batch.sdm]
        zero = torch.stack([output[:0].sum(dtype=batch.dtype) for output in outputs]).sum()
        return Measured(zero.expand(1, len(self.names)), zero.bool())

    def without_head(self, batch: Batch) -> Measured:
        """For a term that needs a predicted SDM: plain logits are normal only in validation."""
        if self.learning and not batch.coarse:
            raise ValueError(
                f"{type(self).__name__} needs a predicted SDM, but the network gave plain logits. "
                "Wrap it in WithDistanceHead, or return a TwoHeadedOutput."
            )
        return self.idle(batch)

    def check(self) -> None:
        """Raise the `ValueError` behind a NaN result, and warn once of terms that seldom act.

        Needed only on an accelerator or under `torch.compile`; otherwise bad input raises at once.
        It waits for the device, so call it once an epoch, or on seeing a NaN.
        """
        super().check()
        self._warn_if_idle()

    @property
    def learning(self) -> bool:
        """Whether this call trains. Only then does any state move."""
        return self.training and torch.is_grad_enabled()

    def extra_repr(self) -> str:
        """The models, and the options that were set."""
        models = f"model={self.organs}" if hasattr(self, "model_signature") else ""
        return ", ".join(filter(None, [models, super().extra_repr()]))

    def _batch(self, output: Any, labels: Tensor, spacing: Any, weight_map: Any) -> Batch:
        """A term shares the composite's batch, unless it was given other input or options."""
        if weight_map is not None and not self.takes_weight_map:
            raise ValueError(
                f"{type(self).__name__} has no use for a weight_map. Only the amplified losses "
                "take one, alone or in a composite."
            )
        outer = self._outer
        if outer is None:
            return self.read(output, labels, spacing=spacing, weight_map=weight_map)
        ignore_index = outer.ignore_index if self.ignore_index == -100 else self.ignore_index
        same_input = output is outer.passed[0] and labels is outer.passed[1]
        same_options = spacing is None and weight_map is None and ignore_index == outer.ignore_index
        if same_input and same_options:
            return outer
        return self.read(
            output if outer.sdm is None else TwoHeadedOutput(output, outer.sdm),
            labels,
            spacing=outer.given_spacing if spacing is None else spacing,
            weight_map=outer.weight_map if weight_map is None else weight_map,
            finest=outer.finest if outer.coarse else None,
            ignore_index=ignore_index,
            sigmoid=outer.sigmoid,
        )

    def _measure(self, batch: Batch) -> Measured:
        """`compute`, of any batch, and checked."""
        if batch.raw.numel() == 0:
            return self.idle(batch)
        with autocast_off(batch.raw.device):
            measured = self.compute(batch)
        measured = Measured(measured) if isinstance(measured, Tensor) else measured
        shape, rows, count = measured.values.shape, len(batch.raw), len(self.names)
        if shape not in ((rows, count), (1, count)) and (len(shape) or count > 1):
            raise ValueError(
                f"{type(self).__name__}.compute must give a scalar, or a value for each sample and "
                f"each of its names, {(rows, count)}, but gave the shape {tuple(shape)}."
            )
        return measured

    def _total(self, means: Tensor) -> Tensor:
        """What a call returns."""
        return self.combine(means)

    def _warn_if_idle(self) -> None:
        notes = []
        for term in self.modules():
            if not isinstance(term, SegmentationLoss) or term._warned:
                continue
            seldom = (term._activity < _SELDOM).expand(len(term.names)).tolist()
            labels = {name.rpartition("/")[0] for name in compress(term.names, seldom)}
            if labels:
                term._warned = True
                whose = f" of label {', '.join(sorted(labels))}" if any(labels) else ""
                notes.append(
                    f"{type(term).__name__} has used almost no sample{whose}. {term.advice}"
                )
        if notes:
            warnings.warn(" ".join(dict.fromkeys(notes)), stacklevel=2)


def advance_ramp(steps: Tensor, length: int, learning: bool) -> Tensor | float:
    """Count a training call in `steps`, and return how far a ramp of `length` calls has risen."""
    if learning:
        steps.add_(1)
    return snapshot((steps / length).clamp(max=1)) if length else 1.0


def read_norm(norm: Norm) -> Norm:
    """Refuse an unknown norm."""
    if norm not in ("l1", "l2"):
        raise ValueError(f"norm must be 'l1' or 'l2', but is {norm!r}.")
    return norm


def magnitude(difference: Tensor, norm: Norm) -> Tensor:
    """The absolute value or the square."""
    return difference.abs() if norm == "l1" else difference.square()


def read_reach(reach: float | None, of_models: Sequence[float] = ()) -> float:
    """A term's `reach`: as given, or else the mean of its models', or else the default."""
    if reach is not None and not 0 < reach < math.inf:
        raise ValueError(f"reach must be a positive finite length, but is {reach}.")
    return float(reach or statistics.fmean(of_models or [DEFAULT_REACH]))
