"""How far a shape is from those that the model has seen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeloss.organs.instance import Instance, distance_maps
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.pca import ShapeBasis

# Coefficients may go this many standard deviations before a shape counts as implausible.
PLAUSIBLE_DEVIATIONS = 3.0
# An organ of another size is rebuilt worse than usual by up to this Dice, and no mode lies beyond
# this many standard deviations. A ball in place of a kidney fails the second.
_WORSE_DICE, _FURTHEST_MODE = 0.1, 3.5
# A model says nothing of where an organ ends if it rebuilds a structure of its own masks worse than
# this, as it does a tumour or a vein.
_LEAST_DICE = 0.75


class Measures(NamedTuple):
    """One organ against a model.

    Attributes:
        dice: Of each structure with the nearest plausible shape, `(1, C)`.
        typical_dice: The same for the organs of the fit, `(C,)`.
        deviations: Its coefficients in standard deviations, `(1, K)`.
        scale: `(1,)`.
        position: Of its centroid in the image, `(D,)`.
    """

    dice: Tensor
    typical_dice: Tensor
    deviations: Tensor
    scale: Tensor
    position: np.ndarray


def measure_organ(
    model: FittedModel,
    organ: Instance,
    shape: Sequence[int],
    steps: Sequence[float],
    stray: float = 0.0,
) -> Measures:
    """Encode an organ of an image of `shape`. A share of `stray` volume counts against its Dice."""
    frame, basis, summary = model.frame, model.basis, model.summary
    sdm, spacing, centre = distance_maps(organ, shape, steps)
    pose, moments, _ = model.transformer(sdm, spacing)
    if model.transformer.search is None:  # its frame is tied to the image's centre
        pose = pose._replace(translation=pose.translation - centre)
    aligned = frame.align(sdm, spacing, pose, frame.grid)
    volumes = (sdm < 0).flatten(2).sum(2) * spacing.prod() * (1 + stray) / pose.scale**frame.dims
    return Measures(
        overlap_with_reconstruction(frame, basis, aligned, volumes),
        torch.as_tensor(np.median(summary.structure_dice, 0)),
        basis.project(aligned) / basis.deviations,
        moments.radius / frame.radius,
        (moments.centroid + centre)[0].numpy(),
    )


def knows_outline(model: FittedModel) -> bool:
    """Whether the model rebuilds each structure of its own masks well enough to judge others."""
    columns = zip(model.summary.structure_dice.T, model.summary.volumes.T, strict=True)
    return all(np.median(dice[volumes > 0]) >= _LEAST_DICE for dice, volumes in columns)


def resembles(
    model: FittedModel, organ: Instance, shape: Sequence[int], steps: Sequence[float]
) -> bool:
    """Whether something may have the organ's shape, at whatever size."""
    found = measure_organ(model, organ, shape, steps)
    rebuilt = (found.typical_dice - found.dice).mean() < _WORSE_DICE
    plausible = found.deviations.abs().max() < _FURTHEST_MODE
    return bool(rebuilt and plausible) or not knows_outline(model)


def overlap_with_reconstruction(
    frame: Frame, basis: ShapeBasis, aligned: Tensor, volume: Tensor | None = None
) -> Tensor:
    """The Dice `(B, C)` between aligned maps and the nearest plausible shapes.

    `volume` `(B, C)`, the masks' own in the model's units, counts what lies beyond the grid.
    """
    bound = PLAUSIBLE_DEVIATIONS * basis.deviations
    rebuilt = basis.reconstruct(basis.project(aligned).clamp(-bound, bound))
    inside, rebuilt_inside = (aligned < 0).flatten(2), (rebuilt < 0).flatten(2)
    cells = inside.sum(2).to(aligned.dtype)
    if volume is not None:
        cells = torch.maximum(cells, volume / frame.step**frame.dims)
    total = cells + rebuilt_inside.sum(2)
    return torch.where(total > 0, 2 * (inside & rebuilt_inside).sum(2) / total.clamp(min=1), 1.0)


def departures(
    dice: Tensor, typical_dice: Tensor, deviations: Tensor, scale: Tensor, scale_spread: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Three ways to be unusual, each about 1 for a typical organ.

    They are the part `(B, C)` of each structure that the modes cannot rebuild, the size `(B,)` of
    the coefficients `deviations` `(B, K)` in standard deviations, and the organ's size `(B,)`.
    """
    # No grid rebuilds to better than 1%, so a smaller typical error is luck.
    unexplained = (1 - dice) / (1 - typical_dice).clamp(min=0.01)
    return unexplained, deviations.square().mean(1).sqrt(), scale.log() / scale_spread


def unusualness(unexplained: Tensor, modes: Tensor, size: Tensor) -> Tensor:
    """The root mean square `(B,)` of the three `departures`."""
    return ((unexplained.square().mean(1) + modes.square() + size.square()) / 3).sqrt()
