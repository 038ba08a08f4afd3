"""The exact signed distance transform, on any device.

Every backend does the same separable work. A map holds squared distances, negative inside. A pass
along one axis offers voxel `i` the cost `(spacing * max(|i - k| - 1/2, 0))²` of reaching voxel `k`,
plus what `k` holds if it is of the same class, and keeps the cheapest offer.
"""

from shapeloss.distance.soft import soft_signed_distance
from shapeloss.distance.transform import distance_map, signed_distance

__all__ = ["distance_map", "signed_distance", "soft_signed_distance"]
