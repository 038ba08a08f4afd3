"""From masks to a shape model, in one call."""

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.geometry.pose import concatenate_poses
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.fit.framing import (
    DEFAULT_CELLS,
    MAX_CELLS,
    align_all,
    choose_frame,
    shared_pose,
    upright_poses,
)
from shapeloss.shape_model.fit.pca import PrincipalComponents, cross_validate
from shapeloss.shape_model.fit.registration import register
from shapeloss.shape_model.fit.stn_training import train_transformer
from shapeloss.shape_model.fit.training_shapes import TrainingShapes, check_count, collect_shapes
from shapeloss.shape_model.limits import spread_of
from shapeloss.shape_model.model import ShapeModel
from shapeloss.shape_model.scoring import unusualness
from shapeloss.shape_model.summary import FitSummary

# Masks times cells: 500 MB of aligned maps, of which the PCA holds three copies.
_MAX_VALUES = 125_000_000


def fit_shape_model(
    masks: Iterable[np.ndarray | Tensor],
    *,
    spacing: Spacing | None = None,
    variance: float = 0.99,
    max_modes: int = 32,
    modes: int | None = None,
    pose: Literal["stn", "moments", "none"] = "stn",
    stn_steps: int = 800,
    cells: int | None = None,
    names: Sequence[str] | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> ShapeModel:
    """Fit a shape model: distance maps, registration, the spatial transformer, then PCA.

    Args:
        masks: 2 to 4,000 masks, 2D or 3D, of any sizes, each with one whole organ in any rotation
            or mirror image. Positive labels, and floats above one half, are inside. They are read
            one at a time, so a generator keeps large scans out of memory.
        spacing: One spacing for all masks, or one per mask. `None` means 1 on every axis.
        variance: Keep the fewest modes that hold this share of the variance.
        max_modes: But no more than this.
        modes: Keep exactly this many instead.
        pose: How the model finds a pose: by moments and the paper's network, by moments alone, or
            not at all, for images that are aligned about their centres already.
        stn_steps: Training steps for the network.
        cells: The size of the model's grid: by default 6,000 in 2D and 30,000 in 3D.
        names: One per mask, for errors and reports. They are saved with the model.
        seed: On one CPU, equal seeds give equal models. The global seed is left alone.
        device: Where to fit. The model comes back on the CPU.
        progress: Whether to show progress bars.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(64, 64), spacing=(2.5, 2.5)).mask
        ...          for seed in range(12)]
        >>> sl.fit_shape_model(masks, spacing=(2.5, 2.5), modes=3, stn_steps=20).num_modes
        3
    """
    _check_options(variance, max_modes, modes, pose, stn_steps, cells)
    if isinstance(masks, Sized):
        check_count(len(masks))
        _check_memory(len(masks), cells or 0)
    device = torch.device(device)
    masks = tqdm(masks, "Distance maps", leave=False, disable=not progress)
    # The network trains even if the caller has turned gradients off.
    with torch.inference_mode(False), torch.enable_grad(), autocast_off(device):
        shapes = collect_shapes(masks, spacing, names, device)
        count, dims = shapes.spacing.shape
        cells = cells or DEFAULT_CELLS[dims]
        _check_shapes(shapes, modes, cells, names)
        transformer = _fit_transformer(shapes, pose, cells, stn_steps, seed, progress)
        labels = tuple(map(str, range(count) if names is None else names))
        return _fit_modes(shapes, transformer, labels, variance, max_modes, modes).cpu()


def _fit_transformer(
    shapes: TrainingShapes, method: str, cells: int, steps: int, seed: int, progress: bool
) -> SpatialTransformer:
    if method == "none":
        origin, poses = shared_pose(shapes)
        frame = choose_frame(shapes, poses, cells)
        reference = align_all(shapes, poses, frame.grid, frame.truncation).mean(0)[0]
        return SpatialTransformer(frame, reference, origin=origin)
    upright = upright_poses(shapes)
    frame = choose_frame(shapes, upright, cells)
    reference, poses = register(shapes, frame, upright, progress, refine=method == "stn")
    if method == "moments":
        return SpatialTransformer(frame, reference)
    # Truncated further out, since training rescales these maps before it truncates them.
    registered = align_all(shapes, poses, frame.grid, 1.3 * frame.truncation)
    return train_transformer(frame, reference, registered, steps, seed, progress)


def _fit_modes(
    shapes: TrainingShapes,
    transformer: SpatialTransformer,
    names: tuple[str, ...],
    variance: float,
    max_modes: int,
    modes: int | None,
) -> ShapeModel:
    """The PCA sees the maps as the transformer aligns them, just as the loss will."""
    frame = transformer.frame
    placements = [transformer(sdm, steps, moments=m) for _, sdm, steps, m in shapes.batches()]
    poses = concatenate_poses([placement.pose for placement in placements])
    if transformer.method == "none":
        poses = shared_pose(shapes)[1]
    aligned = align_all(shapes, poses, frame.grid, frame.truncation)

    components = PrincipalComponents(aligned, frame)
    basis = components.basis(modes or min(components.modes_for(variance), max_modes))
    ratios = components.variance_ratios
    del components  # it holds a copy of the maps
    dice, deviations = cross_validate(aligned, frame, len(basis.modes))
    scales = shapes.moments.radius / frame.radius
    spread = spread_of(scales.cpu().numpy())
    arrays = {
        "variance_ratios": ratios,
        "rotations": poses.rotation,
        "translations": poses.translation + shapes.centre,
        "scales": scales,
        "overlaps": torch.cat([placement.overlap for placement in placements]),
        "held_out_dice": dice,
        "held_out_scores": unusualness(dice, deviations, scales, dice.quantile(0.5).item(), spread),
    }
    first = shapes.source_spacing[0]
    shared = np.allclose(shapes.source_spacing, first, rtol=1e-4, atol=0)
    summary = FitSummary(
        first if shared else None, names, **{k: v.float().cpu().numpy() for k, v in arrays.items()}
    )
    return ShapeModel(transformer, basis, summary)


def _check_options(
    variance: float, max_modes: int, modes: int | None, pose: str, stn_steps: int, cells: int | None
) -> None:
    if not 0 < variance <= 1:
        raise ValueError(f"variance is a share above 0 and up to 1, but is {variance}.")
    for name, count in (("max_modes", max_modes), ("modes", modes), ("stn_steps", stn_steps)):
        if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
            raise ValueError(f"{name} must be a whole number from 1 up, but is {count}.")
    if pose not in ("stn", "moments", "none"):
        raise ValueError(f"pose must be 'stn', 'moments' or 'none', but is {pose!r}.")
    if cells is not None and not 100 <= cells <= MAX_CELLS:
        raise ValueError(f"cells must be from 100 to {MAX_CELLS}, but is {cells}.")


def _check_memory(count: int, cells: int) -> None:
    if count * cells > _MAX_VALUES:
        raise ValueError(f"{count} masks allow at most cells={_MAX_VALUES // count}, not {cells}.")


def _check_shapes(
    shapes: TrainingShapes, modes: int | None, cells: int, names: Sequence[str] | None
) -> None:
    count = len(shapes.sdm)
    if names is not None and len(names) != count:
        raise ValueError(f"There are {len(names)} names for {count} masks.")
    if modes is not None and modes >= count:
        raise ValueError(
            f"{count} masks give at most {count - 1} modes, but modes={modes}. "
            "Add masks, or ask for fewer modes."
        )
    _check_memory(count, cells)
    radii = shapes.moments.radius
    oddest = int((radii / radii.median()).log().abs().argmax())
    ratio = (radii[oddest] / radii.median()).item()
    if abs(math.log(ratio)) > math.log(8):
        raise ValueError(
            f"Mask {oddest if names is None else names[oddest]} is {ratio:.3g} times as wide as "
            "the typical one. Check the units of its spacing, or leave it out."
        )
