"""Checks on what a shape model is given."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, gate
from shapeloss._utils.spacing import Spacing, read_spacing
from shapeloss._utils.tensors import to_float32
from shapeloss.geometry.pose import Pose

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel

# An image is in the wrong units if it spans under a quarter of the smallest organ's radius, or if
# one voxel is as wide as the largest organ.
_LEAST_VIEW, _WIDEST_VOXEL = 0.25, 2.0


def require_tensor(image: Tensor, name: str) -> None:
    """Refuse an argument `name` that is no tensor."""
    if not isinstance(image, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but is a {type(image).__name__}. "
            f"For one array, pass torch.as_tensor({name})[None, None]."
        )


def read_maps(image: Tensor, name: str, dims: int, channels: int | None = None) -> Tensor:
    """Check that the argument `name` is a batch `(B, channels, *S)`, and return it as floats."""
    require_tensor(image, name)
    if image.ndim != dims + 2 or channels not in (None, image.shape[1]):
        raise ValueError(
            f"This is a {dims}D model, so {name} must have the shape (B, {channels or 'C'}, *S) "
            f"with {dims} spatial axes, but has {tuple(image.shape)}."
        )
    return to_float32(image)


def read_pose(pose: Pose, like: Tensor, dims: int) -> Pose:
    """Check that there is one pose for each sample of `like`, and convert them to its type."""
    expected = [(len(like), dims, dims), (len(like), dims), (len(like),)]
    if (found := [tuple(part.shape) for part in pose]) != expected:
        raise ValueError(f"The pose's parts must have the shapes {expected}, but have {found}.")
    return Pose(*(part.to(like) for part in pose))


def spacing_or_default(model: "ShapeModel", spacing: Spacing | None) -> Spacing:
    """`spacing`, or for `None` that of the fit, if it is safe to assume."""
    if spacing is not None:
        return spacing
    if model.spacing is not None:
        return model.spacing
    if model.summary.spacing is None:
        raise ValueError("The model's masks differed in spacing, so pass spacing= explicitly.")
    raise ValueError(
        f"The model was fitted on files of spacing {model.summary.spacing}, and readers differ in "
        "the order of their axes. Pass spacing= in the order of your array's axes."
    )


def read_model_spacing(
    model: "ShapeModel", spacing: Spacing | None, like: Tensor, record: Tensor | None = None
) -> Tensor:
    """The spacing `(B, D)` of the images `like`, unless it is in the wrong units. See `gate`."""
    steps = read_spacing(spacing_or_default(model, spacing), like, record)
    usable = in_right_units([model], steps, like.shape[2:])
    return steps * gate(usable, Problem.UNITS, steps.amin(1), record, model.frame.radius)


def in_right_units(models: Sequence["ShapeModel"], spacing: Tensor, size: Sequence[int]) -> Tensor:
    """Whether `(B,)` images of this size could show each organ. A NaN has a cause of its own."""
    least_view = max([m.frame.radius * m.limits.smallest_scale for m in models]) * _LEAST_VIEW
    widest_step = min([m.frame.radius * m.limits.largest_scale for m in models]) * _WIDEST_VOXEL
    view = torch.stack([spacing[:, axis] * n for axis, n in enumerate(size)]).amax(0)
    return ~((view <= least_view) | (spacing.amin(1) >= widest_step))


def host_spacings(
    model: "ShapeModel", spacing: Spacing | None, shape: tuple[int, ...]
) -> list[tuple[float, ...]]:
    """`read_model_spacing` for the images `(B, *S)` of this shape, as Python floats."""
    like = torch.empty((), dtype=torch.float64).expand(shape[0], 1, *shape[1:])
    return list(map(tuple, read_model_spacing(model, spacing, like).tolist()))
