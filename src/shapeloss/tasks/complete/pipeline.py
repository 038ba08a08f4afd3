"""`ShapeModel.complete`: read the labels, place each organ, and return the result."""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.inputs.classes import Labels, resolve_structures
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.hypotheses import list_hypotheses, match_axes
from shapeloss.tasks.complete.inputs import (
    read_instances,
    read_opinions,
    read_partial_labels,
)
from shapeloss.tasks.complete.posterior import ShapeSpace
from shapeloss.tasks.complete.probabilities import Probabilities, combine
from shapeloss.tasks.complete.scene import Scene


class Completion:
    """The checked arguments of `ShapeModel.complete`. The model is on the CPU, as is the work."""

    def __init__(
        self,
        model: FittedModel,
        partial: Tensor,
        labels: Labels,
        logits: Tensor | None,
        spacing: Spacing | None,
        axes: str | None,
        instances: int | None,
        ignore_index: int,
    ) -> None:
        self.model, self.space = model, ShapeSpace(model)
        self.maps, found = read_partial_labels(partial, model.frame.dims, ignore_index)
        self.steps = model.read_spacing(spacing, torch.as_tensor(self.maps)[:, None])
        self.to_array = match_axes(model.summary.axes, axes, model.frame.dims)
        self.instances = read_instances(instances, model.instances)
        self.structures = resolve_structures(model.summary, labels, sorted(found), strict=True)
        self.classes = max(found.union(*self.structures)) + 1
        self.opinions = None
        if logits is not None:
            self.opinions = read_opinions(logits, self.maps.shape, self.classes)
            self.classes = self.opinions.shape[1]

    def probabilities(self) -> Tensor:
        """`(B, classes, *S)`. NumPy's zeros take memory only where they are written to."""
        shape = (len(self.maps), self.classes, *self.maps.shape[1:])
        result = torch.from_numpy(np.zeros(shape, np.float32))
        for index, out in enumerate(result):
            box, labels, values = self._complete(index)
            out[0] = 1
            for label, channel in zip(labels, values, strict=True):
                if label == 0 or channel.any():
                    out[label][box] = channel
        return result

    def label_maps(self) -> np.ndarray:
        """The likeliest labels `(B, *S)`, without the memory that `probabilities` takes."""
        result = np.zeros(self.maps.shape, np.min_scalar_type(self.classes - 1))
        for index, out in enumerate(result):
            box, labels, values = self._complete(index)
            table = np.array(labels, result.dtype)
            for plane, each in zip(out[box], values.unbind(1), strict=True):
                plane[:] = table[each.max(0).indices.numpy()]
        return result

    def _complete(self, index: int) -> Probabilities:
        given, step = self.maps[index], self.steps[index]
        name = f"Sample {index}" if len(self.maps) > 1 else "The image"
        opinion = None if self.opinions is None else self.opinions[index]
        scene = Scene(name, given, opinion, step, self.structures, self.space)
        priors = list_hypotheses(self.model, step.numpy() * given.shape, self.to_array)
        return combine(scene, list(scene.find_organs(priors, self.to_array, self.instances)))
