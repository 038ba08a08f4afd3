"""The statistical shape model that users fit, store and query."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem, ValueChecks
from shapeloss._utils.logits import log_odds, read_logits, read_structure, structure_classes
from shapeloss._utils.module import CheckedModule
from shapeloss._utils.spacing import Spacing, batch_spacing
from shapeloss._utils.tensors import autocast_off, to_float32
from shapeloss.distance import distance_map
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, per_sample, resample
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.file_format import read_model, write_model
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.limits import Limits
from shapeloss.shape_model.matching import match_shape
from shapeloss.shape_model.pca import ShapeBasis
from shapeloss.shape_model.refinement import DEFAULT_STRENGTH, shift_odds, vote
from shapeloss.shape_model.scoring import overlap_with_reconstruction, unusualness
from shapeloss.shape_model.summary import FitSummary

# Background around a mask, so that a tight and a loose crop score alike.
_MARGIN = 4
# Logits up to this size can be subtracted again, to three decimals in float32.
_LARGEST_LOGIT = 1e4


class ShapeCode(NamedTuple):
    """A shape as its pose and its coefficients `(B, K)` along the modes.

    Divide the coefficients by `model.basis.deviations` to read them in standard deviations.
    """

    pose: Pose
    coefficients: Tensor


class ShapeModel(CheckedModule):
    """A frozen spatial transformer and a PCA of aligned signed distance maps.

    Make one with `fit_shape_model` or `ShapeModel.load`. It has no trainable parameters, and moves
    to the device of its input. Wherever it takes `spacing`, `None` means the spacing of the fit.

    Attributes:
        transformer: The spatial transformer (STN).
        basis: The mean shape, the modes and their standard deviations.
        summary: What the fit learnt about its masks.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(64, 64), spacing=(2.5, 2.5)).mask
        ...          for seed in range(12)]
        >>> model = sl.fit_shape_model(masks, spacing=(2.5, 2.5), pose="moments", modes=3)
        >>> code = model.encode(sl.signed_distance(torch.tensor(masks[0])[None, None],
        ...                                        spacing=(2.5, 2.5)))
        >>> code.coefficients.shape, model.decode(code, (64, 64)).shape
        (torch.Size([1, 3]), torch.Size([1, 1, 64, 64]))
    """

    def __init__(
        self, transformer: SpatialTransformer, basis: ShapeBasis, summary: FitSummary
    ) -> None:
        super().__init__()
        self.transformer = transformer
        self.basis = basis
        self.summary = summary
        self.limits = Limits.of(summary)

    @property
    def frame(self) -> Frame:
        """The grid of the mean shape and the modes."""
        return self.transformer.frame

    @property
    def num_modes(self) -> int:
        """The number of modes, `K`."""
        return len(self.basis.modes)

    @property
    def reach(self) -> float:
        """The distance at which an image's SDM may be truncated, for any plausible organ."""
        return self.limits.plausible_scales[1] * self.frame.truncation

    def encode(self, sdm: Tensor, *, spacing: Spacing | None = None) -> ShapeCode:
        """Eq. 3 and 4: the pose and coefficients of signed distance maps `(B, 1, *S)`.

        Gradients flow through the pose and the resampling. Of all flips and mirror images, the
        one that fits the model best is chosen.
        """
        sdm = self.read_map(sdm, "sdm")
        checks = self._begin(sdm)
        lowest, highest = sdm.detach().flatten(1).aminmax(dim=1)
        checks.require((lowest != 0) | (highest == 0), Problem.MASK_AS_SDM, lowest)
        with autocast_off(sdm.device):
            steps = self.read_spacing(spacing, sdm, checks)
            pose = self.transformer(sdm, steps).pose
            coefficients = self.basis.project(self.frame.align(sdm, steps, pose, self.frame.grid))
        return ShapeCode(Pose(*map(checks.seal, pose)), checks.seal(coefficients))

    def decode(
        self, code: ShapeCode, shape: Sequence[int], *, spacing: Spacing | None = None
    ) -> Tensor:
        """Eq. 1, put back in an image: maps `(B, 1, *shape)` that level off away from the organ."""
        coefficients = to_float32(code.coefficients)
        if coefficients.shape[1:] != (self.num_modes,) or len(shape) != self.frame.dims:
            raise ValueError(
                f"This model needs coefficients of shape (B, {self.num_modes}) and an image shape "
                f"of {self.frame.dims} sizes, not {tuple(coefficients.shape)} and {tuple(shape)}."
            )
        checks = self._begin(coefficients)
        with autocast_off(coefficients.device):
            image = coefficients.new_empty(()).expand(len(coefficients), 1, *shape)
            grid = Grid(tuple(shape), self.read_spacing(spacing, image, checks))
            pose = self._read_pose(code.pose, coefficients)
            sdm = resample(
                self.basis.reconstruct(coefficients), self.frame.step, pose.inverse(), grid
            )
        return checks.seal(sdm * per_sample(pose.scale, sdm))

    def standardize(
        self, image: Tensor, pose: Pose, *, spacing: Spacing | None = None, zoom: int = 1
    ) -> Tensor:
        """Fig. 3: images `(B, C, *S)` on the model's grid, made `zoom` times finer."""
        image = self.read_map(image, "image", any_channels=True)
        if not isinstance(zoom, int) or zoom < 1:
            raise ValueError(f"zoom must be a whole number from 1 up, but is {zoom!r}.")
        checks = self._begin(image)
        shape = tuple((size - 1) * zoom + 1 for size in self.frame.shape)
        with autocast_off(image.device):
            steps = self.read_spacing(spacing, image, checks)
            pose = self._read_pose(pose, image)
            return checks.seal(resample(image, steps, pose, Grid(shape, self.frame.step / zoom)))

    @torch.no_grad()
    def refine(
        self,
        logits: Tensor,
        *,
        spacing: Spacing | None = None,
        strength: float = DEFAULT_STRENGTH,
        labels: int | Sequence[int] | None = None,
    ) -> Tensor:
        """Correct a prediction towards the plausible shape that matches it best.

        The match votes on each voxel's log-odds: not at all on its surface, and with the full
        `strength` well inside or outside it. A voxel of which the network is surer than that never
        changes class. A prediction that is empty, a speck or two organs of similar size comes back
        unchanged, and so does one that holds a NaN.

        Args:
            logits: `(B, C, *S)`, from any network.
            spacing: `(D,)` or `(B, D)`.
            strength: In log-odds. 0 changes nothing; `math.inf` replaces the prediction.
            labels: The class or classes that the model describes; by default all foreground.

        Returns:
            Logits of the same shape, in float32 at least.
        """
        logits = self.read_map(read_logits(logits), "logits", any_channels=True)
        if not strength >= 0:
            raise ValueError(f"strength must be 0 or more, but is {strength}.")
        classes = structure_classes(None if labels is None else read_structure(labels), logits)
        checks = self._begin(logits)
        if logits.numel() == 0:
            return logits
        if strength == math.inf:
            logits = logits.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        with autocast_off(logits.device):
            odds = log_odds(logits, classes)
            match = self.match(odds, self.read_spacing(spacing, logits, checks))
            return checks.seal(shift_odds(logits, classes, vote(odds, match, strength)))

    def match(self, odds: Tensor, spacing: Tensor) -> Tensor:
        """`match_shape` of log-odds `(B, 1, *S)` at a spacing `(B, D)`, both checked already."""
        return match_shape(self.transformer, self.basis, self.limits, odds, spacing)

    @torch.no_grad()
    def score(self, mask: Tensor, *, spacing: Spacing | None = None) -> Tensor:
        """How unusual each mask `(B, 1, *S)` is: about 1 for a typical organ, infinite if empty.

        It needs no ground truth, so it can flag failed segmentations. Positive integers, and floats
        above one half, are inside.
        """
        inside = self.read_map(mask, "mask") > 0.5
        checks = self._begin(inside)
        with autocast_off(inside.device):
            steps = self.read_spacing(spacing, inside, checks)
            inside = F.pad(inside, [_MARGIN] * 2 * self.frame.dims)
            sdm = distance_map(inside, steps, None)
            pose, moments, *_ = self.transformer(sdm, steps)
            aligned = self.frame.align(sdm, steps, pose, self.frame.grid)
            volume = moments.volume / pose.scale**self.frame.dims
            score = unusualness(
                overlap_with_reconstruction(self.frame, self.basis, aligned, volume),
                self.basis.project(aligned) / self.basis.deviations,
                moments.radius / self.frame.radius,
                typical_dice=float(np.median(self.summary.held_out_dice)),
                scale_spread=self.limits.scale_spread,
            )
        return checks.seal(torch.where(inside.flatten(1).any(1), score, math.inf))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file survives a failure."""
        write_model(path, (self.transformer, self.basis, self.summary))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ShapeModel":
        """Read a model onto the CPU. No code in the file is run."""
        return cls(*read_model(path))

    def read_map(self, image: Tensor, name: str, *, any_channels: bool = False) -> Tensor:
        """Check that the argument `name` is a batch that fits this model; return floats."""
        dims = self.frame.dims
        if not isinstance(image, Tensor):
            raise TypeError(
                f"{name} must be a tensor, but is a {type(image).__name__}. "
                f"For one array, pass torch.as_tensor({name})[None, None]."
            )
        if image.ndim != dims + 2 or not (any_channels or image.shape[1] == 1):
            raise ValueError(
                f"This is a {dims}D model, so {name} must have the shape "
                f"(B, {'C' if any_channels else 1}, *S) with {dims} spatial axes, "
                f"but has {tuple(image.shape)}."
            )
        return to_float32(image)

    def read_spacing(self, spacing: Spacing | None, like: Tensor, checks: ValueChecks) -> Tensor:
        """Return the spacing `(B, D)` of the images `like`, unless it is in the wrong units."""
        if spacing is None:
            spacing = self.summary.spacing
        if spacing is None:
            raise ValueError("The model's masks differed in spacing, so pass spacing= explicitly.")
        steps = batch_spacing(spacing, like, checks)
        radius, finest = self.frame.radius, steps.amin(1)
        view = torch.stack([steps[:, axis] * n for axis, n in enumerate(like.shape[2:])]).amax(0)
        sees_a_part = view > radius * self.limits.smallest_scale / 4
        resolves_it = finest < radius * self.limits.largest_scale * 2
        checks.require(sees_a_part & resolves_it, Problem.UNITS, finest, radius)
        return steps

    def _read_pose(self, pose: Pose, like: Tensor) -> Pose:
        batch, dims = len(like), self.frame.dims
        expected = [(batch, dims, dims), (batch, dims), (batch,)]
        if (found := [tuple(part.shape) for part in pose]) != expected:
            raise ValueError(f"The pose's parts must have the shapes {expected}, but have {found}.")
        return Pose(*(part.to(like) for part in pose))

    def extra_repr(self) -> str:
        return (
            f"{self.frame.dims}D, {self.num_modes} modes, pose={self.transformer.method!r}, "
            f"fitted on {len(self.summary.names)} masks"
        )
