"""Scans, with weights or outlines on top."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.api import ShapeModel
from shapeloss.distance import signed_distance
from shapeloss.inputs.labels import Image, as_array, as_labels, labels_in, select_labels
from shapeloss.metrics.masks import require_one_case
from shapeloss.plot.modes import central_section, section_widths
from shapeloss.plot.style import (
    GREY,
    ORANGE,
    PREDICTION,
    TRUTH,
    as_chart,
    as_picture,
    class_colour,
    fill,
    one_axes,
    outline,
    several_axes,
)

_ZOOM = 3


def weight_map(
    image: Image, weights: Image, *, spacing: Sequence[float] | None = None, ax: Axes | None = None
) -> Axes:
    """A weight map as a tint on an image, with its profile above (Orlando et al., fig. 1).

    Args:
        image: `(H, W)`.
        weights: `(W,)` or `(H, W)`. The profile is each column's largest weight.
        spacing: A pixel's height and width.
        ax: Where to draw. The profile is in `ax.child_axes[0]`.

    Examples:
        >>> import shapeloss as sl
        >>> ax = weight_map(sl.synthetic.oct_volume().image[8], sl.band_weight_map(96))
        >>> ax.child_axes[0].get_ylabel()
        'weight'
    """
    scan, values = as_array(image), as_array(weights)
    if scan.ndim != 2 or values.shape not in (scan.shape, scan.shape[1:]):
        raise ValueError(
            f"image must be (H, W) and weights (W,) or (H, W), but they are {scan.shape} and "
            f"{values.shape}. Of a volume, pass one slice."
        )
    values = np.broadcast_to(values, scan.shape)
    ax = one_axes(ax, (6, 5.2))
    tint = np.full((*scan.shape, 4), to_rgba(ORANGE))
    tint[..., 3] = 0.4 * (values - values.min()) / (np.ptp(values) or 1)
    ax.imshow(scan, cmap="gray")
    ax.imshow(tint)
    as_picture(ax, scan.shape, spacing_tuple(spacing, 2))

    profile, columns = values.max(0), np.arange(scan.shape[1])
    ax.set_ylim(top=-len(scan) / 3 - 0.5)  # room for the profile within the caller's axes
    above = ax.inset_axes((0, 0.78, 1, 0.22), sharex=ax)
    above.plot(columns, profile, color=ORANGE, linewidth=2)
    above.fill_between(columns, profile, color=ORANGE, alpha=0.15, linewidth=0)
    above.set(ylabel="weight", ylim=(0, 1.1 * profile.max() or 1))
    as_chart(above)
    return ax


def prediction(
    image: Image,
    predicted: Image,
    truth: Image,
    *,
    spacing: Sequence[float] | None = None,
    axis: int = -1,
    index: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A predicted outline in orange and the true one in green. `ax.legend()` names them.

    With several labels each has its own colour: the truth is filled, and the prediction outlined.

    Args:
        image: A 2D or 3D scan.
        predicted: A mask or a label map of that shape.
        truth: Likewise.
        spacing: A voxel's size along each axis.
        axis: In 3D, the axis across which the slice is cut.
        index: Which slice; by default the one that holds most of the two masks.
        ax: Where to draw.

    Examples:
        >>> import shapeloss as sl
        >>> mask = sl.synthetic.kidney_shape(0).mask
        >>> ax = prediction(sl.synthetic.ultrasound_image(mask), np.roll(mask, 2, 0), mask)
        >>> [line.get_label() for line in ax.lines]
        ['truth', 'prediction']
    """
    scan, masks = _read_case(image, truth=truth, prediction=predicted)
    steps, labels = list(spacing_tuple(spacing, scan.ndim)), _labels_in(masks)
    if scan.ndim == 3:
        if index is None:
            either = np.moveaxis((masks["truth"] > 0) | (masks["prediction"] > 0), axis, 0)
            index = int(either.sum((1, 2)).argmax())
        scan = scan.take(index, axis)
        masks = {name: mask.take(index, axis) for name, mask in masks.items()}
        del steps[axis]
    ax = one_axes(ax, (4, 4))
    shares = {(name, label): mask == label for name, mask in masks.items() for label in labels}
    _draw_case(ax, scan, shares, steps)
    return ax


def standard_view(
    model: ShapeModel,
    image: Image,
    predicted: Image,
    truth: Image | None = None,
    *,
    spacing: Sequence[float] | None = None,
    axes: Iterable[Axes] | None = None,
) -> list[Axes]:
    """A scan put in the model's frame by its predicted pose (Boussaid et al., fig. 3).

    Args:
        model: A 2D or 3D model.
        image: The scan.
        predicted: The mask that gives the pose, outlined in orange. For a model of several
            structures it is a label map, drawn as `prediction` draws it.
        truth: A mask to outline in green.
        spacing: A voxel's size along each axis; by default that of the fit.
        axes: One for a 2D scan; three for a volume's central planes.

    Examples:
        >>> import shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(32, 32)).mask for seed in range(8)]
        >>> model = sl.fit_shape_model(masks, pose="moments")
        >>> len(standard_view(model, sl.synthetic.ultrasound_image(masks[0]), masks[0]))
        1
    """
    given = {} if truth is None else {"truth": truth}
    scan, masks = _read_case(image, **given, prediction=predicted)
    parts = (masks["prediction"] > 0)[None]
    if model.structures is not None and masks["prediction"].dtype != bool:
        parts = np.stack([select_labels(masks["prediction"], each) for each in model.structures])
    if not parts.any():
        raise ValueError("The predicted mask is empty, so it has no pose.")
    shown = {(name, k): mask == k for k in _labels_in(masks) for name, mask in masks.items()}
    layers = torch.from_numpy(np.stack([scan, *shown.values(), *parts], dtype=np.float32))[None]
    # Beyond the scan, resampling repeats the border. A black one keeps that from streaking.
    layers[0, 0] -= float(scan.min())
    layers = F.pad(layers, [1, 1] * scan.ndim).to(model.basis.mean.device)
    layers, organ = layers.split([1 + len(shown), len(parts)], 1)
    steps = model.default_spacing() if spacing is None else spacing
    pose = model.encode(signed_distance(organ, spacing=steps), spacing=steps).pose
    view, *shares = as_array(model.standardize(layers, pose, spacing=steps, zoom=_ZOOM)[0])

    widths = section_widths(view.shape)
    panels = several_axes(axes, len(widths), (2.6, 4))
    if axes is None and (grid := panels[0].get_gridspec()):  # so that all have one scale
        grid.set_width_ratios(list(widths.values()))
    for ax, axis in zip(panels, widths, strict=True):
        fields = {key: central_section(s, axis) for key, s in zip(shown, shares, strict=True)}
        _draw_case(ax, central_section(view, axis), fields, (1, 1))
        ax.images[-1].set_clim(view.min(), view.max())
    return panels


def _read_case(image: Image, **masks: Image) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A scan and its label maps. Beside a boolean mask, or as 1 beside 255, all are masks."""
    scan = as_array(image)
    require_one_case(scan)
    read = {name: as_labels(mask, name) for name, mask in masks.items()}
    for name, mask in read.items():
        if mask.shape != scan.shape:
            raise ValueError(f"The {name} has the shape {mask.shape}, but the image {scan.shape}.")
    white_for_one = _labels_in(read) == [1, 255] and all(
        len(np.unique(m)) < 3 for m in read.values()
    )
    if white_for_one or any(mask.dtype == bool for mask in read.values()):
        return scan, {name: mask > 0 for name, mask in read.items()}
    return scan, read


def _labels_in(masks: dict[str, np.ndarray]) -> list[int]:
    return sorted(set().union(*map(labels_in, masks.values()))) or [1]


def _draw_case(
    ax: Axes, scan: np.ndarray, shares: dict[tuple[str, int], np.ndarray], spacing: Sequence[float]
) -> None:
    """`shares` says how much of each pixel has a label, in the truth or in the prediction."""
    ax.imshow(scan, cmap="gray", interpolation="bilinear")
    shown = {label for (_, label), share in shares.items() if share.max() > 0.5}
    several = len({label for _, label in shares}) > 1
    for (name, label), share in shares.items():
        if not several:
            colour = TRUTH if name == "truth" else PREDICTION
            outline(ax, 0.5 - share, color=colour, linewidth=1.6, label=name)
        elif name == "truth":
            fill(ax, 0.5 - share, class_colour(label), alpha=0.35)
        elif label in shown:
            inset = 0.85 - share  # so that neighbours' outlines lie side by side
            outline(ax, inset, color=class_colour(label), linewidth=1.6, label=f"label {label}")
    if several and any(name == "truth" for name, _ in shares):  # for the legend
        ax.plot([], [], color=GREY, linewidth=1.6, label="prediction")
        ax.fill([], [], color=GREY, alpha=0.5, linewidth=0, label="truth")
    as_picture(ax, scan.shape, spacing)
