"""Telling a file that was cropped to its labels from a scan that cuts them."""

import numpy as np

# Where a box touches an organ, the outermost slice is small. A cut shows most of a section.
_LARGEST_END = 0.5


def is_tight_crop(labels: np.ndarray) -> bool:
    """Whether the labels together touch every side, but only with their tips."""
    for axis in range(labels.ndim):
        if not all((labels.take(end, axis) > 0).any() for end in (0, -1)):
            return False
    inside = labels > 0
    for axis in range(labels.ndim):
        sections = np.count_nonzero(inside, tuple(set(range(labels.ndim)) - {axis}))
        if max(sections[0], sections[-1]) > _LARGEST_END * sections.max():
            return False
    return True
