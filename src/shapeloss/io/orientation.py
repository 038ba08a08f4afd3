"""From a file's axes to the library's, and back, by flips and transposes alone."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.io.stored import Stored

LPS = np.diag([-1.0, -1.0, 1.0])
"""Turns left, posterior and superior, which ITK counts in, into right, anterior and superior."""

# An affine rounded to three decimals is off square by 0.1° at 0.3 mm. A tilted gantry gives 5° up.
_MOST_SHEAR = 1.0


class Orientation(NamedTuple):
    """How the arrays that users get lie in a file.

    Attributes:
        shape: The stored shape.
        axes: The stored axis behind each of the user's. Those left out have length 1.
        flipped: Those of the user's axes that run backwards in the file.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, stored: Stored) -> "Orientation":
        """A volume grows to the right, anterior and superior. A slice has rows, then columns."""
        shape = stored.layers.shape[1:]
        axes = list(range(len(shape)))
        for axis in [axis for axis in axes if shape[axis] == 1]:
            if len(axes) > 2:
                axes.remove(axis)
        if stored.directions is None:
            return cls(shape, tuple(axes), ())

        directions = stored.directions[:, axes]
        _check_square(directions)
        if len(axes) == 2:  # as ITK shows a slice: rows grow towards the back
            directions = LPS @ directions
        # An oblique axis goes to the nearest anatomical one.
        anatomical, nearest = scipy.optimize.linear_sum_assignment(abs(directions), maximize=True)
        backwards = directions[anatomical, nearest] < 0
        if len(axes) == 2:
            nearest, backwards = nearest[::-1], backwards[::-1]
        return cls(shape, tuple(axes[i] for i in nearest), tuple(np.flatnonzero(backwards)))

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        """A view of stored voxels, as users get them."""
        moved = np.moveaxis(voxels, self.axes, range(len(self.axes)))
        return np.flip(moved.reshape(moved.shape[: len(self.axes)]), self.flipped)

    def undo(self, voxels: np.ndarray) -> np.ndarray:
        """The inverse of `apply`."""
        return np.flip(voxels, self.flipped).transpose(np.argsort(self.axes)).reshape(self.shape)

    def corners(self, stored: Stored) -> np.ndarray | None:
        """Where the user's first voxel lies in the patient, and the last along each axis."""
        if stored.directions is None or stored.origin is None or stored.spacing is None:
            return None
        edges = stored.directions * stored.spacing * (np.array(self.shape) - 1)
        edges = edges.T[list(self.axes)]
        first = stored.origin + edges[list(self.flipped)].sum(0)
        edges[list(self.flipped)] *= -1
        return np.vstack([first, first + edges])


def _check_square(directions: np.ndarray) -> None:
    cosines = directions.T @ directions - np.eye(directions.shape[1])
    if not np.isfinite(cosines).all():
        raise ValueError("its header gives an axis no direction or no length. Mend its affine.")
    shear = math.degrees(math.asin(min(np.abs(cosines).max(), 1)))
    if shear > _MOST_SHEAR:
        raise ValueError(
            f"its axes are sheared by {shear:.0f}°. Resample it to a rectangular grid."
        )


def split_steps(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and directions of the columns of `steps`. A column of zeros points to NaN."""
    lengths = np.linalg.norm(steps, axis=0)
    return lengths, steps / np.where(lengths > 0, lengths, np.nan)


def new_grid(
    labels: np.ndarray, spacing: tuple[float, ...] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The voxels and the steps `(3, D)` of a new file that reads back as `labels`."""
    spacing = spacing_tuple(spacing, labels.ndim)
    if labels.ndim == 3:
        return labels, np.diag(spacing)
    return labels.T, LPS[:, :2] * spacing[::-1]
