"""The model's own frame of reference."""

import math
from dataclasses import dataclass

from torch import Tensor

from shapeloss.geometry.moments import UNIT_BALL
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, resample_distances

# Aligned maps level off at this share of the organ's radius. That is about as far as surfaces stray
# from the mean's, so the maps stay linear in a deformation, and the far field stays out of the PCA.
TRUNCATION = 0.3


@dataclass(frozen=True)
class Frame:
    """The grid on which shapes are compared. Lengths are physical, at scale 1.

    Attributes:
        shape: Cells along each axis.
        step: The side of a cell.
        radius: The radius of the ball with the typical organ's volume.
        truncation: The distance at which aligned maps level off.
    """

    shape: tuple[int, ...]
    step: float
    radius: float
    truncation: float

    @property
    def dims(self) -> int:
        """2 or 3."""
        return len(self.shape)

    @property
    def volume(self) -> float:
        """The typical organ's volume, or its area in 2D."""
        return UNIT_BALL[self.dims] * self.radius**self.dims

    @property
    def grid(self) -> Grid:
        """The grid of the mean shape and the modes."""
        return Grid(self.shape, self.step)

    @property
    def coarse_grid(self) -> Grid:
        """Every second cell of `grid`, which is all that finding a pose needs."""
        return Grid(tuple(math.ceil(size / 2) for size in self.shape), 2 * self.step)

    def coarsen(self, maps: Tensor) -> Tensor:
        """From `(..., *shape)` to `coarse_grid`. Sizes are odd, so the two share their centre."""
        return maps[..., ::2, ::2] if self.dims == 2 else maps[..., ::2, ::2, ::2]

    def align(self, sdm: Tensor, spacing: Tensor | float, pose: Pose, grid: Grid) -> Tensor:
        """Undo the pose of `sdm`. Truncating last keeps the organ's size out of its shape."""
        return resample_distances(sdm, spacing, pose, grid).clamp(-self.truncation, self.truncation)
