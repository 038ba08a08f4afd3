"""3D Slicer's segmentations: named segments, spread over layers so that they may overlap."""

import re
from collections.abc import Mapping
from colorsys import hsv_to_rgb
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeloss.inputs.labels import labels_in
from shapeloss.io.labels import fitting_type
from shapeloss.io.stored import Stored

_SLICER_FIELD = re.compile(r"Segment(ation|\d+)_")
_HUE_STEP = 0.618  # the golden ratio keeps the colours of near labels apart


class Segment(NamedTuple):
    """The voxels that hold `value` in the layer `layer`. Read with the others, they get `label`."""

    name: str
    layer: int
    value: int
    label: int


def list_segments(stored: Stored) -> list[Segment]:
    """The segments that the header names. Any other file has none."""
    found: list[tuple[str, int, int]] = []
    while (prefix := f"Segment{len(found)}_") + "Name" in stored.fields:
        name = stored.fields[prefix + "Name"]
        layer = int(stored.fields.get(prefix + "Layer", len(found)))
        if not 0 <= layer < len(stored.layers):
            raise ValueError(f"its segment {name!r} lies in a layer that the file lacks.")
        found.append((name, layer, int(stored.fields.get(prefix + "LabelValue", 1))))
    # Each layer counts its values anew, so two segments may share one.
    distinct = len({value for *_, value in found}) == len(found)
    return [Segment(*parts, parts[2] if distinct else n) for n, parts in enumerate(found, 1)]


def choose_segments(stored: Stored, name: str | None) -> list[Segment]:
    """Those of one name, all as label 1; or else all that have to be merged from several layers."""
    segments = list_segments(stored)
    if name is None:
        return segments if len(stored.layers) > 1 else []
    chosen = [segment._replace(label=1) for segment in segments if segment.name == name]
    if not chosen:
        raise ValueError(f"it has no segment {name!r}. Its named segments: {_names(segments)}.")
    return chosen


def merge_segments(stored: Stored, segments: list[Segment]) -> np.ndarray:
    """The segments as one label map."""
    labels = np.zeros(stored.layers.shape[1:], np.int32)
    for segment in segments:
        mask = stored.layers[segment.layer] == segment.value
        if not np.isin(labels[mask], (0, segment.label)).all():
            raise ValueError(f"its segments overlap. Choose one segment of {_names(segments)}.")
        labels[mask] = segment.label
    return labels


def spread_segments(stored: Stored, segments: list[Segment], labels: np.ndarray) -> np.ndarray:
    """The inverse of `merge_segments`. The file's other segments keep all their voxels."""
    if unknown := set(np.unique(labels).tolist()) - {0, *(segment.label for segment in segments)}:
        raise ValueError(f"none of the segments {_names(segments)} has the label {min(unknown)}.")
    layers, changed = stored.layers.copy(), labels != merge_segments(stored, segments)
    for segment in segments:
        layer = layers[segment.layer]
        layer[changed & (layer == segment.value)] = 0
    for segment in segments:
        layer = layers[segment.layer]
        layer[changed & (labels == segment.label) & (layer == 0)] = segment.value
    return layers


def add_segments(stored: Stored, labels: np.ndarray) -> Stored:
    """A Slicer file, emptied, with a segment for each label that lacks one: it would not show."""
    if stored.with_fields is None or not any(map(_SLICER_FIELD.match, stored.fields)):
        return stored
    segments = list_segments(stored)
    lacking = sorted(set(labels_in(labels)) - {segment.label for segment in segments})
    if not lacking:
        return stored
    # With its label as its value, each segment reads back under the same number.
    entries: list[dict[str, object]] = [{"Layer": s.layer, "LabelValue": s.label} for s in segments]
    for label in lacking:
        name = f"Label_{label}"
        while name in stored.fields.values():
            name += "_"
        colour = " ".join(f"{part:.2f}" for part in hsv_to_rgb(label * _HUE_STEP % 1, 0.6, 0.9))
        named = {"ID": name, "Name": name, "Color": colour}
        entries.append({**named, "Layer": 0, "LabelValue": label, "Extent": "0 -1 0 -1 0 -1"})
    fields = {f"Segment{n}_{k}": str(v) for n, each in enumerate(entries) for k, v in each.items()}
    highest = max([*lacking, *(segment.label for segment in segments)])
    kind = fitting_type(np.array([highest]), stored.layers.dtype)
    return replace(stored.with_fields(fields), layers=np.zeros(stored.layers.shape, kind))


def renumbered(ours: Mapping[str, int], theirs: Mapping[str, int]) -> list[str]:
    """The segments to which two files give different labels. Slicer counts as they are drawn."""
    return [name for name, label in ours.items() if theirs.get(name, label) != label]


def _names(segments: list[Segment]) -> str:
    return ", ".join(repr(segment.name) for segment in segments) or "none"
