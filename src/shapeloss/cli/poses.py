"""Poses in numbers that a reader can picture."""

import torch
from torch import Tensor

from shapeloss.geometry.pose import Pose
from shapeloss.geometry.rotation import rotation_vector
from shapeloss.shape_model.summary import FitSummary

_RARE = 0.1  # of paired or symmetric organs, up to half fit best as mirror images


class PoseReadout:
    """Measures rotations from the fit's most typical one, since the model's own axes are arbitrary.

    No rotation leads from a left organ to a right one, so each handedness has its own typical one.

    Attributes:
        fitted: The poses of the fit's masks.
        one_handed: Whether nearly all of them have one handedness, so mirror images are rare.
    """

    def __init__(self, summary: FitSummary) -> None:
        parts = summary.rotations, summary.translations, summary.scales
        self.fitted = Pose(*map(torch.tensor, parts))
        proper = self.fitted.rotation.det() > 0
        self._mostly_proper = bool(proper.float().mean() >= 0.5)
        self.one_handed = bool(self.mirrored(self.fitted).float().mean() <= _RARE)
        self._typical = torch.stack(
            [_medoid(self.fitted.rotation[proper == each]) for each in (False, True)]
        )

    def mirrored(self, pose: Pose) -> Tensor:
        """Whether `(B,)` each pose is a mirror image of most in the fit."""
        return (pose.rotation.det() > 0) != self._mostly_proper

    def numbers(self, pose: Pose) -> dict[str, Tensor]:
        """The CSV's columns `(B,)`. Rotations are degrees, or NaN for a handedness not fitted."""
        typical = self._typical[(pose.rotation.det() > 0).long()]
        angles = rotation_vector(pose.rotation @ typical.mT).rad2deg()
        names = ["turn"] if angles.shape[1] == 1 else [f"turn_{axis}" for axis in range(3)]
        return {
            "scale": pose.scale,
            **{f"shift_{axis}": shift for axis, shift in enumerate(pose.translation.mT)},
            **dict(zip(names, angles.mT, strict=True)),
        }


def _medoid(rotations: Tensor) -> Tensor:
    if len(rotations) == 0:
        return torch.full(rotations.shape[1:], torch.nan)
    entries = rotations.flatten(1)
    return rotations[torch.cdist(entries, entries).sum(1).argmin()]
