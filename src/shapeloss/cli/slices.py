"""Volumes as stacks of slices, for 2D models of scans whose slices lie far apart."""

from collections.abc import Sequence


def slice_axis(spacing: Sequence[float] | None) -> tuple[int, tuple[float, ...] | None]:
    """The axis across the slices, and the spacing within one.

    It is the coarsest, or of equals the last. With no spacing it is the first, as a TIFF's pages.
    """
    if spacing is None:
        return 0, None
    axis = max(range(3), key=lambda axis: (spacing[axis], axis))
    return axis, (*spacing[:axis], *spacing[axis + 1 :])
