"""Which organs of the masks a model is fitted on, and what it records about them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from shapeloss._utils.errors import OptionError
from shapeloss.fit.label_maps import MaskStream, check_count
from shapeloss.fit.training_shapes import TrainingShapes, join_shapes, reduce_organ
from shapeloss.geometry.components import NEGLIGIBLE_SHARE, count_topology, dilate
from shapeloss.organs.finder import find_organs
from shapeloss.organs.instance import Instance
from shapeloss.shape_model.structures import Structures, name_structure

ABSENT, CUT, SPECK, FRAGMENT, HUGE = "empty", "cut", "a speck", "a fragment", "far too large"
# How many times narrower or wider than the median an organ may be. Fetal heads, which vary most
# among the organs that we know, stay within a factor of 3.
_NARROWEST, _WIDEST = 4.0, 8.0
# The least volume, as a share of the median, of an organ that has another beside it, and of one
# among more than usual. The second is above a half, so that it rejects an organ broken in two.
_LEAST_BESIDE, _LEAST_SURPLUS = 0.25, 0.67


class LeftOutWarning(UserWarning):
    """Some masks or files do not go into the fit."""


class TooFewOrgans(OptionError):
    """The masks hold too few whole organs for a model."""


class _Organ(NamedTuple):
    name: str
    source: int
    spacing: tuple[float, ...]
    cut: bool
    shape: TrainingShapes
    extent: np.ndarray
    volumes: np.ndarray
    topology: np.ndarray
    contacts: np.ndarray

    @property
    def volume(self) -> float:
        return self.shape.moments.volume.item()

    @property
    def position(self) -> np.ndarray:
        return (self.shape.centre + self.shape.moments.centroid)[0].cpu().numpy()


@dataclass
class Selection:
    """Reads a stream of label maps once, and keeps the whole organs as small distance maps."""

    structures: Structures | None
    ignored: tuple[int, ...]
    instances: int | None
    keep_cut: bool
    device: torch.device
    left_out: dict[str, str] = field(default_factory=dict)
    labels: set[int] = field(default_factory=set)

    def collect(self, masks: MaskStream) -> tuple[TrainingShapes, dict[str, Any]]:
        """Return the organs, and the fields of `FitSummary` that describe them."""
        found: list[_Organ] = []
        for source, (labels, spacing, name) in enumerate(masks):
            found += self._read(labels, spacing, name, source)
            check_count(len(found))
        found = self._drop_fragments(self._drop_odd_sizes(found))
        counts = Counter(organ.source for organ in found)
        instances = _usual_count(counts)
        if not self.keep_cut:
            self.left_out |= {organ.name: CUT for organ in found if organ.cut}
        rows = [row for row, organ in enumerate(found) if self.keep_cut or not organ.cut]
        kept = [found[row] for row in rows]
        self._check(kept)

        shared = np.allclose([organ.spacing for organ in kept], kept[0].spacing, rtol=1e-4, atol=0)
        pieces, holes = np.stack([organ.topology for organ in kept]).transpose(2, 0, 1)
        touching = np.mean([organ.contacts for organ in kept], 0) > 0.5
        return join_shapes([organ.shape for organ in kept]), {
            "spacing": kept[0].spacing if shared else None,
            "spacing_per_mask": masks.per_mask,
            "names": tuple(organ.name for organ in kept),
            "structures": self.structures,
            "labels": tuple(sorted(self.labels)),
            "instances": instances,
            "left_out": self.left_out,
            "sources": np.array([organ.source for organ in kept]),
            "sides": _number_sides(found, instances)[rows],
            "organ_counts": np.array(list(counts.values())),
            "extents": np.stack([organ.extent for organ in kept]),
            "volumes": np.stack([organ.volumes for organ in kept]),
            "pieces": pieces,
            "holes": holes,
            "neighbours": tuple(tuple(np.flatnonzero(row).tolist()) for row in touching),
        }

    def _read(
        self, labels: np.ndarray, spacing: tuple[float, ...], name: str, source: int
    ) -> list[_Organ]:
        split = find_organs(
            labels, self.structures, spacing, self.ignored, most=self.instances
        ).organs
        if not split:
            self.left_out[name] = ABSENT
        organs = []
        for number, instance in enumerate(split, 1):
            masks, union = instance.masks, np.asarray(instance.masks.any(0))
            self.labels.update(map(int, np.unique(labels[instance.box][union])))
            topology = [count_topology(mask, NEGLIGIBLE_SHARE) for mask in masks]
            topology += [count_topology(union, NEGLIGIBLE_SHARE)] if len(masks) > 1 else topology
            organ = _Organ(
                name if len(split) == 1 else f"{name} #{number}",
                source,
                spacing,
                instance.cut,
                reduce_organ(instance, labels.shape, spacing, self.device),
                np.multiply(labels.shape, spacing),
                masks.reshape(len(masks), -1).sum(1) * np.prod(spacing),
                np.array(topology),
                _contacts(instance),
            )
            organs.append(organ)
        return organs

    def _drop_odd_sizes(self, organs: list[_Organ]) -> list[_Organ]:
        if not organs:
            return organs
        dims = len(organs[0].spacing)
        widths = np.array([organ.volume for organ in organs]) ** (1 / dims)
        steps = np.array([np.prod(organ.spacing) for organ in organs]) ** (1 / dims)
        widths, steps = widths / _median(widths), steps / _median(steps)
        kept = []
        for organ, width, step in zip(organs, widths, steps, strict=True):
            if 1 / _NARROWEST <= width <= _WIDEST:
                kept.append(organ)
            elif not 1 / _WIDEST <= step <= _WIDEST:
                raise ValueError(
                    f"Mask {organ.name} is {width:.3g} times as wide as the typical one. "
                    "Check the units of its spacing, or leave it out."
                )
            else:
                self.left_out[organ.name] = SPECK if width < 1 else HUGE
        return kept

    def _drop_fragments(self, organs: list[_Organ]) -> list[_Organ]:
        if not organs:
            return organs
        typical = _median([organ.volume for organ in organs])
        counts = Counter(organ.source for organ in organs)
        usual, kept = _usual_count(counts), []
        # Where a sizeable piece is too many, an organ is broken, and any other may be its rest.
        broken = {
            organ.source
            for organ in organs
            if counts[organ.source] > usual
            and _LEAST_BESIDE <= organ.volume / typical < _LEAST_SURPLUS
        }
        for organ in organs:
            expected = counts[organ.source] == 1 or (organ.cut and counts[organ.source] <= usual)
            if organ.source not in broken and (expected or organ.volume >= _LEAST_BESIDE * typical):
                kept.append(organ)
            else:
                self.left_out[organ.name] = FRAGMENT
        return kept

    def _check(self, organs: list[_Organ]) -> None:
        if len(organs) < 2:
            cause = f"A shape model needs at least 2 masks, but got {len(organs)}."
            if self.left_out:
                cause += f" It left out {describe_left_out(self.left_out)}."
            if ABSENT in self.left_out.values():
                cause += " Check which labels are the organ."
            if CUT in self.left_out.values():
                advice = "To fit organs that the image's border cuts, pass"
                raise TooFewOrgans(f"{cause} {advice} ", "keep_cut", True, ".")
            raise TooFewOrgans(cause)
        present = np.any([organ.volumes for organ in organs], 0)
        for labels, found in zip(self.structures or (), present, strict=False):
            if not found:
                cause = f"No fitted mask holds {name_structure(labels)}."
                raise OptionError(f"{cause} Leave it out of ", "structures", after=".")


def describe_left_out(left_out: dict[str, str]) -> str:
    """Such as `"3 (2 cut, 1 empty)"`."""
    reasons = Counter(left_out.values()).most_common()
    return f"{len(left_out)} ({', '.join(f'{count} {reason}' for reason, count in reasons)})"


def _median(values: Any) -> float:
    """The upper of two middle values, since odd organs are mostly too small."""
    return float(np.quantile(values, 0.5, method="higher"))


def _usual_count(counts: Counter[int]) -> int:
    return int(np.quantile(list(counts.values()) or [1], 0.5, method="lower"))


def _contacts(instance: Instance) -> np.ndarray:
    masks = instance.masks
    if len(masks) == 1:
        return np.zeros((1, 1), bool)
    grown = [dilate(mask) for mask in masks]
    touching = np.array([[(wide & mask).any() for mask in masks] for wide in grown])
    return touching & ~np.eye(len(masks), dtype=bool)


def _number_sides(organs: list[_Organ], instances: int) -> np.ndarray:
    """Rank the organs of each complete image along one axis; others join the nearest rank."""
    positions = np.stack([organ.position for organ in organs])
    sources = np.array([organ.source for organ in organs])
    images = [np.flatnonzero(sources == source) for source in np.unique(sources)]
    complete = np.array([rows for rows in images if len(rows) == instances])
    if len(complete) == 0:
        return np.zeros(len(organs), int)
    axis = positions[complete].std(1).mean(0).argmax()
    ranked = np.take_along_axis(complete, positions[complete, axis].argsort(1), 1)
    sides = np.abs(positions[:, axis, None] - positions[ranked, axis].mean(0)).argmin(1)
    sides[ranked] = np.arange(instances)
    return sides
