"""3D Slicer's segmentations: named segments, spread over layers so that they may overlap."""

from typing import NamedTuple

import numpy as np

from shapeloss.io.volumes import Volume


class _Segment(NamedTuple):
    name: str
    layer: int
    label: int

    def mask(self, volume: Volume) -> np.ndarray:
        if not 0 <= self.layer < len(volume.layers):
            raise ValueError(f"its segment {self.name!r} lies in a layer that the file lacks.")
        return volume.layers[self.layer] == self.label


def select_segments(volume: Volume, name: str | None) -> np.ndarray:
    """One segment as a mask, or all of them as labels."""
    segments = _list_segments(volume.header)
    names = ", ".join(repr(segment.name) for segment in segments) or "none"
    if name is not None:
        chosen = [segment.mask(volume) for segment in segments if segment.name == name]
        if not chosen:
            raise ValueError(f"it has no segment {name!r}. Its named segments: {names}.")
        return np.logical_or.reduce(chosen)
    if not segments or len(volume.layers) == 1:
        return volume.only_layer()

    # Each layer counts its labels anew, so two segments may share one.
    distinct = len({segment.label for segment in segments}) == len(segments)
    labels = np.zeros(volume.layers.shape[1:], dtype=np.int32)
    for number, segment in enumerate(segments, start=1):
        mask = segment.mask(volume)
        if labels[mask].any():
            raise ValueError(f"its segments overlap. Choose one as segment, from {names}.")
        labels[mask] = segment.label if distinct else number
    return labels


def _list_segments(header: dict[str, str]) -> list[_Segment]:
    segments: list[_Segment] = []
    while (prefix := f"Segment{len(segments)}_") + "Name" in header:
        layer = int(header.get(prefix + "Layer", len(segments)))
        label = int(header.get(prefix + "LabelValue", 1))
        segments.append(_Segment(header[prefix + "Name"], layer, label))
    return segments
