"""Structures: the sets of labels that a model describes."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from shapeloss._utils.logits import read_structure

Structures: TypeAlias = tuple[tuple[int, ...], ...]
"""One tuple of labels for each structure."""

# Each costs a distance map per mask and a grid per mode, and one pose suits few more.
MAX_STRUCTURES = 32


def read_structures(structures: Any) -> Structures:
    """From `[1, (2, 3)]` to `((1,), (2, 3))`."""
    entries = structures.tolist() if hasattr(structures, "tolist") else structures
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise ValueError(
            f"structures must be a list of labels, such as [1, 2] or [(1, 2)], not {structures!r}."
        )
    read = tuple(map(read_structure, entries))
    if not 1 <= len(read) <= MAX_STRUCTURES or len(set(read)) < len(read):
        raise ValueError(
            f"structures must name from 1 to {MAX_STRUCTURES} structures, each once, "
            f"but is {structures!r}."
        )
    return read


def name_structure(labels: Sequence[int]) -> str:
    """Such as `"label 2"` or `"labels 1+2"`."""
    return f"label{'s' * (len(labels) > 1)} {'+'.join(map(str, labels))}"


def unite(structures: Structures) -> tuple[int, ...]:
    """All their labels, sorted."""
    return tuple(sorted({label for labels in structures for label in labels}))
