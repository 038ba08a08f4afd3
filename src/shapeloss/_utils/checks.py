"""Checks on values that never stall an accelerator.

On the CPU a failed check raises at once. Elsewhere, and under `torch.compile`, it turns the result
into NaN and leaves a record from which `check()` raises the same error later.
"""

from enum import IntEnum

import torch
from torch import Tensor

from shapeloss._utils.tensors import as_integers, is_readable


class Problem(IntEnum):
    """What can be wrong with a value. Zero, in a record, means that nothing was."""

    LABEL = 1
    PROBABILITY = 2
    WEIGHT = 3
    SPACING = 4
    UNITS = 5
    MEMBERSHIP = 6
    NEGATIVE_TERM = 7
    MASK_AS_SDM = 8
    OVERLAP = 9
    FRACTION = 10
    INVERTED_SDM = 11


_MESSAGES = {
    Problem.LABEL: (
        "The target holds the label {value:g}, but the logits allow only 0 to {limit:g}. "
        "Remap the labels, or pass ignore_index={value:g} to leave those voxels out."
    ),
    Problem.PROBABILITY: (
        "A target shaped like the logits holds probabilities in [0, 1], but this one holds "
        "{value:g}. Rescale it, or name the value of unlabelled voxels in ignore_index. "
        "To regress other values, use AugmentedTargetLoss."
    ),
    Problem.FRACTION: (
        "The target holds {value:g}, which is no label. Resample labels by nearest neighbours. "
        "For soft targets, as from MixUp, pass probabilities shaped like the logits."
    ),
    Problem.INVERTED_SDM: (
        "The target's distance maps are negative in every corner and positive in between. "
        "They must be negative inside the organ, so flip their sign."
    ),
    Problem.OVERLAP: (
        "The target's channels add up to {value:g} at a voxel, which no softmax can give. "
        "For regions that overlap, pass sigmoid=True."
    ),
    Problem.WEIGHT: "Weights must be finite and not negative, but one is {value:g}.",
    Problem.MEMBERSHIP: (
        "Expected a mask or probabilities, from 0 to 1, but found {value:g}. Pick one label with "
        "`labels == k`, turn logits into probabilities, or give several classes as integers."
    ),
    Problem.NEGATIVE_TERM: (
        "Terms must not be negative, or their weights run away, but one is {value:g}. "
        "Shift it, as in 1 - Dice for -Dice."
    ),
    Problem.MASK_AS_SDM: (
        "A distance map looks like a mask, not like distances, which are negative inside. "
        "Pass signed_distance(mask, spacing=...). Beside logits, pass labels as integers, or "
        "build the loss with sigmoid=True."
    ),
    Problem.SPACING: "spacing must be positive and finite, but holds {value:g}.",
    Problem.UNITS: (
        "At a spacing of {value:g} the organ is absurdly large or small for a shape model whose "
        "radius is {limit:g}. Give spacing in the units of the fit (millimetres, not metres?)."
    ),
}


def error_for(problem: Problem, value: float, limit: float = 0.0) -> ValueError:
    """The error that describes `problem`."""
    return ValueError(_MESSAGES[problem].format(value=value, limit=limit))


def deferred_check(
    ok: Tensor, problem: Problem, values: Tensor, record: Tensor | None = None, limit: float = 0.0
) -> Tensor | float:
    """Demand that `ok` holds everywhere. Multiply the input by the result: 1, or NaN if it fails.

    Args:
        ok: Booleans.
        problem: What it means if one is false.
        values: Of the same shape, to name an offender.
        record: Three floats (problem, value, limit) that remember a failure for `check()`.
        limit: For the message.
    """
    if ok.numel() == 0:
        return 1.0
    if is_readable(ok):
        if not ok.all():
            raise error_for(problem, values[~ok][0].item(), limit)
        return 1.0
    passed, place = as_integers(ok.flatten()).min(0)
    if record is not None:
        failed, offender = passed == 0, values.detach().flatten().gather(0, place[None])[0]
        record[0].masked_fill_(failed, int(problem))
        record[1].copy_(torch.where(failed, offender, record[1]))
        record[2].masked_fill_(failed, limit)
    return passed / passed
