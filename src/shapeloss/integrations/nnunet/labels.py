"""A data set's labels and regions, and nnU-Net's targets in the form that the losses take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

Labels = tuple[int, ...]

PADDING = -1  # nnU-Net's label for what lies outside the scan
_IGNORED = -100


@dataclass(frozen=True)
class Labelling:
    """What a data set's labels mean.

    Attributes:
        foreground: All labels but the background and the ignore label.
        regions: The labels behind each sigmoid channel; empty for a softmax.
        ignore_label: With regions, the target's channel after theirs marks it.
    """

    foreground: Labels
    regions: tuple[Labels, ...] = ()
    ignore_label: int | None = None

    @classmethod
    def of(cls, manager: Any) -> Self:
        """From nnU-Net's `LabelManager`."""
        regions = manager.foreground_regions if manager.has_regions else ()
        foreground = _as_labels(manager.foreground_labels)
        return cls(foreground, tuple(map(_as_labels, regions)), manager.ignore_label)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which a loss takes what `read` gives."""
        if self.regions or self.ignore_label is None:
            return {"sigmoid": bool(self.regions), "ignore_index": _IGNORED}
        return {"sigmoid": False, "ignore_index": self.ignore_label}

    def structures(self, asked: Sequence[int | Sequence[int]] | None) -> list[Labels]:
        """Those that were `asked` for, or else each region or label."""
        regions, known = list(self.regions), list(self.foreground)
        if asked is None:
            return regions or [(label,) for label in known]
        chosen = list(dict.fromkeys(map(_as_labels, asked)))
        if regions and not set(chosen) <= set(regions):
            raise ValueError(f"structures must be among the regions {regions}, but are {chosen}.")
        if not all(labels and set(labels) <= set(known) for labels in chosen):
            raise ValueError(f"structures must be made of the labels {known}, but are {chosen}.")
        return chosen

    def classes(self, structure: Labels) -> Labels:
        """The network's classes that make up a structure."""
        return (self.regions.index(structure) + 1,) if self.regions else structure

    def read(self, target: Tensor) -> Tensor:
        """One of nnU-Net's targets, for the library's losses."""
        if not self.regions:
            return target[:, :1]
        count = len(self.regions)
        masks = target[:, :count].float()
        if self.ignore_label is None:
            return masks
        return masks.masked_fill(target[:, count, None].bool(), _IGNORED)

    def restore(self, labels: Tensor) -> Tensor:
        """The reverse of `read`."""
        if not self.regions or self.ignore_label is None:
            return labels
        return torch.cat([labels == 1, labels[:, :1] == _IGNORED], 1)

    def padding(self, target: Tensor) -> Tensor | None:
        """The last channel, if `KeepPadding` has appended it."""
        own = len(self.regions) + (self.ignore_label is not None) if self.regions else 1
        return target[:, own:].bool() if target.shape[1] > own else None


def name_of(structure: Labels) -> str:
    """Such as `"1+2"`."""
    return "+".join(map(str, structure))


def _as_labels(structure: int | Sequence[int]) -> Labels:
    return tuple(sorted({int(label) for label in np.atleast_1d(structure)}))
