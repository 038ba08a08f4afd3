"""`ShapeModel.complete`: read the labels, place each organ, and share out the probabilities."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
import scipy
import torch
from torch import Tensor

from shapeloss._utils.logits import read_logits
from shapeloss._utils.spacing import Spacing
from shapeloss._utils.tensors import strip_metadata
from shapeloss.geometry.components import Box, box_centre, find_pieces, grow_box
from shapeloss.geometry.sampling import Grid
from shapeloss.shape_model.completion.hypotheses import Hypotheses, list_hypotheses, match_axes
from shapeloss.shape_model.completion.observations import UNKNOWN, observe_labels, observe_opinion
from shapeloss.shape_model.completion.organs import group_pieces
from shapeloss.shape_model.completion.posterior import Posterior, ShapeSpace
from shapeloss.shape_model.completion.rendering import render
from shapeloss.shape_model.inputs import read_model_spacing, require_tensor
from shapeloss.shape_model.neighbours import reconcile
from shapeloss.shape_model.structures import Structures, select_labels

if TYPE_CHECKING:
    from shapeloss.shape_model.model import ShapeModel

# One channel is returned for each label up to the highest. Beyond this it is a marker, such as 255.
_HIGHEST_LABEL = 200
# What a sure opinion about one cell counts in the fit, as a share of a label, and the power with
# which it then votes on each voxel.
_TRUST, _VOTE = 0.3, 1.0
# No voxel is surer than this by the shape alone, so that strong evidence can overrule it.
_LEAST_PROBABILITY = 1e-3


def complete_labels(
    model: "ShapeModel",
    labels: Tensor,
    logits: Tensor | None,
    spacing: Spacing | None,
    axes: str | None,
    ignore_index: int,
) -> Tensor:
    """See `ShapeModel.complete`. The model is on the CPU, where all the work is done."""
    maps = _read_labels(labels, model.frame.dims, ignore_index)
    steps = read_model_spacing(model, spacing, maps[:, None]).float()
    to_array = match_axes(model.summary.axes, axes, model.frame.dims)
    modelled = set().union(*model.structures or [model.summary.labels or (1,)])
    classes = max(*modelled, int(maps.max()) if maps.numel() else 0) + 1
    opinions = None if logits is None else _read_opinions(logits, maps, classes)
    classes = classes if opinions is None else opinions.shape[1]
    structures = model.structures or (tuple(range(1, classes)),)

    result, space = torch.zeros(len(maps), classes, *maps.shape[1:]), ShapeSpace(model)
    for index, (out, given) in enumerate(zip(result, maps.numpy(), strict=True)):
        opinion = None if opinions is None else opinions[index]
        image = _Image(model, space, structures, given, opinion, steps[index])
        image.complete(out, to_array, f"Sample {index}" if len(maps) > 1 else "The image")
    return result.to(labels.device)


class _Image:
    """One label map `(*S,)`, with the probabilities `(classes, *S)` of an opinion, or none."""

    def __init__(
        self,
        model: "ShapeModel",
        space: ShapeSpace,
        structures: Structures,
        labels: np.ndarray,
        opinion: Tensor | None,
        spacing: Tensor,
    ) -> None:
        self.model, self.space, self.structures = model, space, structures
        self.labels, self.opinion, self.spacing = labels, opinion, spacing
        self.modelled = sorted(set().union(*structures))
        self.body = (
            (space.mean.amin(0) < 0).nonzero() - _middle(model.frame.shape)
        ) * model.frame.step
        length = (self.body.amax(0) - self.body.amin(0)).max().item()
        self.longest = 1.2 * length * model.limits.largest_scale

    def complete(self, out: Tensor, to_array: np.ndarray, name: str) -> None:
        """Write the probabilities into the zeros `out`."""
        pieces, steps = find_pieces(select_labels(self.labels, self.modelled)), self.spacing.numpy()
        if not len(pieces.sizes):
            raise ValueError(
                f"{name} has no voxel with a label of the model ({self.modelled}), so nothing "
                "places the organ. Label some of it, or leave the image out."
            )
        groups = group_pieces(pieces, steps, self.longest, name)
        if len(groups) < self.model.instances:
            warnings.warn(
                f"{name} has labels for {len(groups)} of the usual {self.model.instances} organs. "
                "Any other is returned as background, so label it too.",
                stacklevel=5,
            )
        priors = list_hypotheses(self.model, steps * self.labels.shape, to_array)
        for group in groups:
            box = grow_box(
                pieces.box(group), (0.75 * self.longest / steps).astype(int) + 1, out.shape[1:]
            )
            own = np.where((pieces.index[box] > 0) & ~pieces.mask(group, box), 0, self.labels[box])
            box, inside = self._place(own, box, priors, name)
            shares = self._share_out(inside, box)
            region = out[(slice(len(shares)), *box)]
            region.copy_(torch.maximum(region, shares))
        self._finish(out)

    def _place(
        self, own: np.ndarray, box: Box, priors: Hypotheses, name: str
    ) -> tuple[Box, Tensor]:
        """Where one organ is, and each structure's probability there."""
        frame = self.model.frame
        seen = observe_labels(own, self.structures, self._corner(box), self.spacing, frame.radius)
        posterior = self.space.infer(priors, seen)

        def draw(posterior: Posterior) -> tuple[Box, Tensor]:
            box = self._surround(posterior, seen.points[seen.inside.amax(1) > 0])
            centre = torch.as_tensor(box_centre(box, self.labels.shape)).float() * self.spacing
            crop = Grid(self.labels[box].shape, self.spacing[None])
            distance, deviation = render(self.space, posterior, seen, centre, crop)
            distance = reconcile(distance, self.model.summary, frame.truncation)
            return box, torch.special.ndtr(-distance / deviation)[0]

        box, inside = draw(posterior)
        if self.opinion is not None:
            crop = self.opinion[(slice(None), *box)]
            opinion = torch.stack([crop[list(labels)].sum(0) for labels in self.structures])
            doubt = ((inside - 0.5).abs() < 0.49).any(0) & torch.as_tensor(
                self.labels[box] == UNKNOWN
            )
            heard = observe_opinion(
                opinion, doubt, self._corner(box), self.spacing, frame.radius, _TRUST
            )
            posterior = self.space.infer(posterior.priors, seen.join(heard))
            box, inside = draw(posterior)
        if posterior.weights[posterior.priors.usual].sum() < 0.5:
            warnings.warn(
                f"{name} fits the model only if the organ lies otherwise than in the masks of the "
                "fit, and was completed so. Check the order and direction of its axes and spacing.",
                stacklevel=6,
            )
        return box, inside

    def _corner(self, box: Box) -> Tensor:
        start = torch.tensor([part.start for part in box])
        return (start - _middle(self.labels.shape)) * self.spacing

    def _surround(self, posterior: Posterior, marks: Tensor) -> Box:
        """The box that holds the marks, and nearly every shape that the posterior allows."""
        pose, _ = posterior.draw(16)
        points = (
            pose.scale[:, None, None] * self.body @ pose.rotation.mT + pose.translation[:, None]
        )
        points, margin = torch.cat([points.flatten(0, 1), marks]), self.model.frame.truncation
        ends = torch.stack([points.amin(0) - margin, points.amax(0) + margin]) / self.spacing
        start, stop = (ends + _middle(self.labels.shape)).floor().int().tolist()
        return grow_box(tuple(map(slice, start, stop)), 2, self.labels.shape)

    def _share_out(self, inside: Tensor, box: Box) -> Tensor:
        """From the structures' probabilities to the labels'. The background's stays zero."""
        kinds: dict[tuple[bool, ...], list[int]] = {}
        for label in self.modelled:
            kinds.setdefault(tuple(label in labels for labels in self.structures), []).append(label)
        shares = inside.new_zeros(self.modelled[-1] + 1, *inside.shape[1:])
        for holds, alike in kinds.items():
            around = set.intersection(
                *(set(s) for s, h in zip(self.structures, holds, strict=True) if h)
            )
            within = [
                not h and bool(around & set(s)) for s, h in zip(self.structures, holds, strict=True)
            ]
            share = inside[list(holds)].amin(0) - inside[within].sum(0)
            shares[alike] = share.clamp(min=0) * self._split(alike, box)
        return shares

    def _split(self, alike: list[int], box: Box) -> Tensor | float:
        """Among labels that the model cannot tell apart: by the opinion, or the nearest mark."""
        if len(alike) == 1:
            return 1.0
        if self.opinion is not None:
            odds = self.opinion[(alike, *box)] + 1e-9
            return odds / odds.sum(0)
        labels = self.labels[box]
        marked = select_labels(labels, alike)
        nearest = np.full_like(labels, alike[0])
        if marked.any():
            where = scipy.ndimage.distance_transform_edt(
                ~marked, self.spacing.tolist(), False, True
            )
            nearest = labels[tuple(where)]
        return torch.as_tensor(np.stack([nearest == label for label in alike])).float()

    def _finish(self, out: Tensor) -> None:
        """Add the background, let the opinion vote, and put the labels back."""
        out[0] = (1 - out.sum(0)).clamp_(min=0)
        if self.opinion is not None:
            others = [label for label in range(len(out)) if label not in self.modelled]
            out[others] = out[0].clone()
            out.clamp_(min=_LEAST_PROBABILITY).mul_((self.opinion + _LEAST_PROBABILITY) ** _VOTE)
        out /= out.sum(0)
        labels = torch.as_tensor(self.labels)
        for label, channel in enumerate(out):
            channel.masked_fill_(labels != UNKNOWN, 0).masked_fill_(labels == label, 1)


def _middle(shape: tuple[int, ...]) -> Tensor:
    return (torch.tensor(shape) - 1) / 2


def _read_labels(labels: Tensor, dims: int, ignore_index: int) -> Tensor:
    """As int16 `(B, *S)` on the CPU, with `UNKNOWN` for `ignore_index`."""
    require_tensor(labels, "labels")
    maps = strip_metadata(labels).detach().cpu()
    if maps.ndim == dims + 2 and maps.shape[1] == 1:
        maps = maps[:, 0]
    if maps.ndim != dims + 1:
        raise ValueError(
            f"This is a {dims}D model, so labels must have the shape (B, *S) or (B, 1, *S) with "
            f"{dims} spatial axes, but has {tuple(labels.shape)}. For one image, pass labels[None]."
        )
    values = maps.float().numpy()
    ignored = values == ignore_index
    wrong = ~ignored & ~((values >= 0) & (values <= _HIGHEST_LABEL) & (values == values.round()))
    if wrong.any():
        raise ValueError(
            f"labels must be whole numbers from 0 to {_HIGHEST_LABEL}, but one is "
            f"{values[wrong][0]:g}. If that marks unlabelled voxels, pass it as ignore_index."
        )
    if values.size and not ignored.any():
        raise ValueError(
            f"No voxel holds ignore_index={ignore_index}, so there is nothing to complete. If 0 "
            "also means 'not drawn', convert the labels with labels_from_slices, "
            "labels_from_scribbles or labels_from_extreme_points."
        )
    return torch.as_tensor(np.where(ignored, UNKNOWN, values).astype(np.int16))


def _read_opinions(logits: Tensor, labels: Tensor, classes: int) -> Tensor:
    logits = read_logits(logits).detach().float().cpu()
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1).clamp(max=1e4)
    if logits[:, 0].shape != labels.shape or logits.shape[1] < classes:
        raise ValueError(
            f"logits must have the shape {(len(labels), classes, *labels.shape[1:])}, or more "
            f"channels, but have {tuple(logits.shape)}."
        )
    if logits.numel() and logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-2:
        raise ValueError("logits look like probabilities. Pass probabilities.log() instead.")
    opinions = logits.softmax(1)
    if opinions.isnan().any():
        raise ValueError("logits hold NaN, or a voxel in which no class is finite.")
    return opinions
