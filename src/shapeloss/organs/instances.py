"""Splitting a label map into its organs, such as the two kidneys."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.components import (
    Box,
    Pieces,
    bounding_box,
    box_centre,
    box_margins,
    find_pieces,
    grow_box,
    nest_box,
)
from shapeloss.geometry.moments import UNIT_BALL
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.exposure import is_cut
from shapeloss.shape_model.frame import TRUNCATION
from shapeloss.shape_model.structures import Structures

# A piece with this share of the largest one's volume is an organ too, as the other kidney is. Far
# from it, the second share is enough: a kidney may have an eighth of a tumour kidney's volume.
_LEAST_SHARE, _LEAST_SHARE_APART = 0.25, 0.05
# A small piece within this many radii of an organ is a part of it.
NEAR = 0.5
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


def split_instances(
    labels: np.ndarray,
    structures: Structures | None,
    spacing: Sequence[float],
    ignored: Sequence[int] = (),
    *,
    most: int | None = None,
) -> list[Instance]:
    """The organs in one 2D or 3D label map, largest first.

    Each sizeable piece that holds the first structure is an organ. The other structures, and small
    pieces nearby, join the nearest organ. Specks far from any belong to none.

    Args:
        labels: Integers or booleans.
        structures: The labels of each; `None` for one structure of all positive labels.
        spacing: One length for each axis.
        ignored: Labels that mark padding, or voxels that may be organ or not.
        most: Split into no more organs than this. With 1, the organ is all that there is.

    Examples:
        >>> labels = np.zeros((8, 20), int)
        >>> labels[2:6, 2:7], labels[2:6, 7], labels[1:4, 14:] = 1, 2, 1
        >>> organs = split_instances(labels, ((1,), (2,)), (1, 1))
        >>> [(organ.masks.sum((1, 2)).tolist(), organ.cut) for organ in organs]
        [([20, 4], False), ([18, 0], True)]
    """
    if structures is None:
        union = labels > 0
        for label in ignored:
            if label > 0:
                union &= labels != label
    else:
        union = select_labels(labels, set().union(*structures))
    region = bounding_box(union)
    if region is None:
        return []
    values, union = labels[region], union[region]
    masks = union[None]
    if structures is not None:
        masks = np.stack([select_labels(values, chosen) for chosen in structures])
    pieces = find_pieces(union)
    organs = []
    for group in _group(pieces, np.stack([pieces.count(mask) for mask in masks]), spacing, most):
        box = pieces.box(group)
        own = masks[:, *box] & pieces.mask(group, box)
        organs.append(take_instance(own, nest_box(box, region), labels, spacing, ignored))
    return organs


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
    margin = _MARGIN * _radius(volume, len(steps))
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


def _radius(volume: float, dims: int) -> float:
    """The radius of the disc or ball of this volume."""
    return (volume / UNIT_BALL[dims]) ** (1 / dims)


def _group(
    pieces: Pieces, held: np.ndarray, spacing: Sequence[float], most: int | None
) -> list[np.ndarray]:
    """The pieces of each organ, given the voxels `(C, P)` that each holds of each structure."""
    if most == 1:
        return [np.arange(len(pieces.sizes))]
    shares = held / held.max(1, keepdims=True).clip(min=1)
    first = shares[held.any(1).argmax()]
    seeds: list[int] = []
    near = np.zeros(len(first), bool)
    for piece in np.argsort(-first, kind="stable").tolist():
        if first[piece] < _LEAST_SHARE_APART or len(seeds) == most:
            break
        if first[piece] >= _LEAST_SHARE or not near[piece]:
            seeds.append(piece)
            radius = _radius(pieces.sizes[piece] * np.prod(spacing), len(spacing))
            near |= pieces.gaps(piece, spacing) <= NEAR * radius
    centres = pieces.corners.mean(1) * spacing
    nearest = np.linalg.norm(centres[:, None] - centres[seeds], axis=2).argmin(1)
    nearest[seeds] = range(len(seeds))  # a ring and its core share their centre
    kept = near | (shares.max(0) >= _LEAST_SHARE_APART)
    return [np.flatnonzero(kept & (nearest == organ)) for organ in range(len(seeds))]


def _are_cut(
    masks: np.ndarray, hidden: np.ndarray, spacing: Sequence[float], *, at_border: bool
) -> list[bool]:
    contact = np.zeros_like(masks)
    if hidden.any():
        contact = np.stack([scipy.ndimage.binary_dilation(mask) & hidden for mask in masks])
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
