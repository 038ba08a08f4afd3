"""Every term that `ShapeLoss` can add for one structure."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shapeloss._utils.checks import ValueChecks
from shapeloss._utils.logits import log_odds, structure_classes
from shapeloss.distance import distance_map
from shapeloss.geometry.moments import measure_moments
from shapeloss.losses.features import (
    Measured,
    Norm,
    feature_names,
    magnitude,
    map_differences,
    probability_differences,
)
from shapeloss.losses.pixel_errors import summed_cross_entropy
from shapeloss.losses.sighting import sight_target
from shapeloss.losses.structures import Structure
from shapeloss.losses.targets import Target

GROUPS = ("voxels", "band", "sdm", "pose", "modes")
HEAD_GROUPS = ("band", "sdm")
# What a voxel beyond the band counts for in the "voxels" term, beside one on the surface.
_FAR_WEIGHT = 0.1
# Few labels lead to masks that are too small. Much more than this costs Dice with many labels.
_INSIDE_WEIGHT = 1.3


class ShapeTerms(nn.Module):
    """The chosen groups of terms for one structure.

    Attributes:
        names: The terms' names, by group. A group with no terms is left out.
    """

    def __init__(self, structure: Structure, groups: Sequence[str], norm: Norm) -> None:
        super().__init__()
        self.labels, self.model, self.norm = structure.labels, structure.model, norm
        features = feature_names(self.model)
        names = {group: features.get(group, (group,)) for group in groups}
        self.names = {g: [structure.prefix + n for n in ns] for g, ns in names.items() if ns}

    def forward(
        self,
        logits: Tensor,
        sdm: Tensor | None,
        target: Target,
        spacing: Tensor,
        checks: ValueChecks,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the terms `(B, N)`, which of them count `(B, N)`, and each `Sight` `(B,)`."""
        model, valid = self.model, target.valid
        classes = structure_classes(self.labels, logits)
        member = target.membership(classes).detach()
        inside = member > 0.5 if member.is_floating_point() else member
        truth, odds = member.to(logits.dtype), log_odds(logits, classes)
        target_sdm = distance_map(inside, spacing, model.reach).to(logits.dtype)
        moments = measure_moments(truth, spacing) if sdm is None else None
        sighting = sight_target(model, target_sdm, spacing, checks, valid=valid, moments=moments)

        seen = torch.ones_like(sighting.whole) if valid is None else valid.flatten(1).any(1)
        terms: dict[str, Measured] = {}
        p = odds.sigmoid() if valid is None else odds.sigmoid() * valid
        error = p - truth
        if "voxels" in self.names:
            weight = self._voxel_weights(target_sdm, truth, valid)
            entropy = summed_cross_entropy(odds, truth, weight, error)
            per_organ = entropy * spacing.prod(1) / model.frame.volume
            terms["voxels"] = Measured(per_organ[:, None], seen)
        if sdm is not None and any(group in self.names for group in HEAD_GROUPS):
            regression = self._regression(sdm, target_sdm, inside, valid, spacing)
            terms |= {group: Measured(values, seen) for group, values in regression.items()}
        if "pose" in self.names or "modes" in self.names:
            if sdm is None:
                features = probability_differences(model, p, error, spacing, sighting)
            else:
                sdm = sdm if valid is None else torch.where(valid, sdm, target_sdm)
                features = map_differences(model, sdm, target_sdm, spacing, sighting)
            terms |= {g: Measured(magnitude(d, self.norm), u) for g, (d, u) in features.items()}

        idle = Measured(logits.new_zeros(len(logits), 1), torch.zeros_like(seen))
        chosen = [terms.get(group, idle) for group in self.names]
        used = [term.used[:, None].expand_as(term.values) for term in chosen]
        return torch.cat([term.values for term in chosen], 1), torch.cat(used, 1), sighting.sight

    def _voxel_weights(self, target_sdm: Tensor, truth: Tensor, valid: Tensor | None) -> Tensor:
        """Highest at the surface, and a little higher inside than outside."""
        weight = target_sdm.abs().mul_((_FAR_WEIGHT - 1) / self.model.reach).add_(1)
        weight.addcmul_(weight, truth, value=_INSIDE_WEIGHT - 1)
        return weight if valid is None else weight.mul_(valid)

    def _regression(
        self, sdm: Tensor, target_sdm: Tensor, inside: Tensor, valid: Tensor | None, spacing: Tensor
    ) -> dict[str, Tensor]:
        """The second head's mean error: over the whole image, and mostly near the surface."""
        reach = self.model.reach
        wanted = target_sdm
        if valid is not None:
            # Ignored voxels may be organ or not, so any distance between the two cases is right.
            lowest = distance_map(inside | ~valid, spacing, reach).to(sdm.dtype)
            wanted = sdm.detach().clamp(lowest, target_sdm)
        error = magnitude((sdm - wanted) / self.model.frame.truncation, self.norm)
        weights = {}
        if "sdm" in self.names:
            weights["sdm"] = torch.ones_like(target_sdm)
        if "band" in self.names:
            weights["band"] = 0.02 + (1 - target_sdm.abs() / reach).square()
        return {
            group: _weighted_mean(error, weight if valid is None else weight * valid)
            for group, weight in weights.items()
        }


def _weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).flatten(2).sum(2) / weight.flatten(2).sum(2).clamp(min=1e-6)
