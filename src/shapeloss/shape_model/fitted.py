"""A shape model as data. Every algorithm reads this, and none is imported here."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, deferred_check
from shapeloss._utils.errors import OptionError
from shapeloss._utils.module import Module
from shapeloss._utils.spacing import Spacing, read_spacing
from shapeloss._utils.tensors import autocast_off, read_maps, to_float32
from shapeloss.geometry.pose import Pose, read_pose
from shapeloss.geometry.sampling import Grid, per_sample, resample
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.file_format import read_model, write_model
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.limits import Limits, in_right_units
from shapeloss.shape_model.neighbours import paint_labels, reconcile
from shapeloss.shape_model.pca import ShapeBasis
from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary
from shapeloss.shape_model.topology import Topology
from shapeloss.shape_model.usual_poses import UsualPose, find_usual_poses

# The share of the fit's own organs that `threshold` calls unusual, and its least value: a few masks
# understate how far the next may lie.
_FALSE_ALARMS, _LEAST_THRESHOLD = 0.05, 1.5


class ShapeCode(NamedTuple):
    """A shape as its pose and its coefficients `(B, K)` along the modes.

    `ShapeModel.in_deviations` gives the coefficients in standard deviations.
    """

    pose: Pose
    coefficients: Tensor


class FittedModel(Module):
    """What a fit leaves: the frame, the STN, the PCA and statistics. `ShapeModel` adds the tools.

    The equations are those of Boussaid et al.; docs/citations.md has the reference.
    """

    def __init__(
        self, transformer: SpatialTransformer, basis: ShapeBasis, summary: FitSummary
    ) -> None:
        super().__init__()
        self.transformer = transformer
        self.basis = basis
        self.summary = summary
        self.limits = Limits.of(summary, transformer.frame.radius)
        self._copies: dict[torch.device, Self] = {}

    @property
    def frame(self) -> Frame:
        """The grid of the mean shape and the modes."""
        return self.transformer.frame

    @property
    def num_modes(self) -> int:
        """The number of modes, `K`."""
        return len(self.basis.modes)

    @property
    def structures(self) -> Structures | None:
        """The labels of each structure, or `None` if the model describes the whole foreground."""
        return self.summary.structures

    @property
    def instances(self) -> int:
        """How many organs an image usually has."""
        return self.summary.instances

    @functools.cached_property
    def usual_poses(self) -> tuple[UsualPose, ...]:
        """How the organs lay in the images of the fit: by instance, commonest way first."""
        return find_usual_poses(self.summary, self.frame.radius)

    @functools.cached_property
    def topology(self) -> Topology:
        """How many organs, pieces and holes the masks of the fit had."""
        return Topology.of(self.summary)

    @property
    def threshold(self) -> float:
        """The `score` above which a case is unusual. The shapes of 5% of the fit's organs are."""
        usual = np.quantile(self.summary.held_out_scores, 1 - _FALSE_ALARMS)
        return max(float(usual), _LEAST_THRESHOLD)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The spacing of the fit, or `None` if calls must give their own.

        They must if the masks differed in spacing, or came from files whose voxels are no cubes,
        since the order of an array's axes then depends on who read the file.
        """
        steps, summary = self.summary.spacing, self.summary
        from_files = summary.spacing_per_mask or summary.axes is not None
        return None if steps is None or (from_files and max(steps) > 1.01 * min(steps)) else steps

    @property
    def reach(self) -> float:
        """The distance at which an image's SDM may be truncated, for any plausible organ."""
        return self.limits.plausible_scales[1] * self.frame.truncation

    def encode(self, sdm: Tensor, *, spacing: Spacing | None = None) -> ShapeCode:
        """The pose and coefficients of signed distance maps `(B, C, *S)`.

        The STN gives the pose (eq. 3), and then `b = Wᵀ(STN(y) - ȳ)` (eq. 4).

        There is one channel for each structure, and one organ in each sample. Gradients flow
        through the pose and the resampling. Of all flips and mirror images, the one that fits the
        model best is chosen.
        """
        sdm = read_maps(sdm, "sdm", self.frame.dims, self.basis.shape[0])
        model, frame = self.on(sdm.device), self.frame
        lowest, highest = sdm.detach().flatten(1).aminmax(dim=1)
        usable = deferred_check(
            (lowest != 0) | (highest == 0), Problem.MASK_AS_SDM, lowest, model._fault
        )
        with autocast_off(sdm.device):
            steps = model.read_spacing(spacing, sdm) * usable
            pose = model.transformer(sdm, steps).pose
            return ShapeCode(pose, model.basis.project(frame.align(sdm, steps, pose, frame.grid)))

    def decode(
        self, code: ShapeCode, shape: Sequence[int], *, spacing: Spacing | None = None
    ) -> Tensor:
        """The maps `(B, C, *shape)` of `ȳ + W b` (eq. 1), posed in an image.

        They level off away from the organ. Structures do not overlap unless they share a label, and
        neighbours meet without a gap.
        """
        coefficients, frame = to_float32(code.coefficients), self.frame
        if coefficients.shape[1:] != (self.num_modes,) or len(shape) != frame.dims:
            raise ValueError(
                f"This model needs coefficients of shape (B, {self.num_modes}) and an image shape "
                f"of {frame.dims} sizes, not {tuple(coefficients.shape)} and {tuple(shape)}."
            )
        model = self.on(coefficients.device)
        with autocast_off(coefficients.device):
            image = coefficients.new_empty(()).expand(len(coefficients), 1, *shape)
            grid = Grid(tuple(shape), model.read_spacing(spacing, image))
            pose = read_pose(code.pose, coefficients, frame.dims)
            sdm = resample(model.basis.reconstruct(coefficients), frame.step, pose.inverse(), grid)
            return reconcile(sdm, self.summary, frame.truncation) * per_sample(pose.scale, sdm)

    def in_deviations(self, coefficients: Tensor) -> Tensor:
        """Coefficients `(..., K)` in standard deviations of their modes, on their own device."""
        return coefficients / self.on(coefficients.device).basis.deviations

    def label_map(self, coefficients: Tensor | None = None) -> Tensor:
        """The labels `(*G,)` on the model's grid of the shape `(K,)`; by default, of the mean."""
        if coefficients is None:
            coefficients = torch.zeros_like(self.basis.deviations)
        sdm = self.on(coefficients.device).basis.reconstruct(to_float32(coefficients)[None])
        return paint_labels(reconcile(sdm, self.summary, self.frame.truncation), self.structures)[0]

    def standardize(
        self, image: Tensor, pose: Pose, *, spacing: Spacing | None = None, zoom: int = 1
    ) -> Tensor:
        """The standard view: images `(B, C, *S)` on the model's grid, made `zoom` times finer."""
        image, frame = read_maps(image, "image", self.frame.dims), self.frame
        if not isinstance(zoom, int) or zoom < 1:
            raise ValueError(f"zoom must be a whole number from 1 up, but is {zoom!r}.")
        grid = Grid(tuple((size - 1) * zoom + 1 for size in frame.shape), frame.step / zoom)
        with autocast_off(image.device):
            steps = self.read_spacing(spacing, image)
            return resample(image, steps, read_pose(pose, image, frame.dims), grid)

    def default_spacing(self) -> tuple[float, ...]:
        """`spacing`, or an error that says why a call must give its own."""
        if self.spacing is not None:
            return self.spacing
        if self.summary.spacing is None:
            raise OptionError(
                "The model's masks differed in spacing, so pass ", "spacing", None, "."
            )
        raise OptionError(
            f"The model was fitted on files of spacing {self.summary.spacing}, and readers differ "
            "in the order of their axes. Pass ",
            "spacing",
            after=" in the order of your array's axes.",
        )

    def read_spacing(self, spacing: Spacing | None, like: Tensor) -> Tensor:
        """The spacing `(B, D)` of the images `like`, checked for wrong units."""
        record = self.on(like.device)._fault
        steps = read_spacing(self.default_spacing() if spacing is None else spacing, like, record)
        usable = in_right_units([self.limits], steps, like.shape[2:])
        return steps * deferred_check(
            usable, Problem.UNITS, steps.amin(1), record, self.frame.radius
        )

    def host_spacings(
        self, spacing: Spacing | None, count: int, shape: Sequence[int]
    ) -> list[tuple[float, ...]]:
        """`read_spacing` for `count` images of `shape`, as Python floats."""
        like = torch.empty((), dtype=torch.float64).expand(count, 1, *shape)
        return list(map(tuple, self.read_spacing(spacing, like).tolist()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file survives a failure."""
        write_model(path, (self.transformer, self.basis, self.summary))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model onto the CPU. No code in the file is run."""
        return cls(*read_model(path))

    def on(self, device: torch.device) -> Self:
        """This model if it is on `device`, and otherwise a copy there that it keeps to itself."""
        if self._fault.device == device:
            return self
        if device not in self._copies:
            with torch.inference_mode(False):  # an inference tensor could never train again
                moved: dict[int, Any] = {id(tensor): tensor.to(device) for tensor in self.buffers()}
                moved[id(self._fault)] = self._fault.new_zeros(3, device=device)
                moved[id(self.summary)] = self.summary
                self._copies[device] = copy.deepcopy(self, memo=moved)
        return self._copies[device]

    def check(self) -> None:
        for other in self._copies.values():
            other.check()
        super().check()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copies": {}}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._copies.clear()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._copies.clear()
        super()._load_from_state_dict(*arguments)

    def extra_repr(self) -> str:
        return (
            f"{self.frame.dims}D, {self.num_modes} modes, pose={self.transformer.method!r}, "
            f"fitted on {len(self.summary.names)} masks"
        )
