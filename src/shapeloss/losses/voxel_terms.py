"""What the voxelwise terms near the surface share: they work with shape models, and without."""

import math
from typing import Any

import torch
from torch import Tensor

from shapeloss._utils.spacing import Spacing
from shapeloss.losses.base import SegmentationLoss
from shapeloss.losses.model_stack import ModelStack
from shapeloss.losses.structures import Models

# Without a model. In millimetres, this is about what the model of a kidney truncates at.
DEFAULT_REACH = 10.0


class VoxelLoss(SegmentationLoss):
    """A loss with one value for each structure of the models, or without them one for all classes.

    Attributes:
        reaches: Where each structure's SDM is truncated, `(K,)`; without models, `(1,)`.
        units: The length in which its distances count.
    """

    reaches: Tensor
    units: Tensor

    def __init__(
        self, model: Models | ModelStack | None, reach: float | None, **options: Any
    ) -> None:
        super().__init__(**options)
        if reach is not None and not 0 < reach < math.inf:
            raise ValueError(f"reach must be a positive finite length, but is {reach}.")
        self.stack = stack = None if model is None else ModelStack.of(model, self.spacing)
        reaches = units = torch.full((1,), reach or DEFAULT_REACH, dtype=torch.float32)
        if model is not None and stack is not None:
            self.spatial_dims, self.model_signature = stack.dims, stack.signature_for(model)
            self.names = tuple(p + "{}" for organ in stack.organs for p in organ.structure_prefixes)
            if reach is None:
                reaches, units = (stack.per_structure(v) for v in (stack.reach, stack.truncation))
        self.reach = reaches.max().item()
        self.register_state("reaches", reaches, saved=False)
        self.register_state("units", units, saved=False)

    def default_spacing(self) -> Spacing | None:
        """The constructor's spacing, or else that of the fit."""
        if self.stack is None or self.spacing is not None:
            return self.spacing
        return self.stack.fit_spacing()
