"""From the distance maps of several structures to one consistent anatomy."""

import itertools

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.sampling import per_sample
from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary

# The widest space between two neighbours that is an error of the linear model, in
# truncations: the least that leaves no gap in the echo masks of the validation patients.
_WIDEST_GAP = 0.4
# The same for the space that a wall fills between two others, as the heart's septum does. It must
# stay under 1, where the maps level off.
_WIDEST_WALL = 0.8


def reconcile(sdm: Tensor, summary: FitSummary, truncation: float) -> Tensor:
    """Make the maps `(B, C, *S)` of a linear model agree as those of a label map do.

    Structures that share no label do not overlap, and one whose labels another holds lies inside
    it. Neighbours that usually touch share out any narrow space between them.
    """
    if sdm.shape[1] == 1:
        return sdm
    assert summary.structures is not None
    sets, given = [set(labels) for labels in summary.structures], list(sdm.unbind(1))
    gap = _WIDEST_GAP * truncation
    pairs = list(itertools.permutations(range(len(sets)), 2))
    apart = [(own, other) for own, other in pairs if not sets[own] & sets[other]]
    # Averaging wipes out a thin wall wherever its place varies, but not the structures beside it.
    for wall, first, second in _walls_between(summary, apart):
        # The maps of a small organ level off before the truncation.
        level = per_sample(given[first].detach().flatten(1).amax(1), given[first])
        space = given[first] + given[second] - _WIDEST_WALL * level.clamp(max=truncation)
        between = torch.maximum(space, -torch.minimum(given[first], given[second]))
        given[wall] = torch.where(between < 0, torch.minimum(given[wall], between), given[wall])
    maps = list(given)
    for own, other in apart:
        if other in summary.neighbours[own]:
            maps[own] = torch.minimum(maps[own], given[own] + given[other].clamp(min=0) - gap)
    for own, other in apart:
        # Of two equal claims, the first structure's wins.
        halfway = (given[own] - given[other]) / 2 + (1e-6 if own > other else -1e-6) * gap
        maps[own] = torch.maximum(maps[own], halfway)
    for own, other in pairs:
        if sets[own] < sets[other]:
            maps[other] = torch.minimum(maps[other], maps[own])
    return torch.stack(maps, 1)


def _walls_between(summary: FitSummary, apart: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Each structure with a hole, and two of its neighbours that do not usually touch."""
    return [
        (wall, first, second)
        for wall, beside in enumerate(summary.neighbours)
        for first, second in itertools.combinations(beside, 2)
        if np.median(summary.holes[:, wall]) >= 1
        and second not in summary.neighbours[first]
        and {(wall, first), (wall, second), (first, second)} <= set(apart)
    ]


def paint_labels(sdm: Tensor, structures: Structures | None) -> Tensor:
    """The label map `(B, *S)` of reconciled maps `(B, C, *S)`.

    A structure of several labels is painted in the lowest one that no smaller structure holds.
    """
    structures = structures or ((1,),)
    labels = torch.zeros_like(sdm[:, 0], dtype=torch.long)
    for index in sorted(range(len(structures)), key=lambda index: -len(structures[index])):
        own = set(structures[index])
        free = own.difference(*(other for other in structures if set(other) < own))
        labels = labels.masked_fill(sdm[:, index] < 0, min(free or own))
    return labels
