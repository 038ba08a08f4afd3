"""How far a shape is from those that the model has seen."""

import torch
from torch import Tensor

from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.pca import ShapeBasis

# Coefficients may go this many standard deviations before a shape counts as implausible.
PLAUSIBLE_DEVIATIONS = 3.0


def overlap_with_reconstruction(
    frame: Frame, basis: ShapeBasis, aligned: Tensor, volume: Tensor | None = None
) -> Tensor:
    """The Dice `(B, C)` between aligned maps and the nearest plausible shapes.

    `volume`, the masks' own in the model's units, counts the parts that lie beyond the grid.
    """
    bound = PLAUSIBLE_DEVIATIONS * basis.deviations
    rebuilt = basis.reconstruct(basis.project(aligned).clamp(-bound, bound))
    inside, rebuilt_inside = (aligned < 0).flatten(2), (rebuilt < 0).flatten(2)
    cells = inside.sum(2).to(aligned.dtype)
    if volume is not None:
        cells = torch.maximum(cells, volume / frame.step**frame.dims)
    total = cells + rebuilt_inside.sum(2)
    return torch.where(total > 0, 2 * (inside & rebuilt_inside).sum(2) / total.clamp(min=1), 1.0)


def unusualness(
    dice: Tensor, deviations: Tensor, scale: Tensor, typical_dice: float, scale_spread: float
) -> Tensor:
    """The root mean square `(B,)` of three departures, each about 1 for a typical organ.

    They are the part that the modes cannot rebuild, the coefficients `deviations` `(B, K)` in
    standard deviations, and the size.
    """
    unexplained = (1 - dice) / max(1 - typical_dice, 0.01)
    size = scale.log() / scale_spread
    return ((unexplained.square() + deviations.square().mean(1) + size.square()) / 3).sqrt()
