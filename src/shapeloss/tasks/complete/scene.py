"""One partly labelled image, and where its organs are."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shapeloss.geometry.components import (
    Box,
    bounding_box,
    box_centre,
    find_pieces,
    grow_box,
    nest_box,
)
from shapeloss.geometry.sampling import Grid
from shapeloss.inputs.labels import select_labels
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.shape_model.structures import Structures
from shapeloss.tasks.complete.hypotheses import Hypotheses, centre_on
from shapeloss.tasks.complete.observations import (
    UNKNOWN,
    Observations,
    observe_labels,
    observe_opinion,
)
from shapeloss.tasks.complete.organs import group_pieces
from shapeloss.tasks.complete.posterior import Posterior, ShapeSpace
from shapeloss.tasks.complete.rendering import keep_volume, render

# Labels count up to this many lengths of the longest organ away from an organ's own.
_REACH = 0.75
# An opinion is heard where the labels leave at least this probability of the other answer.
_LEAST_DOUBT = 0.01
# The shapes that fit should have at least this share of their volume in common.
_LEAST_PLACED = 0.6


@dataclass(frozen=True)
class Scene:
    """A label map `(*S,)`, and the probabilities `(classes, *S)` of an opinion, or none."""

    name: str
    labels: np.ndarray
    opinion: Tensor | None
    spacing: Tensor
    structures: Structures
    space: ShapeSpace

    def find_organs(
        self, priors: Hypotheses, to_array: np.ndarray, least: int
    ) -> Iterator[tuple[Box, Tensor]]:
        """Each organ's box, and the probability `(C, *box)` of each structure there."""
        modelled, steps = sorted(set().union(*self.structures)), self.spacing.numpy()
        marked = select_labels(self.labels, modelled)
        if (around := bounding_box(marked)) is None:
            raise ValueError(
                f"{self.name} has no voxel with a label of the model ({modelled}), so nothing "
                "places the organ. Label some of it, or leave the image out."
            )
        pieces, widths = find_pieces(marked[around]), self.space.widths(priors).numpy()
        ellipsoids = self.space.ellipsoids(to_array)
        groups = group_pieces(pieces, steps, widths, ellipsoids, least, self.name)
        if len(groups) < least:
            raise ValueError(
                f"{self.name} has labels for {len(groups)} of {least} organs, and any other would "
                "become background. Label each; or, if the image shows no more, set instances to "
                f"{len(groups)}."
            )
        margins = (_REACH * widths.max() / steps).astype(int) + 1
        for group in groups:
            box = grow_box(nest_box(pieces.box(group), around), margins, self.labels.shape)
            marked[around] = (pieces.index > 0) & ~pieces.mask(group)  # the other organs
            own = np.where(marked[box], 0, self.labels[box])
            yield self._place(observe_labels(own, self.structures, *self._geometry(box)), priors)

    def _place(self, seen: Observations, priors: Hypotheses) -> tuple[Box, Tensor]:
        priors = centre_on(priors, seen, self.space.middles, self.space.frame.radius)
        posterior = self.space.infer(priors, seen)
        box, inside = self._draw(posterior, seen)
        if self.opinion is not None:
            crop = self.opinion[(slice(None), *box)]
            opinion = torch.stack([crop[list(labels)].sum(0) for labels in self.structures])
            doubt = (torch.minimum(inside, 1 - inside) > _LEAST_DOUBT).any(0)
            doubt &= torch.as_tensor(self.labels[box] == UNKNOWN)
            heard = observe_opinion(opinion, doubt, *self._geometry(box))
            posterior = self.space.infer(posterior.priors, seen.join(heard))
            box, inside = self._draw(posterior, seen)
        if posterior.weights[posterior.priors.usual].sum() < 0.5:
            self._warn(
                "fits the model only if the organ lies otherwise than in the masks of the fit, and "
                "was completed so. Check the order and direction of its axes and spacing."
            )
        organ = inside.amax(0)
        if (organ > 0.5).sum() < _LEAST_PLACED * organ.sum():
            self._warn(
                "has too few labels to place the organ, so the result is a rough guess. Add a "
                "slice, extreme points or more clicks."
            )
        return box, keep_volume(inside)

    def _draw(self, posterior: Posterior, seen: Observations) -> tuple[Box, Tensor]:
        """Render in the box that holds the organ's labels, and nearly every shape that fits."""
        pose, margin = posterior.draw()[0], self.space.frame.truncation
        bodies = pose.scale[:, None, None] * self.space.body @ pose.rotation.mT
        bodies = (bodies + pose.translation[:, None]).flatten(0, 1)
        low, high = torch.cat([bodies, seen.marks]).aminmax(dim=0)
        ends = torch.stack([low - margin, high + margin]) / self.spacing + self._middle
        box = grow_box(tuple(map(slice, *ends.floor().int().tolist())), 2, self.labels.shape)

        centre = torch.as_tensor(box_centre(box, self.labels.shape)).float() * self.spacing
        crop = Grid(self.labels[box].shape, self.spacing[None])
        distance, deviation = render(self.space, posterior, seen, centre, crop)
        distance = reconcile(distance, self.space.summary, margin)
        return box, torch.special.ndtr(-distance / deviation)[0]

    @property
    def _middle(self) -> Tensor:
        return (self.spacing.new_tensor(self.labels.shape) - 1) / 2

    def _geometry(self, box: Box) -> tuple[Tensor, Tensor, float]:
        """Where the box's first voxel lies, the spacing, and the organ's radius."""
        start = torch.tensor([part.start for part in box])
        return (start - self._middle) * self.spacing, self.spacing, self.space.frame.radius

    def _warn(self, text: str) -> None:
        warnings.warn(f"{self.name} {text}", stacklevel=2)
