"""One partly labelled image, and where its organs are."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shapeloss._utils.errors import OptionError
from shapeloss.geometry.components import (
    Box,
    bounding_box,
    box_centre,
    find_pieces,
    grow_box,
    nest_box,
)
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.sampling import Grid
from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.shape_model.structures import Structures, unite
from shapeloss.tasks.complete.hypotheses import Hypotheses
from shapeloss.tasks.complete.observations import (
    UNKNOWN,
    Observations,
    observe_labels,
    observe_prediction,
)
from shapeloss.tasks.complete.organs import OrganSizes
from shapeloss.tasks.complete.posterior import MixtureSolver, Posterior
from shapeloss.tasks.complete.rendering import keep_volume, render
from shapeloss.tasks.complete.settings import Settings


class RoughGuessWarning(UserWarning):
    """The labels are too few to place an organ."""


class UnusualAxesWarning(UserWarning):
    """The labels fit the model only along other axes than those of its masks."""


@dataclass(frozen=True)
class PartialImage:
    """A label map `(*S,)`, with the probabilities `(classes, *S)` of its logits if it has any."""

    name: str
    labels: np.ndarray
    predicted: Tensor | None
    spacing: Tensor
    structures: Structures
    model: FittedModel
    solver: MixtureSolver
    settings: Settings

    def find_organs(
        self, priors: Hypotheses, sizes: OrganSizes, least: int
    ) -> Iterator[tuple[Box, Tensor]]:
        """Each organ's box, and the probability `(C, *box)` of each structure there."""
        modelled, steps = list(unite(self.structures)), self.spacing.numpy()
        marked = select_labels(self.labels, modelled)
        if (around := bounding_box(marked)) is None:
            raise OptionError(
                f"{self.name} has no voxel with a label of the model ({modelled}), so nothing "
                "places the organ. Label some of it, or name the drawn labels with ",
                "labels",
            )
        pieces = find_pieces(marked[around])
        groups = sizes.group(pieces, steps, self.name)
        if len(groups) < least:
            raise OptionError(
                f"{self.name} has labels for {len(groups)} of {least} organs, and any other would "
                "become background. Label each; or, if the image shows no more, give ",
                "instances",
                len(groups),
                ".",
            )
        for group in groups:
            # Labels count as far off as an organ that holds these marks can extend.
            box = nest_box(pieces.box(group), around)
            spare = (sizes.widths.max() / steps - self.labels[box].shape).clip(min=0)
            margins = np.ceil(spare + self.model.frame.truncation / steps).astype(int)
            box = grow_box(box, margins, self.labels.shape)
            marked[around] = (pieces.index > 0) & ~pieces.mask(group)  # the other organs
            own = np.where(marked[box], 0, self.labels[box])
            yield self._place(observe_labels(own, self.structures, *self._geometry(box)), priors)

    def _place(self, seen: Observations, priors: Hypotheses) -> tuple[Box, Tensor]:
        posterior = self.solver.fit(self.solver.start(priors, seen), seen)
        box, inside, volumes = self._render(posterior, seen)
        if self.predicted is not None:
            crop = self.predicted[(slice(None), *box)]
            predicted = torch.stack([crop[list(labels)].sum(0) for labels in self.structures])
            uncertain = (torch.minimum(inside, 1 - inside) > self.settings.negligible).any(0)
            uncertain &= torch.as_tensor(self.labels[box] == UNKNOWN)
            more = observe_prediction(predicted, uncertain, *self._geometry(box))
            both = Observations(*map(torch.cat, zip(seen, more, strict=True)))
            posterior = self.solver.fit(posterior, both)
            box, inside, volumes = self._render(posterior, seen)
        if posterior.log_evidence.softmax(0)[posterior.priors.usual].sum() < 0.5:
            warnings.warn(
                f"{self.name} fits the model only if the organ lies otherwise than in the masks of "
                "the fit, and was completed so. Check the order and direction of its axes and "
                "spacing.",
                UnusualAxesWarning,
                stacklevel=2,
            )
        organ = inside.amax(0)
        if (organ > 0.5).sum() < self.settings.least_overlap * organ.sum():
            warnings.warn(
                f"{self.name} has too few labels to place the organ, so the result is a rough "
                "guess. Add a slice, extreme points or more clicks.",
                RoughGuessWarning,
                stacklevel=2,
            )
        return box, keep_volume(inside, volumes, self.settings.negligible)

    def _render(self, posterior: Posterior, seen: Observations) -> tuple[Box, Tensor, Tensor]:
        """A box around the marks and the shapes that fit, their probability in it, and volumes."""
        frame, (pose, coefficients) = self.model.frame, posterior.draw(self.settings.draws)
        bodies = pose.scale[:, None, None] * self.solver.body @ pose.rotation.mT
        bodies = (bodies + pose.translation[:, None]).flatten(0, 1)
        low, high = torch.cat([bodies, seen.marks]).aminmax(dim=0)
        ends = torch.stack([low - frame.truncation, high + frame.truncation])
        ends = (ends / self.spacing + self._middle).floor().int()
        box = grow_box(tuple(map(slice, *ends.tolist())), 2, self.labels.shape)

        centre = torch.as_tensor(box_centre(box, self.labels.shape)).float() * self.spacing
        distance, deviation, volumes = render(
            self.solver.maps(coefficients),
            Pose(pose.rotation, pose.translation - centre, pose.scale),
            frame,
            seen._replace(points=seen.points - centre),
            Grid(self.labels[box].shape, self.spacing[None]),
            self.settings,
        )
        distance = reconcile(distance, self.model.summary, frame.truncation)
        return box, torch.special.ndtr(-distance / deviation)[0], volumes

    @property
    def _middle(self) -> Tensor:
        return (self.spacing.new_tensor(self.labels.shape) - 1) / 2

    def _geometry(self, box: Box) -> tuple[Tensor, Tensor, float, Settings]:
        """Where the box's first voxel lies, the spacing, the organ's radius and the settings."""
        corner = (torch.tensor([part.start for part in box]) - self._middle) * self.spacing
        return corner, self.spacing, self.model.frame.radius, self.settings
