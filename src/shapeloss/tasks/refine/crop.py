"""The box around one organ of a prediction, and how sure the network is in it."""

import numpy as np

from shapeloss._utils.words import Remark
from shapeloss.geometry.components import Box, box_margins, grow_box
from shapeloss.inputs.labels import select_labels
from shapeloss.organs.finder import NEAR
from shapeloss.organs.instance import Instance
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.refine.classes import Classes, usual_margin
from shapeloss.tasks.refine.prediction import Prediction, Voxels
from shapeloss.tasks.refine.settings import Refining


class Crop:
    """One organ, with room for the parts that the network missed.

    Margins count against those usual in the same crop, so the scale of the logits does not matter.

    Attributes:
        labels: As the network gave them.
        own: The organ's voxels.
        locked: Those of other organs, and of classes that the model does not describe.
        logits: Of the background and the labels of the model, `(K, *box)`.
        margins: The lead of each voxel's best logit over the next.
        typical: The organ's usual margin.
        usual: At each voxel, the same or that of its label, whichever is less. A network may be
            less sure of a tumour than of its kidney.
        weak: Voxels whose margin falls well short of that.
        notes: What was mended, and what was left alone.
    """

    def __init__(
        self,
        model: FittedModel,
        prediction: Prediction,
        classes: Classes,
        organ: Instance,
        spacing: tuple[float, ...],
        settings: Refining,
    ) -> None:
        self.model, self.classes, self.spacing, self.settings = model, classes, spacing, settings
        self.shape = prediction.labels.shape
        room = np.ceil(NEAR * model.frame.radius / np.array(spacing)).astype(int)
        self.box: Box = grow_box(organ.box, room, self.shape)
        self.labels = prediction.labels[self.box].copy()
        self.own = np.pad(organ.masks.any(0), box_margins(organ.box, self.box))
        self.locked = (self.labels != 0) & ~self.own
        logits = prediction.logits(self.box, classes.labels)
        self.logits, self.margins = logits[:-1], classes.margins(logits)
        self.typical = usual_margin(self.margins[self.own])
        self.usual = np.full_like(self.margins, self.typical)
        for label in classes.labels:
            if (mask := (self.labels == label) & ~self.locked).any():
                self.usual[mask] = min(usual_margin(self.margins[mask]), self.typical)
        self.weak = (self.margins < settings.weak * self.usual) & ~self.locked
        self.notes: list[Remark] = []

    def masks(self) -> np.ndarray:
        """The organ's structures, `(C, *box)`."""
        return np.stack([select_labels(self.labels, s) & self.own for s in self.classes.structures])

    def voxels(self, mask: np.ndarray) -> Voxels:
        """The indices of a mask of the crop, in the whole image."""
        return tuple(axis + part.start for axis, part in zip(mask.nonzero(), self.box, strict=True))
