"""The statistical shape model that users fit, store and query."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.checks import Problem, gate
from shapeloss._utils.module import Module
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import autocast_off, to_float32
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid, per_sample, resample
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.completion.pipeline import Completion
from shapeloss.shape_model.explanation import ScoreReport, explain_batch
from shapeloss.shape_model.file_format import read_model, write_model
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.inputs import read_maps, read_model_spacing, read_pose
from shapeloss.shape_model.limits import Limits
from shapeloss.shape_model.neighbours import paint_labels, reconcile
from shapeloss.shape_model.pca import ShapeBasis
from shapeloss.shape_model.refinement.batch import refine_batch
from shapeloss.shape_model.refinement.report import RefineReport
from shapeloss.shape_model.structures import Structures
from shapeloss.shape_model.summary import FitSummary
from shapeloss.shape_model.topology import Topology
from shapeloss.shape_model.usual_poses import UsualPose, find_usual_poses

Labels: TypeAlias = int | Sequence[int | Sequence[int]] | None

_HOST = torch.device("cpu")
# The share of the fit's own organs that `threshold` calls unusual, and its least value: a few masks
# understate how far the next may lie.
_FALSE_ALARMS, _LEAST_THRESHOLD = 0.05, 1.5


class ShapeCode(NamedTuple):
    """A shape as its pose and its coefficients `(B, K)` along the modes.

    `ShapeModel.in_deviations` gives the coefficients in standard deviations.
    """

    pose: Pose
    coefficients: Tensor


class ShapeModel(Module):
    """A frozen spatial transformer and a PCA of aligned signed distance maps.

    Make one with `fit_shape_model` or `ShapeModel.load`. It has no trainable parameters. It
    computes on the device of its input, and stays where it is. Wherever it takes `spacing`, `None`
    means `ShapeModel.spacing`.

    Attributes:
        transformer: The spatial transformer (STN).
        basis: The mean shape, the modes and their standard deviations.
        summary: What the fit learnt about its masks.

    Examples:
        >>> import torch, shapeloss as sl
        >>> masks = [sl.synthetic.kidney_shape(seed, shape=(64, 64), spacing=(2.5, 2.5)).mask
        ...          for seed in range(12)]
        >>> shape_model = sl.fit_shape_model(masks, spacing=(2.5, 2.5), pose="moments", modes=3)
        >>> sdm = sl.signed_distance(torch.tensor(masks[0])[None, None], spacing=(2.5, 2.5))
        >>> code = shape_model.encode(sdm)
        >>> code.coefficients.shape, shape_model.decode(code, (64, 64)).shape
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
        self._copies: dict[torch.device, ShapeModel] = {}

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
        return Topology.of(self.summary, self.basis.mean.numpy(force=True))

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
        """Eq. 3 and 4: the pose and coefficients of signed distance maps `(B, C, *S)`.

        There is one channel for each structure, and one organ in each sample. Gradients flow
        through the pose and the resampling. Of all flips and mirror images, the one that fits the
        model best is chosen.
        """
        sdm = read_maps(sdm, "sdm", self.frame.dims, self.basis.shape[0])
        model, frame = self.on(sdm.device), self.frame
        lowest, highest = sdm.detach().flatten(1).aminmax(dim=1)
        usable = gate((lowest != 0) | (highest == 0), Problem.MASK_AS_SDM, lowest, model._fault)
        with autocast_off(sdm.device):
            steps = read_model_spacing(model, spacing, sdm, model._fault) * usable
            pose = model.transformer(sdm, steps).pose
            return ShapeCode(pose, model.basis.project(frame.align(sdm, steps, pose, frame.grid)))

    def decode(
        self, code: ShapeCode, shape: Sequence[int], *, spacing: Spacing | None = None
    ) -> Tensor:
        """Eq. 1, put back in an image: maps `(B, C, *shape)` that level off away from the organ.

        Structures do not overlap unless they share a label, and neighbours meet without a gap.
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
            grid = Grid(tuple(shape), read_model_spacing(model, spacing, image, model._fault))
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
        """Fig. 3: images `(B, C, *S)` on the model's grid, made `zoom` times finer."""
        image, frame = read_maps(image, "image", self.frame.dims), self.frame
        if not isinstance(zoom, int) or zoom < 1:
            raise ValueError(f"zoom must be a whole number from 1 up, but is {zoom!r}.")
        grid = Grid(tuple((size - 1) * zoom + 1 for size in frame.shape), frame.step / zoom)
        with autocast_off(image.device):
            steps = read_model_spacing(self, spacing, image, self.on(image.device)._fault)
            return resample(image, steps, read_pose(pose, image, frame.dims), grid)

    @overload
    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = ...,
        labels: Labels = ...,
        strength: float = ...,
        report: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = ...,
        labels: Labels = ...,
        strength: float = ...,
        report: Literal[True],
    ) -> tuple[Tensor, list[RefineReport]]: ...

    def refine(
        self,
        prediction: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        strength: float = 1.0,
        report: bool = False,
    ) -> Tensor | tuple[Tensor, list[RefineReport]]:
        """Correct what a network is less sure of than usual, and what breaks the known topology.

        Each organ is corrected on its own, in a crop, on the CPU. Voxels of classes that the model
        does not describe never change. A label map is equally sure of every voxel, so only its
        stray pieces, holes and gaps are mended.

        Args:
            prediction: Logits or probabilities, `(B, C, *S)` or `(C, *S)`; or a label map,
                `(B, 1, *S)`, `(B, *S)` or `(*S)`. Floats are labels if they are whole numbers
                from 0 up, and perhaps -1 or -100 for ignored voxels. Float masks of 0 and 1 need
                the shape `(B, 1, *S)`, since a stack of them may be channels.
            spacing: `(D,)` or `(B, D)`.
            labels: The class or classes that the model describes, if they are not those of its fit.
                A joint model takes one entry for each structure.
            strength: How much the model's outline counts against the network's doubt. 0 changes
                nothing, and `math.inf` replaces each organ with its match.
            report: Whether to return a `RefineReport` for each case as well.

        Returns:
            A prediction of the same kind and shape, on the same device. Labels keep their type,
            logits and probabilities are float32 at least, and a `MetaTensor` keeps its metadata.
        """
        refined, reports = refine_batch(self.on(_HOST), prediction, spacing, labels, strength)
        return (refined, reports) if report else refined

    def score(
        self,
        mask: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        instances: int | None = None,
        check_position: bool = False,
    ) -> Tensor:
        """How unusual each case is, `(B,)`: about 1 if typical, and infinite if empty.

        It needs no ground truth, so it can flag failed segmentations: compare it with `threshold`.
        It is a score of the organs' shapes and sizes, plus about 3 for a wrong number
        of organs, pieces or holes. It is computed on the CPU.

        Args:
            mask: Label maps `(B, 1, *S)`, `(B, *S)` or `(*S)`. Floats are rounded. Logits and
                one-hot channels are refused.
            spacing: `(D,)` or `(B, D)`.
            labels: As for `refine`. A model without `structures` takes all positive labels.
            instances: How many organs each case should hold; by default as many as the masks of the
                fit. A model of crops, or of format 1, does not count organs without it.
            check_position: Whether an organ in an unusual place counts too, as a left kidney on the
                right does. The images must lie as those of the fit did.
        """
        reports = self.explain(
            mask, spacing=spacing, labels=labels, instances=instances, check_position=check_position
        )
        return torch.tensor([r.score for r in reports], dtype=torch.float32, device=mask.device)

    def explain(
        self,
        mask: Tensor,
        *,
        spacing: Spacing | None = None,
        labels: Labels = None,
        instances: int | None = None,
        check_position: bool = False,
    ) -> list[ScoreReport]:
        """Like `score`, but with a verdict and its reasons for each case."""
        return explain_batch(self.on(_HOST), mask, spacing, labels, check_position, instances)

    @torch.no_grad()
    def complete(
        self,
        labels: Tensor,
        *,
        logits: Tensor | None = None,
        spacing: Spacing | None = None,
        axes: str | None = None,
        instances: int | None = None,
        ignore_index: int = -100,
    ) -> Tensor:
        """The whole anatomy as probabilities, from labels on a few voxels.

        It averages the plausible shapes that agree with the labels, and that lie as the organs of
        the fit did. Labelled voxels keep their label. Labels too far apart for one organ give
        several, and an organ with no label is an error. The `argmax` has the organ's expected size.

        Args:
            labels: `(B, *S)` or `(B, 1, *S)`, with `ignore_index` where nothing is known.
            logits: `(B, C, *S)`, as further evidence: from a network, or the logarithm of a random
                walker's probabilities.
            spacing: `(D,)` or `(B, D)`.
            axes: Where the array's axes point in the patient, such as `"RAS"`. It is required if
                the fit recorded its own. Otherwise it is refused, and the axes must be those of the
                fit's masks.
            instances: How many organs each image holds at least; by default as many as the masks of
                the fit. Give 2 for both kidneys with a model of single ones.
            ignore_index: The label of voxels that nobody labelled.

        Returns:
            Float32 `(B, C, *S)`, in which channel `k` is label `k`.
        """
        with autocast_off(_HOST):
            job = Completion(self.on(_HOST), labels, logits, spacing, axes, instances, ignore_index)
            return job.probabilities().to(labels.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file survives a failure."""
        write_model(path, (self.transformer, self.basis, self.summary))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ShapeModel":
        """Read a model onto the CPU. No code in the file is run."""
        return cls(*read_model(path))

    def on(self, device: torch.device) -> "ShapeModel":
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
