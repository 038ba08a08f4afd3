"""The `model` argument that the shape losses share, and which classes each model describes."""

import copy
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from shapeloss._utils.checks import Problem
from shapeloss._utils.spacing import Spacing
from shapeloss.inputs.classes import name_structures, resolve_structures
from shapeloss.losses._batch import Batch
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.limits import ABSURD_SIZE, in_right_units
from shapeloss.shape_model.structures import Structures, unite

Models: TypeAlias = FittedModel | Mapping[Any, FittedModel]
"""One model, or `{label or tuple of labels: model}`."""


class Organs:
    """`M` models with `K` structures in all. The caller's models are never moved or changed.

    Attributes:
        models: Private copies. They are no submodules, so one must `follow` the input before use.
        sizes: The number of structures of each.
        prefixes: What the names of each model's values start with, such as `"1+2/"`.
    """

    def __init__(self, model: Models) -> None:
        keyed = list(model.items()) if isinstance(model, Mapping) else [(None, model)]
        self.models = [_private_copy(one) for _, one in keyed]
        self.sizes = [one.basis.shape[0] for one in self.models]
        self._named = [
            name_structures(key, size) if isinstance(model, Mapping) else None
            for (key, _), size in zip(keyed, self.sizes, strict=True)
        ]
        self.prefixes = ["" if named is None else _prefix(unite(named)) for named in self._named]
        if len({one.frame.dims for one in self.models}) != 1:
            raise ValueError("model must hold at least one ShapeModel, and not mix 2D with 3D.")
        if len(set(self.prefixes)) != len(self.prefixes):
            raise ValueError(f"model names one set of labels twice: {[key for key, _ in keyed]}.")
        self.dims = self.models[0].frame.dims
        self.reach = max(one.reach for one in self.models)

    def __repr__(self) -> str:
        pairs = zip(self.prefixes, self.models, strict=True)
        return f"<{'; '.join(p.replace('/', ': ') + model.extra_repr() for p, model in pairs)}>"

    @property
    def structure_prefixes(self) -> list[str]:
        """What the names of each structure's values start with."""
        prefixes: list[str] = []
        for model, named, size, prefix in zip(
            self.models, self._named, self.sizes, self.prefixes, strict=True
        ):
            prefixes += [prefix] if size == 1 else map(_prefix, named or model.structures or ())
        return prefixes

    def per_structure(self, values: list[float]) -> list[float]:
        """Repeat each model's value for each of its structures."""
        return [value for value, size in zip(values, self.sizes, strict=True) for _ in range(size)]

    def by_model(self, batch: Batch) -> list[Structures]:
        """The classes of this batch's logits that make up each model's structures."""
        self.require_units(batch)
        return [self._structures(index, batch) for index in range(len(self.models))]

    def structures(self, batch: Batch) -> Structures:
        """The same for all `K` structures in a row."""
        return tuple(labels for own in self.by_model(batch) for labels in own)

    def channels(self, batch: Batch) -> tuple[int, ...]:
        """The logits' channels that any model describes."""
        own = [self._structures(index, batch) for index in range(len(self.models))]
        return tuple(n - batch.sigmoid for n in unite(tuple(s for one in own for s in one)))

    def spacing(self) -> Spacing:
        """The spacing that all the fitted masks had."""
        return common_spacing([model.default_spacing() for model in self.models])

    def require_units(self, batch: Batch) -> None:
        """Refuse a spacing at which the image could not show an organ at all."""

        def require() -> None:
            limits = [model.limits for model in self.models]
            usable = in_right_units(limits, batch.spacing, batch.raw.shape[2:])
            batch.require(usable, Problem.UNITS, batch.spacing.amin(1), self.models[0].frame.radius)

        batch.share(("units", *[model.frame.radius for model in self.models]), require)

    def require_room(self, batch: Batch) -> None:
        """For a loss that needs whole organs: refuse tiny voxels in an image that holds none."""
        spacing, sizes = batch.spacing, batch.raw.shape[2:]
        view = torch.stack([spacing[:, axis] * n for axis, n in enumerate(sizes)]).amax(0)
        finest = spacing.amin(1)
        for frame, usual in [(one.frame, one.summary.spacing) for one in self.models]:
            short = view < max(frame.shape) * frame.step - 2 * frame.truncation
            tiny = finest * ABSURD_SIZE < max(frame.step, min(usual or [0.0]))
            batch.require(~(short & tiny), Problem.UNITS, finest, frame.radius)

    def _structures(self, index: int, batch: Batch) -> Structures:
        count, structures = len(batch.classes), self._named[index]
        if structures is None:
            summary, masks = self.models[index].summary, batch.sigmoid or count == 1
            structures = resolve_structures(summary, None, unite(batch.classes), masks=masks)
        if unite(structures)[-1] > count:
            raise ValueError(
                f"These logits allow labels from 1 to {count}, but a shape model describes "
                f"{unite(structures)}. Pass {{label: model}}, numbered by the network's classes."
            )
        return structures


def common_spacing(spacings: list[Any]) -> Spacing:
    """The one spacing of several fits."""
    first = spacings[0]
    for other in spacings[1:]:
        if max([abs(first[axis] / other[axis] - 1) for axis in range(len(first))]) > 1e-4:
            raise ValueError("The models were fitted at different spacings, so pass spacing=.")
    return first


def _private_copy(model: FittedModel) -> FittedModel:
    """A copy that shares the tensors, which moving it replaces and never overwrites."""
    if not isinstance(model, FittedModel):
        raise TypeError(
            f"Expected a ShapeModel, from fit_shape_model or ShapeModel.load, but got a "
            f"{type(model).__name__}."
        )
    return copy.deepcopy(model, {id(buffer): buffer for buffer in model.buffers()})


def _prefix(labels: tuple[int, ...]) -> str:
    return "+".join(map(str, labels)) + "/"
