"""From the distance maps of several structures to one consistent anatomy."""

import itertools

import torch
from torch import Tensor

from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary

# The widest space between two neighbours that is an error of the linear model, in
# truncations: the least that leaves no gap in the echo masks of the validation patients.
_WIDEST_GAP = 0.4


def reconcile(sdm: Tensor, summary: FitSummary, truncation: float) -> Tensor:
    """Make the maps `(B, C, *S)` of a linear model agree as those of a label map do.

    Structures that share no label do not overlap, and one whose labels another holds lies inside
    it. Neighbours that usually touch share out any narrow space between them.
    """
    if sdm.shape[1] == 1:
        return sdm
    assert summary.structures is not None
    sets, given = [set(labels) for labels in summary.structures], sdm.unbind(1)
    gap = _WIDEST_GAP * truncation
    pairs = list(itertools.permutations(range(len(sets)), 2))
    apart = [(own, other) for own, other in pairs if not sets[own] & sets[other]]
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
