"""Masks of any size, reduced one by one to small distance maps that batch together."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.spacing import spacing_tuple
from shapeloss._utils.tensors import strip_metadata
from shapeloss.distance import distance_map
from shapeloss.geometry.moments import Moments, measure_moments
from shapeloss.geometry.pose import rotated_by
from shapeloss.geometry.sampling import Grid, resample_distances

MAX_MASKS = 4000
# Aligned maps level off at this share of the organ's radius.
TRUNCATION = 0.3
_SIDES = {2: 160, 3: 48}
_BATCH = 32


class TrainingShapes(NamedTuple):
    """Each organ's bounding box, with a margin, on a grid of one common shape.

    Attributes:
        sdm: `(N, 1, *S)`.
        spacing: Of `sdm`, `(N, D)`.
        centre: Where each box's centre lies in its image, `(N, D)`.
        moments: Of each mask, about that centre.
        source_spacing: Of each mask.
    """

    sdm: Tensor
    spacing: Tensor
    centre: Tensor
    moments: Moments
    source_spacing: list[tuple[float, ...]]

    def batches(self) -> Iterator[tuple[slice, Tensor, Tensor, Moments]]:
        """Rows, maps, spacing and moments, a few at a time so that memory stays bounded."""
        for start in range(0, len(self.sdm), _BATCH):
            rows = slice(start, start + _BATCH)
            yield (
                rows,
                self.sdm[rows],
                self.spacing[rows],
                Moments(*(m[rows] for m in self.moments)),
            )


def collect_shapes(
    masks: Iterable[Any], spacing: Any, names: Sequence[str] | None, device: torch.device
) -> TrainingShapes:
    """Read `masks` once, holding no more than one at a time."""
    per_mask = _is_per_mask(spacing)
    reduced = []
    steps: list[tuple[float, ...]] = []
    for index, mask in enumerate(masks):
        name = f"Mask {index}" if names is None or index >= len(names) else f"Mask {names[index]}"
        check_count(index + 1)
        inside = _read_mask(mask, name)
        if steps and inside.ndim != len(steps[0]):
            raise ValueError(f"{name} is {inside.ndim}D, but the first mask is {len(steps[0])}D.")
        own = _own_spacing(spacing, index, name) if per_mask else spacing
        try:
            steps.append(spacing_tuple(own, inside.ndim))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        reduced.append(_reduce(inside, steps[-1], name, device))
    if len(reduced) < 2:
        raise ValueError(f"A shape model needs at least 2 masks, but got {len(reduced)}.")
    if per_mask and len(spacing) != len(reduced):
        raise ValueError(f"There are {len(spacing)} spacings for {len(reduced)} masks.")
    sdm, box_spacing, centre, *moments = (torch.cat(part) for part in zip(*reduced, strict=True))
    return TrainingShapes(sdm, box_spacing, centre, Moments(*moments), steps)


def check_count(count: int) -> None:
    """Refuse more masks than fit in memory."""
    if count > MAX_MASKS:
        raise ValueError(f"A fit takes at most {MAX_MASKS} masks. Pass a random subset.")


def _is_per_mask(spacing: Any) -> bool:
    rows = spacing.tolist() if isinstance(spacing, np.ndarray | Tensor) else spacing
    return isinstance(rows, Sequence) and any(row is None or np.ndim(row) > 0 for row in rows)


def _own_spacing(spacings: Sequence[Any], index: int, name: str) -> Any:
    if index >= len(spacings):
        raise ValueError(f"There are more masks than the {len(spacings)} spacings given.")
    if spacings[index] is None and any(row is not None for row in spacings):
        raise ValueError(f"{name} has no spacing, but others do. Give it one in the same units.")
    return spacings[index]


def _read_mask(mask: Any, name: str) -> Tensor:
    if isinstance(mask, str | os.PathLike):
        raise ValueError(f"{name} is a path. Read it with shapeloss.io.read_mask first.")
    values: Any = strip_metadata(mask).detach() if isinstance(mask, Tensor) else np.asarray(mask)
    while values.ndim > 2 and values.shape[0] == 1:  # a channel axis
        values = values[0]
    if values.ndim not in (2, 3):
        raise ValueError(
            f"{name} has the shape {tuple(values.shape)}. Pass 2D or 3D masks, one organ in each."
        )
    if (values != values).any():  # a test for NaN that arrays and tensors share
        raise ValueError(f"{name} holds NaN. Replace it by 0 if it stands for background.")
    if isinstance(values, Tensor):
        return values if values.dtype == torch.bool else values > 0.5
    return torch.from_numpy(np.ascontiguousarray(values > (0.5 if values.dtype.kind == "f" else 0)))


def _reduce(
    inside: Tensor, steps: tuple[float, ...], name: str, device: torch.device
) -> tuple[Tensor, ...]:
    box = _bounding_box(inside, name)
    crop = inside[box][None, None].to(device)
    spacing = torch.tensor([steps], device=device)
    moments = measure_moments(crop.float(), spacing)
    # Room for the truncation, after the changes of scale that registration and training make.
    margin = 1.5 * TRUNCATION * moments.radius.item()
    padding = [int(margin / step) + 1 for step in steps]
    padded = F.pad(crop, list(itertools.chain(*([pad, pad] for pad in reversed(padding)))))
    sdm = distance_map(padded, spacing, margin)

    side = _SIDES[inside.ndim]
    extent = (torch.tensor([padded.shape[2:]], device=device) - 1) * spacing
    grid = Grid((side,) * inside.ndim, extent / (side - 1))
    unmoved = rotated_by(torch.eye(inside.ndim, device=device)[None])
    middle = [(part.start + part.stop - n) / 2 for part, n in zip(box, inside.shape, strict=True)]
    centre = torch.tensor([middle], device=device) * spacing
    return resample_distances(sdm, spacing, unmoved, grid), extent / (side - 1), centre, *moments


def _bounding_box(inside: Tensor, name: str) -> tuple[slice, ...]:
    box: list[slice] = []
    for axis in range(inside.ndim):
        others = [other for other in range(inside.ndim) if other != axis]
        occupied = inside[tuple(box)].view(torch.uint8).amax(others).nonzero()
        if len(occupied) == 0:
            raise ValueError(f"{name} is empty. Leave it out, or check which label is the organ.")
        box.append(slice(int(occupied[0]), int(occupied[-1]) + 1))
    return tuple(box)
