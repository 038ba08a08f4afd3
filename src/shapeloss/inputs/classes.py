"""Which labels of an input are the structures of a model."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from shapeloss._utils.errors import OptionError
from shapeloss._utils.logits import read_structure
from shapeloss.shape_model.structures import Structures, read_structures
from shapeloss.shape_model.summary import FitSummary

Labels: TypeAlias = int | Sequence[int | Sequence[int]] | None
"""The argument `labels`: a label or several, or for a joint model such an entry per structure."""


def resolve_structures(
    summary: FitSummary,
    labels: Any,
    present: Sequence[int],
    *,
    masks: bool = False,
    strict: bool = False,
) -> Structures:
    """The one rule, for every loss and tool. The first of these holds:

    1. `labels` names them.
    2. Masks, one for each structure, are the structures in order.
    3. The model has `structures`.
    4. It was fitted on the union of several labels, and the input holds them all.
    5. All the input's labels together are the organ.

    Args:
        summary: The model's.
        labels: The caller's choice, or `None`.
        present: The positive labels that the input holds, or that its channels stand for.
        masks: Whether each of those is a mask of its own: booleans, a lone foreground class, or
            the channels of a sigmoid.
        strict: For a caller that rewrites labels. It refuses the last rule unless the labels are
            those of the fit or of one mask, since other organs would be lost.
    """
    count, fitted = len(summary.structures or [None]), summary.labels
    if labels is not None:
        return name_structures(labels, count)
    if masks and len(present) == count:
        return tuple([(label,) for label in present])
    if summary.structures is not None:
        return summary.structures
    if len(fitted) > 1 and all([label in present for label in fitted]):
        return (fitted,)
    if strict and not set(present) <= set(fitted) and tuple(present) not in ((1,), (255,)):
        raise OptionError(
            f"The input has the labels {', '.join(map(str, present))}, and the model does not know "
            "which of them it describes. Name one or several, as in ",
            "labels",
            present[0],
            ".",
        )
    return (tuple(present) or (1,),)


def name_structures(labels: Any, count: int) -> Structures:
    """The `count` structures that the argument `labels`, or a key of `{labels: model}`, names."""
    if count == 1:
        return (read_structure(labels),)
    if not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(
            f"The model has {count} structures, so its labels need {count} entries, in their "
            f"order, but are {labels!r}."
        )
    return read_structures(labels)
