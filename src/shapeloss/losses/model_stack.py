"""A loss's shape models, stacked so that one operation serves them all."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.module import Module
from shapeloss._utils.spacing import Spacing, hold_spacing, spacing_tuple
from shapeloss._utils.tensors import CACHED_VALUES, is_readable
from shapeloss.geometry.components import count_topology
from shapeloss.geometry.sampling import centred_positions
from shapeloss.losses.base import SegmentationLoss
from shapeloss.losses.batch import Batch, Structures
from shapeloss.losses.checkpoints import ModelSignature, fingerprint
from shapeloss.losses.structures import Models, Organ, read_organs, unite
from shapeloss.shape_model.inputs import in_right_units, spacing_or_default
from shapeloss.shape_model.limits import NEGLIGIBLE_SHARE
from shapeloss.shape_model.model import ShapeModel


class ModelStack(Module):
    """`M` models with `K` structures in all. The caller's models are never moved or changed.

    Attributes:
        organs: A private copy of each model, with its labels. They are no submodules, so one that
            a term uses must first `follow` the input.
        key: Equal for stacks of the same models, so that their terms share their work.
        rows: Where its structures lie in the stack that it is one of the `turns` of.
        radius, step, truncation, reach, volume: Of each model's frame, `(M,)`.
        smallest_scale, largest_scale, least_overlap: Of each model's limits, `(M,)`.
        most_for_one: The typical volumes above which a mask's pieces are several organs, `(M,)`.
        model_of: The model of each structure, `(K,)`.
        grid: The shape of each frame, `(M, D)`.
        origin: Each frame's fixed place `(M, D)`, for a model that is not `posed` `(M,)`.
        points: The cells of each coarse grid, `(M, D, P)`, padded.
        templates: For each of `T` rotations, each structure's depth below the plateau at those
            points, `(K, T, P)`. It is 0 in the padding.
        rotations: `(T, D, D)`.
        sizes_seen: How many organs of an ordinary size, and absurdly small and large, it has met.
    """

    radius: Tensor
    step: Tensor
    truncation: Tensor
    reach: Tensor
    volume: Tensor
    smallest_scale: Tensor
    largest_scale: Tensor
    least_overlap: Tensor
    most_for_one: Tensor
    model_of: Tensor
    grid: Tensor
    origin: Tensor
    posed: Tensor
    points: Tensor
    templates: Tensor
    template_norms: Tensor
    rotations: Tensor
    sizes_seen: Tensor

    def __init__(self, models: Models) -> None:
        super().__init__()
        self.organs = [Organ(_private_copy(o.model), o.named) for o in read_organs(models)]
        own = [organ.model for organ in self.organs]
        self.dims, self.rows = own[0].frame.dims, slice(0, None)
        self.key = str(hash(tuple((*fingerprint(o.model), o.named or 0) for o in self.organs)))
        with torch.inference_mode(False):
            for name, tensor in (self._describe(own) | _search_tables(own)).items():
                self.register_state(name, tensor, saved=False)

    @classmethod
    def of(cls, model: "Models | ModelStack", spacing: Spacing | None) -> "ModelStack":
        """The stack of a loss's `model`, which its `spacing` must suit."""
        stack = model if isinstance(model, ModelStack) else cls(model)
        if (steps := hold_spacing(spacing)) is not None:
            spacing_tuple(steps[0] if isinstance(steps[0], tuple) else steps, stack.dims)
        return stack

    def signature_for(self, model: "Models | ModelStack") -> ModelSignature | None:
        """For the checkpoints of a loss that was given `model`. A shared stack's owner has one."""
        return None if model is self else ModelSignature(self.models)

    @property
    def models(self) -> list[ShapeModel]:
        """The private copies."""
        return [organ.model for organ in self.organs]

    def turns(self, batch: Batch) -> list["ModelStack"]:
        """The stacks to go through: this one, or on the CPU a cache's worth of models at a time."""
        count = max(CACHED_VALUES // batch.logits[:, 0].numel(), 1)
        if not is_readable(batch.logits) or count >= len(self.organs):
            return [self]
        starts = range(0, len(self.organs), count)
        return batch.share(
            ("turns", self.key), lambda: [self._select(n, n + count) for n in starts]
        )

    def structures(self, batch: Batch) -> Structures:
        """The classes of all `K` structures."""
        return tuple(labels for own in self._by_model(batch) for labels in own)

    def wholes(self, batch: Batch) -> Structures:
        """The classes of each model's structures together, which give its pose."""
        return tuple(unite(own) for own in self._by_model(batch))

    def per_structure(self, values: Tensor, dim: int = 0) -> Tensor:
        """Repeat each model's entry along `dim` for each of its structures."""
        joint = len(self.model_of) > len(self.organs)
        return values.index_select(dim, self.model_of) if joint else values

    def per_model(self, values: Tensor) -> Tensor:
        """Sum `(B, K, ...)` over each model's structures; booleans count as `uint8`."""
        if len(self.model_of) == len(self.organs):
            return values
        values = values.to(torch.uint8) if values.dtype == torch.bool else values
        sums = values.new_zeros(len(values), len(self.organs), *values.shape[2:])
        return sums.index_add(1, self.model_of, values)

    def fit_spacing(self) -> Spacing:
        """The spacing that all the fitted masks had."""
        first, *others = (spacing_or_default(model, None) for model in self.models)
        if not all([_same_spacing(first, other) for other in others]):
            raise ValueError("The models were fitted at different spacings, so pass spacing=.")
        return first

    def _by_model(self, batch: Batch) -> list[Structures]:
        self._require_units(batch)
        if not batch.by_position:
            return [organ.structures(batch) for organ in self.organs]
        structures, start = [], self.rows.start
        for organ in self.organs:
            structures.append(batch.classes[start : start + organ.size])
            start += organ.size
        return structures

    def _select(self, start: int, stop: int) -> "ModelStack":
        """Some of the models, in views of this stack's tensors."""
        part = copy.copy(self)
        part.organs, part.key = self.organs[start:stop], f"{self.key}[{start}:{stop}]"
        part.rows = slice(*(sum(organ.size for organ in self.organs[:n]) for n in (start, stop)))
        for name in self._state.keys() - {"_fault", "rotations", "sizes_seen"}:
            by_structure = name in ("model_of", "templates", "template_norms")
            setattr(
                part, name, getattr(self, name)[part.rows if by_structure else slice(start, stop)]
            )
        part.model_of = part.model_of - start
        return part

    def _require_units(self, batch: Batch) -> None:
        def require() -> None:
            usable = in_right_units(self.models, batch.spacing, batch.logits.shape[2:])
            batch.require(usable, Problem.UNITS, batch.spacing.amin(1), self.models[0].frame.radius)

        batch.share(("units", self.key), require)

    def _describe(self, models: list[ShapeModel]) -> dict[str, Tensor]:
        columns: dict[str, list[Any]] = {
            "reach": [model.reach for model in models],
            "most_for_one": [_most_for_one(model) for model in models],
            "grid": [model.frame.shape for model in models],
        }
        for name in ("radius", "step", "truncation", "volume"):
            columns[name] = [getattr(model.frame, name) for model in models]
        for name in ("smallest_scale", "largest_scale", "least_overlap"):
            columns[name] = [getattr(model.limits, name) for model in models]
        origins = [model.transformer.origin for model in models]
        columns["origin"] = [[0] * self.dims if o is None else o.tolist() for o in origins]
        sizes = torch.tensor([organ.size for organ in self.organs])
        return {name: torch.tensor(rows, dtype=torch.float32) for name, rows in columns.items()} | {
            "posed": torch.tensor([origin is None for origin in origins]),
            "model_of": torch.arange(len(models)).repeat_interleave(sizes),
            "sizes_seen": torch.zeros(3, dtype=torch.long),
        }


class ModelLoss(SegmentationLoss):
    """A loss that needs shape models.

    Args:
        model: A `ShapeModel`, or `{label or labels: ShapeModel}`.
        spacing: `(D,)` or `(B, D)`. By default that of the fit.
        ignore_index: The label of voxels to leave out.
        sigmoid: Whether each channel is a region of its own, which may overlap the others.
    """

    def __init__(
        self,
        model: Models | ModelStack,
        *,
        spacing: Spacing | None = None,
        ignore_index: int = -100,
        sigmoid: bool = False,
    ) -> None:
        super().__init__(spacing=spacing, ignore_index=ignore_index, sigmoid=sigmoid)
        self.stack = ModelStack.of(model, spacing)
        self.model_signature = self.stack.signature_for(model)
        self.spatial_dims, self.reach = self.stack.dims, max(m.reach for m in self.stack.models)

    def default_spacing(self) -> Spacing:
        """The constructor's spacing, or else that of the fit."""
        return self.stack.fit_spacing() if self.spacing is None else self.spacing


def stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack matrices on the CPU, padding each with zeros to the largest."""
    rows, columns = (max(tensor.shape[axis] for tensor in tensors) for axis in (0, 1))
    return torch.stack(
        [F.pad(t.cpu().float(), [0, columns - t.shape[1], 0, rows - len(t)]) for t in tensors]
    )


def _search_tables(models: list[ShapeModel]) -> dict[str, Tensor]:
    points, templates, rotations = [], [], torch.eye(models[0].frame.dims)[None]
    for model in models:
        frame, search, count = model.frame, model.transformer.search, model.basis.shape[0]
        axes = [centred_positions(size, rotations) for size in frame.coarse_grid.shape]
        points.append(torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1) * 2 * frame.step)
        if search is None:
            templates += [torch.zeros(1, points[-1].shape[1])] * count
        else:
            maps = search.templates if search.part_templates is None else search.part_templates
            templates += (frame.truncation - maps).chunk(count, 1)
            rotations = search.rotations.cpu()
    depths = stack_padded(templates)
    return {
        "points": stack_padded(points),
        "templates": depths,
        "template_norms": depths.square().sum(2),
        "rotations": rotations.float(),
    }


def _most_for_one(model: ShapeModel) -> float:
    union = model.transformer.reference.cpu().numpy() < 0
    if count_topology(union, NEGLIGIBLE_SHARE)[0] > 1:  # such as both lungs, as one shape
        return math.inf
    # Between one large organ that has broken in two, and a pair of small ones.
    return 0.0 if model.instances > 1 else 1.4


def _private_copy(model: ShapeModel) -> ShapeModel:
    """A copy that shares the tensors, which moving it replaces and never overwrites."""
    return copy.deepcopy(model, {id(buffer): buffer for buffer in model.buffers()})


def _same_spacing(first: Any, other: Any) -> bool:
    return max([abs(first[axis] / other[axis] - 1) for axis in range(len(first))]) < 1e-4
