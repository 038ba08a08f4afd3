"""One call's input: checked once, and with whatever its terms compute alike."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.logits import log_odds, one_against_rest, require_logits
from shapeloss._utils.spacing import Spacing, finest_step, read_spacing
from shapeloss._utils.tensors import (
    indices,
    is_readable,
    join,
    per_channel,
    strip_metadata,
    to_float32,
)
from shapeloss.distance import distance_map
from shapeloss.losses._target import read_target
from shapeloss.shape_model.structures import Structures
from shapeloss.sums import Inputs, Sums, voxel_sums
from shapeloss.sums.inputs import LARGEST_LOGIT

Shared = TypeVar("Shared")


class TwoHeadedOutput(NamedTuple):
    """What a network with two heads gives a loss.

    Attributes:
        logits: The network's usual output: `(B, C, *S)`, or several depths for `DeepSupervision`.
        sdm: Signed distances in physical units, `(B, one per structure, *S)`.
    """

    logits: Any
    sdm: Tensor


class Request(NamedTuple):
    """What a term needs of the pass over the logits; see `sums.Inputs`. `None` suits any value."""

    smoothing: float | None = None
    weight: Tensor | None = None
    squared: bool = False
    moments: bool = False
    channels: tuple[int, ...] = ()  # those whose probabilities to keep


def merge_requests(first: Request, second: Request) -> Request:
    """One pass for both, as far as that goes. Where they conflict, it serves the first."""
    weighted = second if first.weight is None else first
    return Request(
        second.smoothing if first.smoothing is None else first.smoothing,
        weighted.weight,
        weighted.squared,
        first.moments or second.moments,
        tuple(sorted({*first.channels, *second.channels})),
    )


def _serves(planned: Request, wanted: Request) -> bool:
    same_weight = wanted.weight is planned.weight and wanted.squared == planned.squared
    return (
        (wanted.smoothing is None or wanted.smoothing == (planned.smoothing or 0))
        and (wanted.weight is None or same_weight)
        and (planned.moments or not wanted.moments)
        and all([channel in planned.channels for channel in wanted.channels])
    )


class Batch:
    """What a term measures. Its tensors are shared with other terms, so never change one in place.

    A structure is a tuple of labels, and stands for their union. Methods take `K` of them.

    Attributes:
        raw: The logits `(B, C, *S)` in the type that the network gave.
        dtype: The type to compute in: float32 at least.
        sdm: The second head's maps, or `None`.
        valid: Booleans `(B, 1, *S)`, false where the target is ignored; with a sigmoid, one channel
            for each region. `None` if known to be all true.
        classes: Each foreground class as a structure: `((1,), (2,), ...)`.
        sigmoid: Whether each channel is a class of its own. Channel 0 is then class 1.
        passed: The logits and the labels as the caller passed them.
        weight_map: The call's, if it gave one.
        coarse: Whether `DeepSupervision` made this of a further output. No state may move then.
        finest: The size of the finest output, to which `spacing` and `weight_map` refer.
    """

    def __init__(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor | None,
        *,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
        reach: float = 0.0,
        weight_map: Any = None,
        finest: Sequence[int] | None = None,
        record: Tensor | None = None,
    ) -> None:
        logits, sdm = output if isinstance(output, TwoHeadedOutput) else (output, None)
        require_logits(logits)
        self.passed, self.raw = (logits, labels), strip_metadata(logits)
        self.dtype = torch.promote_types(logits.dtype, torch.float32)
        self.sdm = None if sdm is None else to_float32(sdm).to(self.dtype)
        self.sigmoid = sigmoid or logits.shape[1] == 1
        self.classes: Structures = tuple((n,) for n in range(1, logits.shape[1] + self.sigmoid))
        self.ignore_index, self.weight_map, self.given_spacing = ignore_index, weight_map, spacing
        self.coarse, self.finest = finest is not None, tuple(finest or logits.shape[2:])
        self.planned = Request()
        self._reach, self._record = reach, record
        self._shared: dict[Hashable, Any] = {}
        self._verdict: Tensor | None = None
        self.target = read_target(labels, self.raw, ignore_index, self.sigmoid, self.require)
        self.valid = self.target.valid

    @property
    def logits(self) -> Tensor:
        """`(B, C, *S)`, in `dtype` and finite. Unlike `sums`, this costs a copy."""
        return self.share("logits", lambda: to_float32(self.raw).clamp(min=-LARGEST_LOGIT))

    @property
    def spacing(self) -> Tensor:
        """`(B, D)`."""
        return self.share("spacing", self._read_spacing)

    @property
    def voxels(self) -> Tensor:
        """How many voxels count: `(B, 1)`, or one column for each channel of `valid`."""
        return self.share("voxels", self._count_voxels)

    @property
    def seen(self) -> Tensor | None:
        """Whether `(B, 1)` each sample has a voxel that is not ignored; `None` if all do."""
        if self.valid is None:
            return None
        return self.share("seen", lambda: self.voxels.any(1, keepdim=True))

    def inputs(self, request: Request) -> Inputs:
        """What a pass over this batch takes."""
        return Inputs(
            self.raw,
            self.target.values,
            self.valid,
            request.weight,
            self.sigmoid,
            float(request.smoothing or 0),
            request.squared,
            request.moments,
            self._slots(request.channels) if request.channels else None,
            len(request.channels),
        )

    def sums(self, request: Request) -> Sums:
        """The sums over the voxels. All terms whose requests went into `planned` share one pass."""
        if _serves(self.planned, request):
            return self.share("sums", lambda: voxel_sums(self.inputs(self.planned)))
        return voxel_sums(self.inputs(request))

    def kept_probabilities(self, channels: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The pass's masked probabilities of at least these channels, and where each lies."""
        request = Request(channels=channels)
        kept = self.planned.channels if _serves(self.planned, request) else channels
        return self.sums(request).probabilities, self._slots(kept)

    def log_odds(self, structures: Structures) -> Tensor:
        """The predicted log-odds `(B, K, *S)` of each structure against all else."""
        return self.share(("log_odds", structures), lambda: self._log_odds(structures))

    def probabilities(self, structures: Structures, *, masked: bool = True) -> Tensor:
        """The predicted probabilities `(B, K, *S)`; if `masked`, 0 where the target is ignored."""
        values = self.share(("probabilities", structures), lambda: self._probabilities(structures))
        return self.mask(values, structures) if masked else values

    def membership(self, structures: Structures) -> Tensor:
        """The target `(B, K, *S)`: booleans, or floats if it was given as probabilities."""
        return self.share(("membership", structures), lambda: self._membership(structures))

    def truth(self, structures: Structures) -> Tensor:
        """The target `(B, K, *S)` as floats from 0 to 1; 0 where it is ignored."""
        return self.membership(structures).to(self.dtype)

    def inside(self, structures: Structures) -> Tensor:
        """The target as booleans `(B, K, *S)`."""
        member = self.membership(structures)
        return member > 0.5 if member.is_floating_point() else member

    def known(self, structures: Structures) -> Tensor | None:
        """`valid`, with one channel or one for each structure."""
        if self.valid is None or self.valid.shape[1] == 1:
            return self.valid
        return self._gather(self.valid, structures, torch.amin)

    def errors(self, structures: Structures) -> Tensor:
        """The probabilities minus the truth."""
        return self.probabilities(structures) - self.truth(structures).detach()

    def distances(self, structures: Structures, reach: float = math.inf) -> Tensor:
        """The target's SDMs `(B, K, *S)`, exact at least up to `reach`; see `distances_of`."""
        reach = max(reach, self._reach)
        return self.share(
            ("distances", structures, reach),
            lambda: self.distances_of(self.inside(structures), reach, self.known(structures)),
        )

    def distances_of(
        self,
        masks: Tensor,
        reach: float = math.inf,
        known: Tensor | None = None,
        spacing: Tensor | None = None,
    ) -> Tensor:
        """The SDMs of any booleans `(N, K, ...)`, truncated at `reach`.

        Args:
            masks: False wherever `known` is.
            reach: A length.
            known: Distances are only to these voxels, so the edge of the rest is no surface.
            spacing: `(N, D)` and no finer than the batch's, if the masks are on another grid.
        """
        spacing = self.spacing if spacing is None else spacing
        both = masks if known is None else torch.cat([masks, masks | ~known], 1)
        truncate = None if reach == math.inf else reach
        sdm = distance_map(both, spacing, truncate, finest_step(self.given_spacing))
        if known is not None:
            sdm = torch.where(masks, sdm[:, masks.shape[1] :], sdm[:, : masks.shape[1]])
        return sdm.to(self.dtype)

    def predicted_distances(self, count: int) -> Tensor:
        """The second head's maps, which must be one for each of `count` structures."""
        expected = (len(self.raw), count, *self.raw.shape[2:])
        if self.sdm is None or self.sdm.shape != expected:
            raise ValueError(
                f"The predicted SDM must have one channel per structure, {expected}, but has the "
                f"shape {None if self.sdm is None else tuple(self.sdm.shape)}."
            )
        return self.sdm

    def mask(self, values: Tensor, structures: Structures | None = None) -> Tensor:
        """`values` `(B, K, *S)`, with 0 where ignored.

        Regions may be ignored one by one. Values of neither the classes nor the `structures` count
        only where all regions are labelled.
        """
        known = self._known_for(values, structures)
        return values if known is None else values * known

    def mean(self, values: Tensor, structures: Structures | None = None) -> Tensor:
        """The mean `(B, 1)` of all that `mask` leaves."""
        known = self._known_for(values, structures)
        if known is None:
            return values.flatten(1).mean(1, keepdim=True)
        voxels = self.voxels if known is self.valid else known.flatten(2).sum(2)
        counts = voxels.sum(1, keepdim=True) * (values.shape[1] // known.shape[1])
        return (values * known).flatten(1).sum(1, keepdim=True) / counts.clamp(min=1)

    def share(self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        """What `compute` returns, computed for the first term that asks under this `key`."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def require(self, ok: Tensor, problem: Problem, values: Tensor, limit: float = 0.0) -> None:
        """Demand that `ok` holds everywhere; `values`, of the same shape, names an offender."""
        self._note(deferred_check(ok, problem, values, self._record, limit))

    def checked(self, result: Tensor) -> Tensor:
        """`result`, or NaN if the input was bad and that could not be raised at once."""
        return result if self._verdict is None else result * self._verdict

    def _note(self, passed: Tensor | float) -> None:
        if isinstance(passed, Tensor):
            self._verdict = passed if self._verdict is None else self._verdict * passed

    def _read_spacing(self) -> Tensor:
        steps = read_spacing(self.given_spacing, self.raw, self._record)
        if hasattr(self.given_spacing, "shape") and not is_readable(steps):
            self._note(0 * steps.sum() + 1)
        if not self.coarse:
            return steps
        zoom = [fine / size for fine, size in zip(self.finest, self.raw.shape[2:], strict=True)]
        return steps * read_spacing(zoom, self.raw)

    def _known_for(self, values: Tensor, structures: Structures | None) -> Tensor | None:
        by_class = values.shape[1] == len(self.classes)
        everything = (tuple(range(1, len(self.classes) + 1)),)
        return self.known(structures or (self.classes if by_class else everything))

    def _slots(self, channels: tuple[int, ...]) -> Tensor:
        slots = [channels.index(n) if n in channels else -1 for n in range(self.raw.shape[1])]
        return self.share(("slots", channels), lambda: indices(slots, self.raw.device))

    def _count_voxels(self) -> Tensor:
        if self.valid is not None:
            return self.valid.flatten(2).sum(2, dtype=torch.int32).to(self.dtype)
        return self.raw.new_full((len(self.raw), 1), self.raw[0, 0].numel(), dtype=self.dtype)

    def _log_odds(self, structures: Structures) -> Tensor:
        if self.sigmoid:
            return self._gather(self.logits, structures, torch.amax)
        if len(structures) > 1 and all([len(labels) == 1 for labels in structures]):
            return self._gather(one_against_rest(self.logits)[:, 1:], structures, torch.amax)
        return join([log_odds(self.logits, labels) for labels in structures])

    def _probabilities(self, structures: Structures) -> Tensor:
        logits = to_float32(self.raw)
        if self.sigmoid:
            return self._gather(logits.sigmoid(), structures, torch.amax)
        if len(self.classes) == 1:  # half the work of a softmax
            return log_odds(logits, (1,)).sigmoid()
        return self._gather(logits.softmax(1)[:, 1:], structures, torch.sum)

    def _membership(self, structures: Structures) -> Tensor:
        values = self.target.values
        if not values.is_floating_point():
            labels = torch.arange(1, len(self.classes) + 1, device=values.device).to(values.dtype)
            return self._gather(values == per_channel(labels, values), structures, torch.amax)
        if self.sigmoid:
            return self._gather(values, structures, torch.amax)
        return self._gather(values[:, 1:], structures, torch.sum)

    def _gather(self, by_class: Tensor, structures: Structures, unite: Any) -> Tensor:
        """From one channel per foreground class to one per structure."""
        if structures == self.classes:
            return by_class
        channels = by_class.split(1, dim=1)  # one split, since each has a volume of gradients
        parts = [join([channels[label - 1] for label in labels]) for labels in structures]
        return join([p if p.shape[1] == 1 else unite(p, 1, keepdim=True) for p in parts])
