"""`ShapeModel.complete`: read the labels, place each organ, and return the result."""

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.inputs.classes import Labels
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.hypotheses import list_hypotheses
from shapeloss.tasks.complete.inputs import (
    choose_structures,
    match_axes,
    read_instances,
    read_partial_labels,
    read_prediction,
)
from shapeloss.tasks.complete.organs import OrganSizes
from shapeloss.tasks.complete.placement import PartialImage
from shapeloss.tasks.complete.posterior import MixtureSolver
from shapeloss.tasks.complete.probabilities import Probabilities, combine
from shapeloss.tasks.complete.settings import Settings


class Completion:
    """The checked arguments of `ShapeModel.complete`. The model is on the CPU, as is the work.

    `model_axes` are those of the model's masks, if its fit did not record them.
    """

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
        *,
        model_axes: str | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.model, self.settings = model, settings or Settings()
        self.maps, found = read_partial_labels(partial, model.frame.dims, ignore_index)
        self.steps = model.read_spacing(spacing, torch.as_tensor(self.maps)[:, None])
        self.to_array = match_axes(model.summary.axes or model_axes, axes, model.frame.dims)
        self.instances = read_instances(instances, model.instances)
        self.structures = choose_structures(model.summary, labels, found)
        self.classes = max(found.union(*self.structures)) + 1
        self.predicted = None
        if logits is not None:
            self.predicted = read_prediction(logits, self.maps.shape, self.classes)
            self.classes = self.predicted.shape[1]
        self.solver = MixtureSolver(model, self.settings)
        self.sizes = OrganSizes(model, self.to_array, self.settings)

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
            found = self._complete(index)
            out[found.box] = found.likeliest()
        return result

    def _complete(self, index: int) -> Probabilities:
        given, step, model = self.maps[index], self.steps[index], self.model
        name = f"Sample {index}" if len(self.maps) > 1 else "The image"
        predicted = None if self.predicted is None else self.predicted[index]
        image = PartialImage(
            name, given, predicted, step, self.structures, model, self.solver, self.settings
        )
        extent = step.numpy() * given.shape
        priors = list_hypotheses(model, extent, self.to_array, self.settings.rare)
        return combine(image, list(image.find_organs(priors, self.sizes, self.instances)))
