"""Dice, over a whole case and in the regions of the ETDRS grid."""

from collections.abc import Mapping, Sequence

import numpy as np

from shapeloss._utils.spacing import Spacing, spacing_tuple
from shapeloss.inputs.labels import Image
from shapeloss.metrics.masks import as_mask, as_masks


def dice(prediction: Image, target: Image, region: Image | None = None) -> float:
    """The Dice index `2 |P ∩ T| / (|P| + |T|)`, from 0 to 1. Two empty masks score 1.

    Args:
        prediction: A mask. For label maps, see `by_label`.
        target: A mask of the same shape.
        region: Count only the voxels in this mask. It has the same axes; one of length 1 stands
            for the whole axis.

    Examples:
        >>> dice(np.array([1, 1, 1, 0]), np.array([0, 0, 1, 0]))
        0.5
    """
    predicted, truth = as_masks(prediction, target)
    if region is not None:
        inside = as_mask(region, "region")
        if inside.ndim != truth.ndim or any(
            size not in (1, full) for size, full in zip(inside.shape, truth.shape, strict=True)
        ):
            raise ValueError(
                f"region must have the masks' shape {truth.shape}, or 1 on some of those axes, "
                f"but has {inside.shape}."
            )
        predicted, truth = predicted & inside, truth & inside
    sizes = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(predicted & truth) / sizes) if sizes else 1.0


def etdrs_regions(
    shape: Sequence[int], *, spacing: Spacing, center: Sequence[float] | None = None
) -> dict[str, np.ndarray]:
    """The regions in which the amplified-target paper scores an OCT volume.

    They are discs around the fovea in the en-face plane, and run through the whole depth.

    Args:
        shape: `(B-scans, depth, A-scans)`.
        spacing: Millimetres along those axes.
        center: The fovea's (B-scan, A-scan) index. By default, the middle of the volume.

    Returns:
        Read-only boolean masks of that shape: `"csf"`, the central subfield, 1 mm in diameter;
        `"3mm"`; `"ring"`, which is the 3 mm without the subfield; and `"full"`.

    Examples:
        >>> regions = etdrs_regions((49, 496, 512), spacing=(0.12, 0.0039, 0.0117))
        >>> int(regions["csf"][24, 0].sum())  # A-scans in the central millimetre
        86
    """
    if len(shape) != 3 or spacing is None:
        raise ValueError(
            "The ETDRS grid needs a shape (B-scans, depth, A-scans) and its spacing in "
            f"millimetres, but got {tuple(shape)} and {spacing}. Give one B-scan as (1, H, W)."
        )
    between, _, across = spacing_tuple(spacing, 3)
    scans, _, columns = shape
    scan, column = ((scans - 1) / 2, (columns - 1) / 2) if center is None else center
    radius = np.hypot(
        (np.arange(scans)[:, None, None] - scan) * between, (np.arange(columns) - column) * across
    )
    subfield, central = radius <= 0.5, radius <= 1.5
    if across > 0.5 or not subfield.any():
        raise ValueError(
            f"At a spacing of {between:g} between B-scans and {across:g} between A-scans, the "
            f"central millimetre around ({scan:g}, {column:g}) is not resolved. Give spacing in "
            "millimetres (not micrometres?), and a center inside the volume."
        )
    regions = {"csf": subfield, "3mm": central, "ring": central & ~subfield, "full": radius >= 0}
    return {name: np.broadcast_to(region, tuple(shape)) for name, region in regions.items()}


def regional_dice(
    prediction: Image, target: Image, regions: Mapping[str, Image]
) -> dict[str, float]:
    """The `dice` of one case in each of some named regions, such as the `etdrs_regions`.

    Examples:
        >>> target = np.ones((7, 4, 60), bool)
        >>> regions = etdrs_regions(target.shape, spacing=(1.0, 0.004, 0.1))
        >>> scores = regional_dice(target & ~regions["csf"], target, regions)
        >>> scores["csf"], scores["ring"]
        (0.0, 1.0)
    """
    predicted, truth = as_masks(prediction, target)
    return {name: dice(predicted, truth, region) for name, region in regions.items()}
