"""One organ of a label map, in a crop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.components import (
    Box,
    box_centre,
    box_margins,
    dilate,
    grow_box,
)
from shapeloss.geometry.moments import UNIT_BALL
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.exposure import is_cut
from shapeloss.shape_model.frame import TRUNCATION

# The most that an end slice of a whole organ holds, as a share of its largest slice. Round ends
# reach a half on coarse grids.
_WIDEST_END = 0.7
# Room for the truncation, in radii, after the changes of scale that finding a pose makes.
_MARGIN = 1.5 * TRUNCATION


class Instance(NamedTuple):
    """One organ of a label map, with all its structures.

    Attributes:
        masks: Booleans `(C, *crop)`, one channel for each structure.
        box: Where the crop lies in the label map. It is the organ's bounding box.
        cut: Whether the image's border or ignored voxels hide part of its largest structure.
        exposed: Whether they hide part of any structure.
    """

    masks: np.ndarray
    box: Box
    cut: bool
    exposed: bool


def take_instance(
    masks: np.ndarray,
    box: Box,
    labels: np.ndarray,
    spacing: Sequence[float],
    ignored: Sequence[int] = (),
) -> Instance:
    """The organ whose structures are `masks`, within `box` of a label map."""
    # One voxel more, so that the crop's side meets the organ only at the image's border.
    around = grow_box(box, 1, labels.shape)
    wide = np.pad(masks, [(0, 0), *box_margins(box, around)])
    hidden = select_labels(labels[around], ignored)
    cut = _are_cut(wide, hidden, spacing, at_border=not _is_tight_crop(labels))
    largest = np.argmax([np.count_nonzero(mask) for mask in masks])
    return Instance(masks, box, cut[largest], any(cut))


def distance_maps(
    organ: Instance,
    shape: Sequence[int],
    steps: Sequence[float],
    device: torch.device | str = "cpu",
) -> tuple[Tensor, Tensor, Tensor]:
    """The maps `(1, C, *crop)` around an organ, their spacing, and their centre in the image."""
    volume = np.count_nonzero(organ.masks.any(0)) * math.prod(steps)
    margin = _MARGIN * radius_of(volume, len(steps))
    padding = np.array([[int(margin / step) + 1] * 2 for step in steps])
    if organ.exposed:
        # As in `encode`, the image's border is no surface: a structure that meets it goes on, and
        # closes as far beyond it as it is deep there.
        ends = zip(organ.box, shape, strict=True)
        padding *= [[part.start > 0, part.stop < size] for part, size in ends]
    centre = (box_centre(organ.box, shape) + (padding[:, 1] - padding[:, 0]) / 2) * steps
    spacing, centre = torch.tensor(
        np.array([[steps], [centre]]), dtype=torch.float32, device=device
    )
    padded = torch.from_numpy(np.pad(organ.masks, [(0, 0), *padding])).to(device)
    return distance_map(padded[None], spacing, margin), spacing, centre


def radius_of(volume: float, dims: int) -> float:
    """The radius of the disc or ball of this volume."""
    return (volume / UNIT_BALL[dims]) ** (1 / dims)


def _are_cut(
    masks: np.ndarray, hidden: np.ndarray, spacing: Sequence[float], *, at_border: bool
) -> list[bool]:
    contact = np.zeros_like(masks)
    if hidden.any():
        contact = np.stack([dilate(mask) & hidden for mask in masks])
    if not at_border:
        padding = [(0, 0)] + [(1, 1)] * hidden.ndim
        masks, contact = np.pad(masks, padding), np.pad(contact, padding)
    steps = torch.tensor([spacing], dtype=torch.float32).expand(len(masks), -1)
    inside, touched = (torch.from_numpy(part)[:, None] for part in (masks, contact))
    return is_cut(inside, steps, hidden_contact=touched).tolist()


def _is_tight_crop(labels: np.ndarray) -> bool:
    """Organs cropped to their bounding box touch every side, but taper towards each."""
    stacks = [np.moveaxis(labels, axis, 0) for axis in range(labels.ndim)]
    if not all((stack[end] > 0).any() for stack in stacks for end in (0, -1)):
        return False
    areas = [(stack > 0).sum(tuple(range(1, labels.ndim))) for stack in stacks]
    return all(max(area[0], area[-1]) < _WIDEST_END * area.max() for area in areas)
