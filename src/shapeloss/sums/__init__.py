"""The sums over the voxels that the losses are made of, in one pass over the logits.

The gradient takes one more pass, which computes the probabilities anew. So nothing of the logits'
size is kept but the logits. `plain.py` states the sums; the kernels compute the same, faster.
"""

from shapeloss.sums.inputs import Inputs
from shapeloss.sums.operator import Sums, voxel_sums
from shapeloss.sums.plain import voxel_truth, voxel_values

__all__ = ["Inputs", "Sums", "voxel_sums", "voxel_truth", "voxel_values"]
