"""From masks to a shape model, in one call."""

import warnings
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from shapeloss._utils.errors import OptionError, read_count
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off
from shapeloss.api import ShapeModel
from shapeloss.fit.framing import (
    DEFAULT_CELLS,
    MAX_CELLS,
    align_all,
    choose_frame,
    shared_pose,
    upright_poses,
)
from shapeloss.fit.label_maps import LabelMap, MaskStream, check_count
from shapeloss.fit.pca import PrincipalComponents, cross_validate
from shapeloss.fit.registration import register
from shapeloss.fit.selection import LeftOutWarning, Selection, describe_left_out
from shapeloss.fit.stn_training import train_transformer
from shapeloss.fit.training_shapes import TrainingShapes
from shapeloss.geometry.pose import concatenate_poses
from shapeloss.organs.measures import departures, unusualness
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.limits import spread_of
from shapeloss.shape_model.neighbours import paint_labels
from shapeloss.shape_model.structures import read_structures
from shapeloss.shape_model.summary import FitSummary

# Masks times structures times cells: 500 MB of aligned maps, of which the PCA holds three copies.
_MAX_VALUES = 125_000_000
# As many as fill a row of the report.
_UNUSUAL_ORGANS = 6


def fit_shape_model(
    masks: Iterable[np.ndarray | Tensor | LabelMap],
    *,
    structures: Sequence[int | Sequence[int]] | None = None,
    spacing: Spacing | None = None,
    ignore_index: int | Sequence[int] | None = -100,
    instances: int | None = None,
    keep_cut: bool = False,
    variance: float = 0.99,
    max_modes: int = 32,
    modes: int | None = None,
    pose: Literal["stn", "moments", "none"] = "stn",
    stn_steps: int = 800,
    cells: int | None = None,
    names: Sequence[str] | None = None,
    axes: str | None = None,
    notes: Mapping[str, str] | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> ShapeModel:
    """Fit a shape model: distance maps, registration, the spatial transformer, then PCA.

    Paired organs are split, and each is fitted as one shape. Masks that are empty, and organs that
    are cut or mere specks, are left out with a warning, and listed in `summary.left_out`.

    Args:
        masks: 2 to 4,000 label maps, 2D or 3D, of any sizes, with organs in any rotation or mirror
            image. They are read one at a time, so a generator keeps large scans out of memory.
        structures: The labels to model together, with one pose and one set of modes. An entry may
            be a tuple of labels, for their union. `None` means one structure: all positive labels,
            or floats above one half.
        spacing: One spacing for all masks, or one per mask. `None` means 1 on every axis.
        ignore_index: The label or labels of padding, and of voxels that nobody labelled. An organ
            that meets them counts as cut.
        instances: How many organs an image has at most; by default they are counted. 1 takes all
            pieces together as one shape, such as both lungs.
        keep_cut: Whether to fit organs that are cut. With several structures, only a cut through
            the largest one leaves an organ out.
        variance: Keep the fewest modes that hold this share of the variance.
        max_modes: But no more than this.
        modes: Keep exactly this many instead.
        pose: How the model finds a pose: by moments and the paper's network, by moments alone, or
            not at all, for images that are aligned about their centres already.
        stn_steps: Training steps for the network.
        cells: The size of the model's grid: by default 6,000 in 2D and 30,000 in 3D.
        names: One per mask, for errors and reports. They are saved with the model.
        axes: Where the arrays' axes point in the patient, such as `"RAS"`. It is only recorded.
        notes: Any text to save with the model.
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
    _check_options(variance, max_modes, modes, pose, stn_steps, cells, instances)
    chosen = None if structures is None else read_structures(structures)
    ignored = tuple(np.ravel([] if ignore_index is None else ignore_index).tolist())
    if clash := set(ignored).intersection(set().union(*chosen or ())):
        raise ValueError(f"The label {min(clash)} is in both structures and ignore_index.")
    if isinstance(masks, Sized):
        check_count(len(masks))
        _check_memory(len(masks) * len(chosen or [None]), cells or 0)
    device = torch.device(device)
    masks = tqdm(masks, "Distance maps", leave=False, disable=not progress)
    stream = MaskStream(masks, spacing, names, binary=chosen is None)
    # The network trains even if the caller has turned gradients off.
    with torch.inference_mode(False), torch.enable_grad(), autocast_off(device):
        shapes, facts = Selection(chosen, ignored, instances, keep_cut, device).collect(stream)
        if facts["left_out"]:
            warnings.warn(
                f"The fit left out {describe_left_out(facts['left_out'])} of the masks or their "
                "organs. summary.left_out lists them.",
                LeftOutWarning,
                stacklevel=2,
            )
        cells = cells or DEFAULT_CELLS[shapes.spacing.shape[1]]
        _check_shapes(shapes, modes, cells)
        transformer = _fit_transformer(shapes, pose, cells, stn_steps, seed, progress)
        facts |= {"axes": axes, "notes": {str(k): str(v) for k, v in (notes or {}).items()}}
        return _fit_modes(shapes, transformer, facts, variance, max_modes, modes).cpu()


def _fit_transformer(
    shapes: TrainingShapes, method: str, cells: int, steps: int, seed: int, progress: bool
) -> SpatialTransformer:
    if method == "none":
        origin, poses = shared_pose(shapes)
        frame = choose_frame(shapes, poses, cells)
        reference = align_all(shapes, poses, frame.grid, frame.truncation).amin(1).mean(0)
        return SpatialTransformer(frame, reference, origin=origin)
    upright = upright_poses(shapes)
    frame = choose_frame(shapes, upright, cells)
    parts, reference, poses = register(shapes, frame, upright, progress, refine=method == "stn")
    transformer = SpatialTransformer(frame, reference, parts=parts)
    if method == "stn":
        # Truncated further out, since training rescales these maps before it truncates them.
        registered = align_all(shapes, poses, frame.grid, 1.3 * frame.truncation)
        train_transformer(transformer, registered.amin(1, keepdim=True), steps, seed, progress)
    return transformer


def _fit_modes(
    shapes: TrainingShapes,
    transformer: SpatialTransformer,
    facts: dict[str, Any],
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
    scores = unusualness(*departures(dice, dice.quantile(0.5, 0), deviations, scales, spread))
    unusual = scores.argsort(descending=True, stable=True)[:_UNUSUAL_ORGANS]
    arrays = {
        "variance_ratios": ratios,
        "rotations": poses.rotation,
        "translations": poses.translation + shapes.centre,
        "scales": scales,
        "overlaps": torch.cat([placement.overlap for placement in placements]),
        "held_out_dice": dice.mean(1),
        "held_out_scores": scores,
        "occupancy": (aligned / -frame.step).add_(0.5).clamp_(0, 1).mean(0),
        "structure_dice": dice,
    }
    facts |= {name: values.float().cpu().numpy() for name, values in arrays.items()}
    summary = FitSummary(
        **facts,
        unusual_rows=unusual.cpu().numpy(),
        unusual_sections=_sections(paint_labels(aligned[unusual], facts["structures"])),
    )
    return ShapeModel(transformer, basis, summary)


def _sections(labels: Tensor) -> np.ndarray:
    """The central sections of label maps `(N, *G)`, on squares of one size. All sides are odd."""
    side = max(labels.shape[1:])
    padding = [(0, 0), *(((side - size) // 2,) * 2 for size in labels.shape[1:])]
    cubes = np.pad(labels.cpu().numpy().astype(np.int32), padding)
    if cubes.ndim == 3:
        return cubes[:, None]
    return np.stack([cubes.take(side // 2, axis) for axis in (1, 2, 3)], 1)


def _check_options(
    variance: float,
    max_modes: int,
    modes: int | None,
    pose: str,
    stn_steps: int,
    cells: int | None,
    instances: int | None,
) -> None:
    if not 0 < variance <= 1:
        raise ValueError(f"variance is a share above 0 and up to 1, but is {variance}.")
    counts = {"max_modes": max_modes, "modes": modes, "stn_steps": stn_steps}
    for name, count in (counts | {"instances": instances}).items():
        read_count(name, count)
    if pose not in ("stn", "moments", "none"):
        raise ValueError(f"pose must be 'stn', 'moments' or 'none', but is {pose!r}.")
    if cells is not None and not 100 <= cells <= MAX_CELLS:
        raise ValueError(f"cells must be from 100 to {MAX_CELLS}, but is {cells}.")


def _check_memory(count: int, cells: int) -> None:
    if count * cells > _MAX_VALUES:
        raise ValueError(f"{count} masks allow at most cells={_MAX_VALUES // count}, not {cells}.")


def _check_shapes(shapes: TrainingShapes, modes: int | None, cells: int) -> None:
    count, structures = shapes.sdm.shape[:2]
    if modes is not None and modes >= count:
        cause = f"{count} masks give at most {count - 1} modes, too few for "
        raise OptionError(cause, "modes", modes, ". Add masks, or ask for fewer modes.")
    _check_memory(count * structures, cells)
