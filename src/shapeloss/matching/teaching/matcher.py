"""A quick match of the model to a prediction, in any rotation or mirror image.

Unlike the match of `refine`, it starts from the labels, and its curvature is fixed beforehand. That
makes it cheap enough for every training step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.geometry.moments import ball_radius, measure_moments, quick_axes
from shapeloss.geometry.pose import Pose, rotated_by
from shapeloss.geometry.sampling import centred_positions, resample
from shapeloss.matching.teaching.coarse_model import CoarseModel, Shape

# The lengths of the Gauss-Newton steps. Full ones swing about a thin wall.
_RATES = (1.0, 0.7)
# Nothing pulls at the surface from further off than this, in truncations.
_BAND = 0.8
# Moving the whole surface by this many radii costs as much as one standard deviation of a mode.
_PLAY = 0.012
# Keeps a step short where the surface does not pin the pose down, as on a ball.
_DAMPING = 0.01
# The first guess moves from a label to the organ's centroid, through windows that reach this many
# half lengths of the frame. Those for a lone organ keep far blobs out, but not the other kidney.
_LONE_WINDOWS, _NARROW_WINDOWS = (1.3, 1.3), (0.75, 0.75, 0.75)
# A match counts if this share of it is in view, and if each structure has a label or is predicted
# on this share of its match. Otherwise the organ is cut, or the image lacks a structure.
_LEAST_VISIBLE, _LEAST_PREDICTED = 0.9, 0.25
# Nor does it count until the network finds the organ, at a plausible size and with this Dice. An
# earlier match lies anywhere, and would teach the true organ as background.
_LEAST_DICE = 0.65


class Matcher(Module):
    """Tries the `rotations` `(R, D, D)` of the principal axes. `None` means aligned images.

    If an image has `several` organs, it looks less far around the labels.
    """

    rotations: Tensor
    templates: Tensor
    from_misfit: Tensor
    from_prior: Tensor

    def __init__(self, model: CoarseModel, rotations: Tensor | None, several: bool) -> None:
        super().__init__()
        self.model, self.aligned = model, rotations is None
        self.windows = _NARROW_WINDOWS if several else _LONE_WINDOWS
        rotations = (torch.eye(model.frame.dims)[None] if rotations is None else rotations).cpu()
        soft = (model.mean * (-2 / model.step)).sigmoid().unflatten(1, model.shape)
        copies, poses = soft.expand(len(rotations), *soft.shape), rotated_by(rotations.float().mT)
        (metric, share), prior = model.metric(), _PLAY**2 * model.precision()
        damping = torch.diag(_DAMPING * (torch.arange(len(prior)) < model.pose_size))
        inverse = torch.linalg.inv(metric + prior + damping)
        tables = {
            "rotations": rotations,
            "templates": resample(copies, model.step, poses, model.frame.coarse_grid).flatten(1),
            # Across the surface, a difference in occupancy sums to a shift.
            "from_misfit": share * model.slopes.mT.double() @ inverse,
            "from_prior": (prior @ inverse)[model.pose_size - 1 :],
        }
        for name, table in tables.items():
            self.register_state(name, table.float(), saved=False)

    def forward(
        self, evidence: Tensor, marks: Tensor, spacing: Tensor, log_scale: Tensor
    ) -> tuple[Shape, Tensor]:
        """The shape that fits the evidence around the marks, and whether `(B,)` it counts.

        If the marks lie on several organs, it takes one of them.

        Args:
            evidence: The probability `(B, C, *S)` of each structure.
            marks: The same where it is labelled, and 0 elsewhere.
            spacing: `(B, D)`.
            log_scale: The usual one.
        """
        model, frame = self.model, self.model.frame
        shape = self._first_guess(evidence, marks.amax(1, keepdim=True), spacing)
        # The last channel says what is in view; beyond the border nothing is known.
        padded = F.pad(torch.cat([evidence, torch.ones_like(marks[:, :1])], 1), [1, 1] * frame.dims)
        for rate in _RATES:
            view = resample(padded, spacing, shape.pose, frame.coarse_grid).flatten(2)
            seen, sdm = view[:, :-1], model.distances(shape)
            inside = (sdm / -model.step).add_(0.5).clamp_(0, 1)
            visible = inside * view[:, -1:]
            excess = (visible - seen).masked_fill_(sdm.abs_() > _BAND * frame.truncation, 0)
            size = shape.pose.scale.log()[:, None] - log_scale
            pull = torch.cat([size, shape.coefficients], 1) @ self.from_prior
            shape = model.move(shape, rate * (excess.flatten(1) @ self.from_misfit - pull))
        labelled, volumes = marks.flatten(2).amax(2) > 0.5, visible.sum(2)
        shared, volume = (inside * seen).sum(2), volumes.sum(1)
        present = labelled | (shared > _LEAST_PREDICTED * volumes)
        in_view = volume > _LEAST_VISIBLE * inside.sum((1, 2))
        alike = 2 * shared.sum(1) > _LEAST_DICE * (volume + seen.sum((1, 2)))
        found = alike & (shape.pose.scale > model.scales[0])
        return shape, labelled.any(1) & present.all(1) & in_view & found

    def _first_guess(self, evidence: Tensor, marks: Tensor, spacing: Tensor) -> Shape:
        """The mean shape, at the centroid, axes and size of the evidence near the marks."""
        frame, size, whole = self.model.frame, marks.shape[2:], evidence.amax(1, keepdim=True)
        axes = [centred_positions(n, marks) * spacing[:, axis, None] for axis, n in enumerate(size)]
        # The centroid of all marks might lie between two organs.
        index, first = marks.flatten(1).argmax(1, keepdim=True), []
        for positions in axes[::-1]:
            first.append(positions.gather(1, index % positions.shape[1]))
            index = index // positions.shape[1]
        centre = torch.cat(first[::-1], 1)
        for window in self.windows:
            reach = window * max(frame.shape) * frame.step / 2
            moments = measure_moments(_fade(whole, axes, centre, reach), spacing)
            centre = moments.centroid
        scale = (ball_radius(moments) / frame.radius).clamp(*self.model.scales)
        rotation = self.rotations.expand(len(scale), -1, -1) if self.aligned else None
        if rotation is None:
            upright = Pose(quick_axes(moments.covariance), moments.centroid, scale)
            view = resample(evidence, spacing, upright, frame.coarse_grid).flatten(1)
            best = (2 * view @ self.templates.mT - self.templates.square().sum(1)).argmax(1)
            rotation = upright.rotation @ self.rotations[best]
        pose = Pose(rotation, moments.centroid, scale)
        return Shape(pose, scale.new_zeros(len(scale), self.model.num_modes))


def _fade(values: Tensor, axes: list[Tensor], centre: Tensor, reach: float) -> Tensor:
    """Keep `values` `(B, 1, *S)` within about `reach` of `centre` on every axis."""
    for axis, positions in enumerate(axes):
        offsets = ((positions - centre[:, axis, None]) / reach).square().square()
        shape = [-1 if other == axis else 1 for other in range(len(axes))]
        values = values * (-offsets.clamp(max=20)).exp().view(len(values), 1, *shape)
    return values
