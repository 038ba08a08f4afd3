"""The model's vote on a prediction."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shapeloss._utils.tensors import count_voxels
from shapeloss.geometry.sampling import per_sample

DEFAULT_STRENGTH = 9.0
# The vote reaches its full strength this far from the match's surface, in truncations.
_RAMP = 0.7
# Shares of the prediction that must lie near the match, and of the match that it must cover.
_LEAST_EXPLAINED, _LEAST_COVERED = 0.65, 0.25


def vote(odds: Tensor, match: Tensor, strength: float) -> Tensor:
    """What to add to the log-odds `(B, 1, *S)`, given the map of `match_shape`.

    It is zero where the prediction is no single organ: nothing, a speck, or two of them.
    """
    opinion = (match / -_RAMP).clamp(-1, 1)
    change = strength * opinion if strength < math.inf else DEFAULT_STRENGTH * opinion - odds
    predicted, expected = odds > 0, match < 0
    explained = count_voxels(predicted & (match < _RAMP)) > _LEAST_EXPLAINED * count_voxels(
        predicted
    )
    covered = count_voxels(predicted & expected) > _LEAST_COVERED * count_voxels(expected)
    return torch.where(per_sample(explained & covered, change), change, 0.0)


def shift_odds(logits: Tensor, classes: Sequence[int], change: Tensor) -> Tensor:
    """Add `change` to the log-odds of `classes`, keeping the odds within and without them."""
    if logits.shape[1] == 1:
        return logits + change
    channels = enumerate(logits.split(1, dim=1))
    return torch.cat([c + change if index in classes else c for index, c in channels], 1)
