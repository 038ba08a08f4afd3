"""From a batch to its shape features: which organs the target shows whole, and how they differ."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shapeloss._utils.checks import Problem
from shapeloss._utils.module import Module
from shapeloss._utils.tensors import as_integers, indices
from shapeloss.distance.soft import straight_through
from shapeloss.geometry.components import NEGLIGIBLE_SHARE, count_topology
from shapeloss.geometry.moments import ball_radius, measure_moments
from shapeloss.geometry.pose import Pose, pose_difference
from shapeloss.geometry.sampling import per_sample
from shapeloss.losses._batch import Batch
from shapeloss.losses._coverage import Coverage
from shapeloss.losses._organs import Organs
from shapeloss.losses._views import Views, as_images, find_views, take
from shapeloss.organs.exposure import Status, is_cut
from shapeloss.organs.finder import PAIR_VOLUME
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.shape_model.limits import ABSURD_SIZE
from shapeloss.shape_model.stack import ModelStack, stack_padded
from shapeloss.shape_model.structures import Structures

Align: TypeAlias = Literal["own", "target"]

# By how much an organ may be wider or narrower than any in the fit, and count as the same organ:
# well beyond the 1.4 of scaling augmentation.
_SIZE_TOLERANCE = 2.5
# Patches often hold small fragments, so it takes many absurdly small organs to blame the units.
_SMALL_ORGANS, _SMALL_PER_ORDINARY = 20, 4


class Targets(NamedTuple):
    """The `N` organs of a target, each in its view.

    Attributes:
        views: Where they lie.
        labels: Those of each structure of each model, `(M, Q, L)`, padded with -1.
        sdm: Their maps, `(N, Q, *shape)`.
        known: Where a structure is not ignored, like `sdm`; `None` for everywhere.
        covariance: `(N, D, D)`.
        rotation: The flip of the principal axes that fits the model best, `(N, D, D)`.
        whole: `(B, I, M)`.
    """

    views: Views
    labels: Tensor
    sdm: Tensor
    known: Tensor | None
    covariance: Tensor
    rotation: Tensor
    whole: Tensor


class Encoder(Module):
    """Computes `φ(prediction) - φ(target)` for all models. Terms that share one share its work.

    Args:
        organs: The models.
        align: As for `ShapeFeatureLoss`.
    """

    _sizes_seen: Tensor  # organs of an ordinary size, and absurdly small and large ones
    _most_for_one: Tensor
    _margins: Tensor
    _rows: Tensor  # each structure's place among the second head's maps, (M, Q)

    def __init__(self, organs: Organs, align: Align) -> None:
        super().__init__()
        if align not in ("own", "target"):
            raise ValueError(f"align must be 'own' or 'target', but is {align!r}.")
        models = organs.models
        self.organs, self.align, self.stack = organs, align, ModelStack(models)
        self.coverage = Coverage(organs.prefixes)
        # There is always room for a second, so that a model of one kidney serves for both.
        self.instances = max(2, *(model.instances for model in models))
        for name, tensor in {
            "_sizes_seen": torch.zeros(3, dtype=torch.long),
            "_most_for_one": torch.tensor([_most_for_one(model) for model in models]),
            "_margins": torch.tensor([model.reach for model in models]),
            "_rows": stack_padded(torch.arange(sum(organs.sizes)).split(organs.sizes), -1),
        }.items():
            self.register_state(name, tensor, saved=False)

    def differences(
        self, batch: Batch, structures: list[Structures], target_sdm: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each organ's pose parameters and then modes `(B, I, M, n)`, and whether it is whole."""
        targets = self.targets(batch, structures, target_sdm)
        key = ("differences", self._rows)  # a tensor of its own stands for this encoder
        return batch.share(key, lambda: self._differences(batch, targets)), targets.whole

    def targets(
        self, batch: Batch, structures: list[Structures], sdm: Tensor | None = None
    ) -> Targets:
        """Find and judge the target's organs. `sdm` holds their maps, if the caller has those."""
        counting = self.training and torch.is_grad_enabled() and not batch.coarse
        key = ("targets", self._rows)
        return batch.share(key, lambda: self._targets(batch, structures, sdm, counting))

    def _differences(self, batch: Batch, targets: Targets) -> Tensor:
        """Eq. 3 and 4. The predictions and the targets pass through the STN as one batch."""
        views, own, count = targets.views, self.align == "own", len(targets.sdm)
        sdm = self._predicted(batch, targets)
        maps = torch.cat([sdm, targets.sdm])
        spacing, centre, covariance, rotation = (
            torch.cat([part, part])
            for part in (views.spacing, views.centre, targets.covariance, targets.rotation)
        )
        poses = self.stack.place(maps, spacing, centre, covariance, rotation, as_published=own)
        predicted = poses.select(slice(count))
        true = Pose(*(part[count:].detach() for part in poses))
        moved = pose_difference(predicted, true, self.stack.frames(targets.sdm).radius[:, None])

        whole = targets.whole.flatten()
        if own:
            aligned = self.stack.align(sdm, views.spacing, predicted, whole)
            wanted = self.stack.align(targets.sdm, views.spacing, true, whole)
        else:  # one resampling serves both
            both = torch.cat([sdm, targets.sdm], 1)
            aligned, wanted = self.stack.align(both, views.spacing, true, whole).chunk(2, 1)
        deformed = self.stack.project(aligned - wanted)
        return torch.cat([moved, deformed], 1).unflatten(0, views.layout)

    def _predicted(self, batch: Batch, targets: Targets) -> Tensor:
        """The second head's maps, or else those of the probabilities. Ignored voxels are right."""
        views, labels, known = targets.views, targets.labels, targets.known
        if batch.sdm is not None:
            sdm = self._take_maps(views, batch.predicted_distances(sum(self.organs.sizes)))
            return sdm if known is None else torch.where(known, sdm, targets.sdm)
        volumes, slots = batch.kept_probabilities(self.organs.channels(batch))
        p = take(views, volumes, slots[(labels.flatten(1) - int(batch.sigmoid)).clamp(min=0)])
        p = as_images(views, _unite(p, labels, batch.sigmoid), 0.0)
        sdm = batch.distances_of(p > 0.5, self.organs.reach, spacing=views.spacing)
        return straight_through(sdm, p, views.spacing)

    @torch.no_grad()
    def _targets(
        self, batch: Batch, structures: list[Structures], sdm: Tensor | None, counting: bool
    ) -> Targets:
        labels = _label_table(structures, batch.raw.device)
        margins = self._margins if self.align == "target" else None
        views = find_views(batch, labels.flatten(1), self._most_for_one, self.instances, margins)
        channels, values = labels.flatten(1) - int(batch.sigmoid), batch.target.values
        member = take(views, values, channels)
        if not values.is_floating_point():
            member = member == labels.flatten(1)[:, :, None]
        inside = _unite(member, labels, batch.sigmoid)
        inside = as_images(views, inside > 0.5 if inside.is_floating_point() else inside, False)
        known = None
        if batch.valid is not None:
            hidden = ~take(views, batch.valid, channels)
            hidden = hidden if hidden.shape[3] == 1 else _unite(hidden, labels, True)
            known = ~as_images(views, hidden, False)

        if batch.sdm is None:  # made just as the prediction's is, so that equal masks cost nothing
            sdm = batch.distances_of(inside, self.organs.reach, spacing=views.spacing)
        else:
            in_a_row = tuple(structure for own in structures for structure in own)
            sdm = batch.distances(in_a_row, self.organs.reach) if sdm is None else sdm
            sdm = self._take_maps(views, sdm)
        return Targets(
            views, labels, sdm, known, *self._judge(batch, views, inside, sdm, known, counting)
        )

    def _judge(
        self, batch: Batch, views: Views, inside: Tensor, sdm: Tensor, known: Tensor | None,
        counting: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """The organs' covariances and rotations, and which of them are whole."""
        spacing, frames = views.spacing, self.stack.frames(sdm)
        mask = inside if inside.shape[1] == 1 else inside.amax(1, keepdim=True)
        moments = measure_moments(mask.to(sdm.dtype), spacing)
        rotation, overlap = self.stack.orient(sdm, spacing, moments)

        outside, contact = ~mask, None
        if known is not None:
            touching = (sdm < per_sample(0.51 * spacing.amax(1), sdm)) & ~known
            outside, contact = outside & known, touching.amax(1, keepdim=True)
        voxels = moments.volume / spacing.prod(1)
        present = (voxels > 0.5) & as_integers(outside.flatten(1)).amax(1).bool()
        cut, alike = is_cut(mask, spacing, hidden_contact=contact), overlap >= frames.least_overlap
        scale = ball_radius(moments) / frames.radius
        beyond = torch.stack([frames.smallest_scale / scale, scale / frames.largest_scale])
        ordinary = beyond.amax(0) < _SIZE_TOLERANCE
        # Below 200 voxels a mask is label noise, which says nothing about units.
        absurd = present & alike & ~cut & (voxels > 200) & (beyond > ABSURD_SIZE)
        self._require_units(batch, present & ordinary, absurd, counting)

        status = torch.where(alike & ordinary, int(Status.WHOLE), int(Status.MISFIT))
        status.masked_fill_(cut, int(Status.CUT)).masked_fill_(~present, int(Status.ABSENT))
        status = status.view(views.layout)
        if counting:
            self.coverage.add(status)
        return moments.covariance, rotation, status == int(Status.WHOLE)

    def _require_units(
        self, batch: Batch, ordinary: Tensor, absurd: Tensor, counting: bool
    ) -> None:
        """Blame the units for an absurd size only if it is the rule in the training so far."""
        counts = torch.cat([ordinary[None], absurd]).sum(1)
        usual, small, large = (
            self._sizes_seen.add_(counts) if counting else self._sizes_seen + counts
        )
        mostly = torch.stack([small > _SMALL_ORGANS + _SMALL_PER_ORDINARY * usual, large > usual])
        finest, radius = batch.spacing.amin().expand(2), self.organs.models[0].frame.radius
        batch.require(~(mostly & (counts[1:] > 0)), Problem.UNITS, finest, radius)

    def _take_maps(self, views: Views, sdm: Tensor) -> Tensor:
        """From one map for each structure, `(B, K, *S)`, to `(N, Q, *shape)`."""
        maps, reach = take(views, sdm, self._rows), self.organs.reach
        if len(set(self.organs.sizes)) > 1:
            maps = torch.where(self._rows[:, :, None] >= 0, maps, reach)
        return as_images(views, maps, reach)


def _label_table(structures: list[Structures], device: torch.device) -> Tensor:
    """`(M, Q, L)`, padded with -1."""
    rows = max([len(own) for own in structures])
    columns = max([len(labels) for own in structures for labels in own])
    flat: list[int] = []
    for own in structures:
        for labels in (*own, *[()] * (rows - len(own))):
            flat += [*labels, *[-1] * (columns - len(labels))]
    return indices(flat, device).view(-1, rows, columns)


def _unite(values: Tensor, labels: Tensor, overlapping: bool) -> Tensor:
    """From each label's values `(B, I, M, Q L, P)` to each structure's, `(B, I, M, Q, P)`."""
    values = values * (labels.flatten(1)[:, :, None] > 0) if labels[0].numel() > 1 else values
    if labels.shape[2] == 1:
        return values
    values = values.unflatten(3, labels.shape[1:])
    return values.amax(4) if overlapping or values.dtype == torch.bool else values.sum(4)


def _most_for_one(model: FittedModel) -> float:
    union = model.transformer.reference.cpu().numpy() < 0
    if count_topology(union, NEGLIGIBLE_SHARE)[0] > 1:  # such as both lungs, as one shape
        return math.inf
    return 0.0 if model.instances > 1 else PAIR_VOLUME * model.frame.volume
