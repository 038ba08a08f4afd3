"""One call's input: checked once, and with whatever its terms compute alike."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, gate
from shapeloss._utils.logits import log_odds, read_logits
from shapeloss._utils.spacing import Spacing, finest_step, read_spacing
from shapeloss._utils.tensors import is_readable, join, per_channel, to_float32
from shapeloss.distance import distance_map
from shapeloss.losses.softmax_odds import one_against_rest
from shapeloss.losses.targets import read_target

Structures: TypeAlias = tuple[tuple[int, ...], ...]
"""One tuple of labels for each of `K` structures. A structure is the union of its labels."""

Shared = TypeVar("Shared")

# Stands in for a logit of -inf, whose product with a target of 0 would be NaN.
_LOWEST_LOGIT = -1e30


class TwoHeadedOutput(NamedTuple):
    """What a network with two heads gives a loss.

    Attributes:
        logits: The network's usual output: `(B, C, *S)`, or several depths for `DeepSupervision`.
        sdm: Signed distances in physical units, `(B, one per structure, *S)`.
    """

    logits: Any
    sdm: Tensor


class Batch:
    """What a term measures. Its tensors are shared with other terms, so never change one in place.

    Attributes:
        logits: `(B, C, *S)`, in float32 at least.
        sdm: The second head's maps, or `None`.
        valid: Booleans `(B, 1, *S)`, false where the target is ignored; `None` if known to be true.
        classes: Each foreground class as a structure: `((1,), (2,), ...)`.
        sigmoid: Whether each channel is a class of its own. Channel 0 is then class 1.
        passed: The logits and the labels as the caller passed them.
    """

    def __init__(
        self,
        output: Tensor | TwoHeadedOutput,
        labels: Tensor,
        *,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
        reach: float = 0.0,
        zoom: Sequence[float] | None = None,
        record: Tensor | None = None,
    ) -> None:
        passed, sdm = output if isinstance(output, TwoHeadedOutput) else (output, None)
        self.passed, self.logits = (passed, labels), _finite_below(read_logits(passed))
        self.sdm = None if sdm is None else to_float32(sdm).to(self.logits.dtype)
        channels = self.logits.shape[1]
        self.sigmoid = sigmoid or channels == 1
        self.classes: Structures = tuple((label,) for label in range(1, channels + self.sigmoid))
        self.by_position, self._zoom = False, zoom
        self._spacing, self._reach, self._record = spacing, reach, record
        self._shared: dict[Hashable, Any] = {}
        self._passed: Tensor | None = None
        self.target = read_target(labels, self.logits, ignore_index, self.sigmoid, self.require)
        self.valid = self.target.valid

    @property
    def spacing(self) -> Tensor:
        """`(B, D)`."""
        return self.share("spacing", self._read_spacing)

    @property
    def seen(self) -> Tensor | None:
        """Whether `(B, 1)` each sample has a voxel that is not ignored; `None` if all do."""
        valid = self.valid
        return None if valid is None else self.share("seen", lambda: valid.flatten(2).any(2))

    def log_odds(self, structures: Structures) -> Tensor:
        """The predicted log-odds `(B, K, *S)` of each structure against all else."""
        return self.share(("log_odds", structures), lambda: self._log_odds(structures))

    def probabilities(self, structures: Structures, *, masked: bool = True) -> Tensor:
        """The predicted probabilities `(B, K, *S)`; if `masked`, 0 where the target is ignored."""
        values = self.share(("sigmoid", structures), lambda: self.log_odds(structures).sigmoid())
        return self.share(("masked", structures), lambda: self.mask(values)) if masked else values

    def membership(self, structures: Structures) -> Tensor:
        """The target `(B, K, *S)`: booleans, or floats if it was given as probabilities."""
        values = self.target.values
        if values.is_floating_point():
            by_class = values if self.sigmoid else values[:, 1:]
            unite: Any = torch.amax if self.sigmoid else torch.sum
        else:
            by_class, unite = self.share("one_hot", self._one_hot), torch.any
        return self.share(
            ("membership", structures), lambda: self._gather("target", by_class, structures, unite)
        )

    def truth(self, structures: Structures) -> Tensor:
        """The target `(B, K, *S)` as floats from 0 to 1; 0 where it is ignored."""
        return self.share(
            ("truth", structures), lambda: self.membership(structures).to(self.logits.dtype)
        )

    def inside(self, structures: Structures) -> Tensor:
        """The target as booleans `(B, K, *S)`."""
        member = self.membership(structures)
        return member > 0.5 if member.is_floating_point() else member

    def errors(self, structures: Structures) -> Tensor:
        """The probabilities minus the truth."""
        return self.share(
            ("errors", structures),
            lambda: self.probabilities(structures) - self.truth(structures).detach(),
        )

    def distances(self, structures: Structures, reach: float = math.inf) -> Tensor:
        """The target's SDMs `(B, K, *S)`, exact at least up to `reach`. Ignored is outside."""
        reach = max(reach, self._reach)
        return self.share(
            ("distances", structures, reach), lambda: self._distances(structures, reach)
        )

    def distances_of(self, masks: Tensor, reach: float = math.inf) -> Tensor:
        """The SDMs of any booleans `(B, K, *S)`, truncated at `reach`."""
        truncate = None if reach == math.inf else reach
        sdm = distance_map(masks, self.spacing, truncate, finest_step(self._spacing))
        return sdm.to(self.logits.dtype)

    def take_distances(self, sdm: Tensor) -> None:
        """Use `sdm` as the target's maps: one for each structure, whatever its labels are."""
        self._reach, self.by_position = math.inf, True
        self._shared["maps", math.inf] = {c: sdm[:, c[0] - 1 : c[0]] for c in self.classes}

    def predicted_distances(self, count: int) -> Tensor:
        """The second head's maps, which must be one for each of `count` structures."""
        expected = (len(self.logits), count, *self.logits.shape[2:])
        if self.sdm is None or self.sdm.shape != expected:
            raise ValueError(
                f"The predicted SDM must have one channel per structure, {expected}, but has the "
                f"shape {None if self.sdm is None else tuple(self.sdm.shape)}."
            )
        return self.sdm

    def mask(self, values: Tensor) -> Tensor:
        """`values` `(B, K, *S)`, with 0 where the target is ignored."""
        return values if self.valid is None else values * self.valid

    def mean(self, values: Tensor) -> Tensor:
        """The mean `(B, 1)` over the structures and the voxels that are not ignored."""
        if self.valid is None:
            return values.flatten(1).mean(1, keepdim=True)
        voxels = self.valid.flatten(2).sum(2).clamp(min=1)
        return self.mask(values).flatten(1).sum(1, keepdim=True) / (voxels * values.shape[1])

    def share(self, key: Hashable, compute: Callable[[], Shared]) -> Shared:
        """What `compute` returns, computed for the first term that asks under this `key`."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def require(self, ok: Tensor, problem: Problem, values: Tensor, limit: float = 0.0) -> None:
        """Demand that `ok` holds everywhere; `values`, of the same shape, names an offender."""
        self._note(gate(ok, problem, values, self._record, limit))

    def checked(self, result: Tensor) -> Tensor:
        """`result`, or NaN if the input was bad and that could not be raised at once."""
        return result if self._passed is None else result * self._passed

    def _note(self, passed: Tensor | float) -> None:
        if isinstance(passed, Tensor):
            self._passed = passed if self._passed is None else self._passed * passed

    def _read_spacing(self) -> Tensor:
        steps = read_spacing(self._spacing, self.logits, self._record)
        if hasattr(self._spacing, "shape") and not is_readable(steps):
            self._note(0 * steps.sum() + 1)
        return steps if self._zoom is None else steps * read_spacing(self._zoom, self.logits)

    def _distances(self, structures: Structures, reach: float) -> Tensor:
        """Terms may group the structures differently, and still each map is made once."""
        known: dict[tuple[int, ...], Tensor] = self.share(("maps", reach), lambda: {})
        if missing := tuple(labels for labels in structures if labels not in known):
            maps = self.distances_of(self.inside(missing), reach)
            for index, labels in enumerate(missing):
                known[labels] = maps[:, index : index + 1]
            if missing == structures:
                return maps
        return join([known[labels] for labels in structures])

    def _log_odds(self, structures: Structures) -> Tensor:
        if self.sigmoid:
            return self._gather("logits", self.logits, structures, torch.amax)
        if len(self.classes) > 1 and all([len(labels) == 1 for labels in structures]):
            by_class = self.share("one_against_rest", lambda: one_against_rest(self.logits))
            return self._gather("odds", by_class, structures, torch.amax)
        if len(structures) == 1:
            return log_odds(self.logits, structures[0])
        return join([self.log_odds((labels,)) for labels in structures])

    def _one_hot(self) -> Tensor:
        labels = self.target.values
        classes = torch.arange(1, len(self.classes) + 1, dtype=labels.dtype, device=labels.device)
        return labels == per_channel(classes, labels)

    def _gather(
        self, name: str, by_class: Tensor, structures: Structures, unite: Callable[..., Tensor]
    ) -> Tensor:
        """From one channel per foreground class to one per structure."""
        if structures == self.classes:
            return by_class
        # One split for all, since each has a whole volume of gradients.
        channels = self.share(("channels", name), lambda: by_class.split(1, dim=1))
        parts = [join([channels[label - 1] for label in labels]) for labels in structures]
        return join(
            [part if part.shape[1] == 1 else unite(part, 1, keepdim=True) for part in parts]
        )


def _finite_below(logits: Tensor) -> Tensor:
    if logits.numel() == 0 or (is_readable(logits) and logits.detach().amin() >= _LOWEST_LOGIT):
        return logits
    return logits.clamp(min=_LOWEST_LOGIT)
