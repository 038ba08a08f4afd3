"""Whether a tensor holds labels, probabilities or logits.

Its shape cannot tell `(B, *S)` from `(C, *S)`, and MONAI keeps labels as floats, so the values do.
"""

import torch
from torch import Tensor

from shapeloss._utils.tensors import strip_metadata, to_float32

# How far from 1 the sum of probabilities may be, as after half precision or an interpolation.
_SUM_TOLERANCE = 0.02
# Probabilities span most of 0 to 1. The logits of an untrained network may lie there, but do not.
_LEAST_RANGE = 0.9
# The only negative labels are those of ignored voxels.
_IGNORED = (-1, -100)


def holds_label_maps(prediction: Tensor, dims: int) -> bool:
    """Whether a prediction is label maps, and not class scores."""
    stacked = _is_stack(prediction, dims)
    if not prediction.is_floating_point():
        if stacked and _shares_one_sum(prediction):
            raise ValueError(
                "The prediction looks like the one-hot channels (C, *S) of one case. Take their "
                "argmax, or pass them as floats. Give a batch of masks the shape (B, 1, *S)."
            )
        return True
    values = to_float32(prediction)
    if not stacked:
        return (values.ndim == dims or values.shape[-dims - 1] == 1) and _are_labels(values)
    # Label maps share some background, whereas at each voxel some channel must win.
    if values.ne(0).any(0).all() or not _are_labels(values):
        return False
    if values.amin() == 0 and values.amax() == 1:
        raise ValueError(
            "The prediction is a stack of floats 0 and 1, which may be masks or the channels of "
            "one case. Give a batch of masks the shape (B, 1, *S), or add the background's channel."
        )
    return True


def holds_probabilities(scores: Tensor) -> bool:
    """Whether the scores `(C, *S)` of one case are probabilities, and not logits."""
    lowest, highest = scores.aminmax()
    if not 0 <= lowest <= highest <= 1 + _SUM_TOLERANCE or lowest == highest:
        return False
    if len(scores) > 1 and scores.sum(0).sub_(1).abs_().amax() > _SUM_TOLERANCE:
        if highest - lowest < _LEAST_RANGE:
            return False
        raise ValueError(
            "The prediction holds values from 0 to 1 whose channels do not sum to 1. Pass logits, "
            "softmax probabilities with the background's, or integer labels. Refine sigmoid "
            "channels one at a time."
        )
    return True


def refuse_scores(mask: Tensor, dims: int, *, soft: bool) -> None:
    """Refuse class scores as label maps. In one channel, they do as a `soft` mask."""
    stacked = _is_stack(mask, dims)
    if mask.numel() == 0 or (soft and not stacked):
        return
    scores = stacked and _shares_one_sum(mask)
    if mask.is_floating_point() and not scores:
        values = to_float32(mask).nan_to_num()
        scores = values.amin().round().item() < 0 and not _are_labels(values.round())
        scores |= stacked and values.amax().item() > 1 + _SUM_TOLERANCE and not _are_labels(values)
    if scores:
        raise ValueError(
            "mask must hold labels, but looks like logits, probabilities or one-hot channels. Take "
            "the argmax over the channels, or logits > 0 for one channel. If these are labels, "
            "pass them as integers of shape (B, 1, *S)."
        )


def _is_stack(values: Tensor, dims: int) -> bool:
    return values.ndim == dims + 1 and len(values) > 1


def _are_labels(values: Tensor) -> bool:
    lowest = values.amin().item()
    ignoring = lowest in _IGNORED and bool((values == 0).any())
    return (lowest >= 0 or ignoring) and torch.equal(values, values.round())


def _shares_one_sum(stack: Tensor) -> bool:
    """Whether different layers add up to the same at every voxel, as one-hot channels do."""
    stack = strip_metadata(stack)
    lowest, highest = sum(layer.float() for layer in stack).aminmax()  # type: ignore[union-attr]
    even = lowest > 0 and highest <= (1 + 2 * _SUM_TOLERANCE) * lowest
    return bool(even) and not torch.equal(stack[0], stack[1])
