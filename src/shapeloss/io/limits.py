"""What a header may declare, checked before any voxel is allocated."""

import math
from collections.abc import Sequence

MAX_VOXELS = 2**30


def check_size(shape: Sequence[int]) -> None:
    """Refuse a grid that no scan has."""
    if math.prod(shape) > MAX_VOXELS:
        raise ValueError(
            f"its header declares {' x '.join(map(str, shape))} voxels, over the limit of "
            f"{MAX_VOXELS:,}. If the file is sound, crop or downsample it."
        )
