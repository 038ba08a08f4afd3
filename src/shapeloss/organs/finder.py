"""Sorting the pieces of a label map into its organs, such as the two kidneys, and stray parts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shapeloss.geometry.components import (
    NEGLIGIBLE_SHARE,
    Box,
    Pieces,
    bounding_box,
    find_pieces,
    grow_box,
    nest_box,
)
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.instance import Instance, radius_of, take_instance
from shapeloss.organs.measures import resembles
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.structures import Structures, unite

SPECK_SHARE, SMALL_SHARE, LARGE_SHARE = 0.02, 0.05, 0.2
"""Of an organ's volume. A piece may be an organ from the first if one is missing, from the second
if it looks like one, as an atrophic kidney of 7% does, and from the third in any case."""
PAIR_VOLUME = 1.4
"""In typical organs: between one large organ that has broken in two, and a pair of small ones."""
NEAR = 0.5
"""A piece within this many radii of an organ may be a part of it."""


class Found(NamedTuple):
    """The `organs`, largest first, and the `strays` among the `pieces` in the box `region`."""

    organs: list[Instance]
    pieces: Pieces
    strays: np.ndarray
    region: Box


def find_organs(
    labels: np.ndarray,
    structures: Structures | None,
    spacing: Sequence[float],
    ignored: Sequence[int] = (),
    *,
    most: int | None = None,
    model: FittedModel | None = None,
) -> Found:
    """The organs in one 2D or 3D label map.

    Each piece that holds enough of the first structure is an organ: `LARGE_SHARE` near another,
    and `SMALL_SHARE` far from any. Pieces nearby, and the other structures, join the nearest organ.

    A prediction may break an organ apart, or add blobs to it. So with a `model`, two pieces side by
    side must also exceed `PAIR_VOLUME`, and a far one under `LARGE_SHARE` must be expected or look
    like the organ. The losses apply the same shares on the device.

    Args:
        labels: Integers or booleans.
        structures: The labels of each; `None` for one structure of all positive labels.
        spacing: One length for each axis.
        ignored: Labels that mark padding, or voxels that may be organ or not.
        most: Split into no more organs than this. With 1, the organ is all that there is.
        model: The judge of a prediction.

    Examples:
        >>> labels = np.zeros((8, 20), int)
        >>> labels[2:6, 2:7], labels[2:6, 7], labels[1:4, 14:] = 1, 2, 1
        >>> organs = find_organs(labels, ((1,), (2,)), (1, 1)).organs
        >>> [(organ.masks.sum((1, 2)).tolist(), organ.cut) for organ in organs]
        [([20, 4], False), ([18, 0], True)]
    """
    if structures is None:
        union = (labels > 0) & ~select_labels(labels, [label for label in ignored if label > 0])
    else:
        union = select_labels(labels, unite(structures))
    region = grow_box(bounding_box(union) or (slice(0, 0),) * labels.ndim, 1, labels.shape)
    values, pieces = labels[region], find_pieces(union[region])
    masks = (
        np.stack([select_labels(values, s) for s in structures])
        if structures
        else union[region][None]
    )

    def take(group: np.ndarray) -> Instance:
        box = pieces.box(group)
        own = masks[:, *box] & pieces.mask(group, box)
        return take_instance(own, nest_box(box, region), labels, spacing, ignored)

    owners = np.zeros(len(pieces.sizes), int)
    if len(owners) > 1 and most != 1:
        held = np.stack([pieces.count(mask) for mask in masks])
        shares = held / held.max(1, keepdims=True).clip(min=1)
        if model is None or structures is None:
            essential = shares.max(0) >= SMALL_SHARE
        else:  # as a tumour that lies apart from its kidney is
            essential = holds_most_of_a_label(pieces, values, unite(structures))

        def is_alike(piece: int) -> bool:
            return model is None or resembles(model, take(np.array([piece])), labels.shape, spacing)

        first = shares[held.any(1).argmax()]
        owners = _assign(pieces, first, essential, spacing, most, model, is_alike)
    groups = [np.flatnonzero(owners == organ) for organ in range(owners.max(initial=-1) + 1)]
    return Found(list(map(take, groups)), pieces, np.flatnonzero(owners < 0), region)


def holds_most_of_a_label(pieces: Pieces, labels: np.ndarray, among: Sequence[int]) -> np.ndarray:
    """Booleans `(P,)` that mark such pieces."""
    counts = np.stack([pieces.count(labels == label) for label in among])
    return (2 * counts > counts.sum(1, keepdims=True)).any(0)


def _assign(
    pieces: Pieces,
    shares: np.ndarray,
    essential: np.ndarray,
    spacing: Sequence[float],
    most: int | None,
    model: FittedModel | None,
    is_alike: Callable[[int], bool],
) -> np.ndarray:
    """The organ `(P,)` of each piece, or -1. `shares` are those of the first structure."""
    volumes, least_pair, expected = pieces.sizes * np.prod(spacing), 0.0, 0
    if model is not None:
        least_pair, expected = PAIR_VOLUME * model.frame.volume, model.instances
        # The largest piece may be half an organ, or one with a huge tumour.
        eligible = (shares > 0) | (volumes == volumes.max())
        shares = eligible * volumes / min(model.frame.volume, volumes.sum())
    seeds: list[int] = []
    hosts = np.full(len(shares), -1)  # the seed that each piece lies near
    for piece in np.argsort(-shares, kind="stable").tolist():
        share, host = shares[piece], hosts[piece]
        if host >= 0:
            apart = share >= LARGE_SHARE and volumes[piece] + volumes[host] > least_pair
        else:
            least = SPECK_SHARE if len(seeds) < expected else LARGE_SHARE
            apart = share >= least or (share >= SMALL_SHARE and is_alike(piece))
        if not seeds or (apart and len(seeds) != most):
            seeds.append(host := piece)
        if host >= 0 and volumes[piece] >= NEGLIGIBLE_SHARE * volumes[host]:
            # A gap of one voxel is near, however thick the slices are.
            widest = max(NEAR * radius_of(volumes[host], len(spacing)), math.hypot(*spacing))
            near = pieces.gaps(piece, spacing) <= widest
            hosts[near & (hosts < 0)] = host
    centres = pieces.corners.mean(1) * spacing
    nearest = np.linalg.norm(centres[:, None] - centres[seeds], axis=2).argmin(1)
    nearest[seeds] = range(len(seeds))  # a ring and its core share their centre
    return np.where((hosts >= 0) | essential, nearest, -1)
