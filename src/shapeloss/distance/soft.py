"""The signed distance map of a prediction, with a gradient."""

from torch import Tensor

from shapeloss._utils.spacing import Spacing, read_spacing
from shapeloss._utils.tensors import to_float32
from shapeloss.distance.transform import signed_distance
from shapeloss.geometry.sampling import per_sample

# A voxel that changes its class moves the surface by one voxel, and with it the distances of those
# that lie behind it. The gradient is spent on the voxel itself, so it counts for a few.
_SLOPE = 3.0


def soft_signed_distance(
    probabilities: Tensor, *, spacing: Spacing | None = None, truncate: float | None = None
) -> Tensor:
    """The exact SDM of a prediction, with a gradient. The method is this library's own.

    A distance map is a step function of the probabilities `p`, so the gradient goes straight
    through. With `h` as the voxel's mean side,

        sdm = signed_distance(p > 0.5),    ∂sdm[i] / ∂p[i] = -3 h

    Args:
        probabilities: `(B, C, *S)` with 2 or 3 spatial axes; each channel is a mask of its own.
        spacing: A voxel's size along each axis, `(D,)` or `(B, D)`. The default is 1.
        truncate: Clamp the map to `[-truncate, truncate]`. The gradient is not clamped.

    Returns:
        `(B, C, *S)`, in float32 at least.

    Examples:
        >>> import torch
        >>> p = torch.tensor([[[[0.1, 0.4, 0.9]]]], requires_grad=True)
        >>> sdm = soft_signed_distance(p)
        >>> sdm.detach(), torch.autograd.grad(sdm.sum(), p)[0]
        (tensor([[[[ 1.5000,  0.5000, -0.5000]]]]), tensor([[[[-3., -3., -3.]]]]))
    """
    sdm = signed_distance(probabilities, spacing=spacing, truncate=truncate)
    probabilities = to_float32(probabilities)
    return straight_through(sdm, probabilities, read_spacing(spacing, probabilities))


def straight_through(sdm: Tensor, probabilities: Tensor, spacing: Tensor) -> Tensor:
    """Give the maps of `probabilities > 0.5`, at the spacing `(B, D)`, their gradient."""
    slope = per_sample(spacing.mean(1), sdm)
    return sdm.addcmul(probabilities - probabilities.detach(), slope, value=-_SLOPE)
