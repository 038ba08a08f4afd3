"""The shapes that agree with the observations, as a mixture of Gaussians over pose and modes.

A point lies inside with the probability `sigmoid(-distance / width)`. Each hypothesis gets the
Gaussian that fits its posterior best (variational inference, Opper and Archambeau 2009), by
Gauss-Newton steps. Unlike the single best shape, that keeps clicks well inside their structure.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.rotation import count_angles, rotation_matrix, skew
from shapeloss.geometry.sampling import sample_points
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.hypotheses import Hypotheses
from shapeloss.tasks.complete.observations import Observations

# Of the sigmoid, in radii: about the model's error on masks that it has not seen.
_WIDTH = 0.03
# All hypotheses take a few steps. Then the best of the usual ones, and of the others, go on.
_FIRST_STEPS, _LAST_STEPS, _USUAL_KEPT, _OTHERS_KEPT = 4, 6, 20, 4
# An odd organ fits some odd pose by chance. So that pose counts only if it cuts the cost to this.
_CONVINCING = 0.7
# In standard deviations of the prior. The linear model holds no further.
_LONGEST_STEP = 2.5
# The modes stretch an organ by up to this, beyond what its scale does.
_LONGEST_SHAPE = 1.2


class Posterior(NamedTuple):
    """Gaussians over `P` unknowns: pose, then modes, each in standard deviations of its prior.

    Attributes:
        priors: What each began as.
        mean: `(H, P)`.
        root: `(H, P, P)`, with `root @ root.mT` as the covariance.
        log_evidence: `(H,)`, the prior's weight included.
    """

    priors: Hypotheses
    mean: Tensor
    root: Tensor
    log_evidence: Tensor

    @property
    def weights(self) -> Tensor:
        """The probability of each hypothesis."""
        return self.log_evidence.softmax(0)

    def select(self, rows: Tensor) -> "Posterior":
        """Some of the hypotheses."""
        priors = Hypotheses(*(part[rows] for part in self.priors))
        return Posterior(priors, *(part[rows] for part in self[1:]))

    def draw(self, pairs: int = 16) -> tuple[Pose, Tensor]:
        """Poses and coefficients of `2 * pairs` shapes. Opposite draws keep their mean exact."""
        ranks = (torch.arange(pairs).float() + 0.5) / pairs
        chosen = self.select(torch.searchsorted(self.weights.cumsum(0), ranks).repeat(2))
        noise = _noise(pairs, self.mean.shape[1])
        noise = torch.cat([noise, -noise])[..., None]
        return _decode(chosen.priors, chosen.mean + (chosen.root @ noise)[..., 0])


class ShapeSpace:
    """A model's mean `(C, *G)` and modes `(K, C, *G)`, each mode one standard deviation long.

    The mean keeps growing where the model's levels off, so that a far label still pulls.

    Attributes:
        body: The cells inside the mean shape, as points `(N, D)`.
        middles: The centroid of each of its structures, `(C, D)`.
        stretch: How many times as long the longest plausible organ is.
    """

    def __init__(self, model: FittedModel) -> None:
        basis, self.frame, self.summary = model.basis, model.frame, model.summary
        mean, self.modes = (part.float() for part in basis.scaled())
        steps = mean.new_full((1, self.frame.dims), self.frame.step)
        exact = distance_map(mean[None] < 0, steps, None)[0]
        self.mean = mean + F.softshrink(exact, self.frame.truncation)
        middle = (mean.new_tensor(self.frame.shape) - 1) / 2
        parts = [((part <= part.min().clamp(min=0)).nonzero() - middle) for part in mean]
        self.body = torch.cat(parts) * self.frame.step
        self.middles = torch.stack([part.mean(0) for part in parts]) * self.frame.step
        self.stretch = _LONGEST_SHAPE * model.limits.largest_scale

    def maps(self, coefficients: Tensor) -> Tensor:
        """The aligned maps `(H, C, *G)`."""
        return self.mean + torch.tensordot(coefficients, self.modes, 1)

    def widths(self, priors: Hypotheses) -> Tensor:
        """The most that one organ spans along each axis `(D,)`, if it lies as usual."""
        low, high = (self.body @ priors.rotation[priors.usual].mT).aminmax(dim=1)
        upright = (high - low).amax(0)
        # A tilt, of up to 2.5 standard deviations, turns some of its length into width.
        tilt = (2.5 * priors.spread[priors.usual, self.frame.dims : -1].mean()).clamp(max=1)
        tilted = torch.hypot(upright, tilt * upright.max() / _LONGEST_SHAPE)
        return self.stretch * tilted.clamp(max=upright.max())

    def ellipsoids(self, to_array: np.ndarray) -> np.ndarray:
        """For each organ of the fit, the map `(N, D, D)` that gives its diameters the length 1."""
        dims = self.frame.dims
        variances, axes = np.linalg.eigh(np.cov(self.body.numpy().T, bias=True))
        diameters = 2 * np.sqrt((dims + 2) * variances.clip(min=0)) + self.frame.step
        turned = (to_array @ self.summary.rotations @ axes).swapaxes(1, 2)
        return turned / diameters[:, None] / self.summary.scales[:, None, None]

    def infer(self, priors: Hypotheses, seen: Observations) -> Posterior:
        """Fit every hypothesis briefly, and the best ones to the end."""
        now = self._start(priors, seen)
        for _ in range(_FIRST_STEPS):
            now = self._improve(now, seen)
        order = now.log_evidence.argsort(descending=True, stable=True)
        usual = now.priors.usual[order]
        now = now.select(torch.cat([order[usual][:_USUAL_KEPT], order[~usual][:_OTHERS_KEPT]]))
        for _ in range(_LAST_STEPS):
            now = self._improve(now, seen)
        cost, usual = now.priors.log_weight - now.log_evidence, now.priors.usual
        return now.select(usual | (cost < _CONVINCING * cost[usual].min()))

    def _start(self, priors: Hypotheses, seen: Observations) -> Posterior:
        """Near the labels, and scattered as widely as they leave open."""
        dims, (count, size) = self.frame.dims, priors.centre.shape
        start = 0.7 * _noise(count, size) * priors.usual[:, None]
        weights = seen.inside.amax(1) * seen.weights
        middle = weights @ seen.points / weights.sum()
        # The labels' centre is one more measurement of the organ's, good to half a radius.
        spread, error = priors.spread[:, :dims], self.frame.radius / 2
        narrowing = error / (spread.square() + error**2).sqrt()
        pull = (1 - narrowing.square()) * (middle - priors.centre[:, :dims]) / spread
        start[:, :dims] = pull + narrowing * start[:, :dims]
        modes = len(self.modes)
        root = torch.diag_embed(F.pad(narrowing, [0, size - dims + modes], value=1.0)) / 2
        return Posterior(priors, F.pad(start, [0, modes]), root, priors.log_weight)

    def _improve(self, now: Posterior, seen: Observations) -> Posterior:
        """One step. The evidence is that of the Gaussian before it."""
        odds, slopes = self._log_odds(now, seen.points)
        sign = 2 * seen.inside.T.flatten() - 1
        weights = seen.weights.repeat(seen.inside.shape[1])
        # A sigmoid under Gaussian noise is close to a wider sigmoid (MacKay 1992).
        widening = (1 + math.pi / 8 * (slopes @ now.root).square().sum(2)).sqrt()
        margin = sign * odds / widening
        misfit = (weights * widening * F.softplus(-margin)).sum(1)
        log_volume = now.root.diagonal(dim1=1, dim2=2).log().sum(1)
        surprise = (now.mean.square().sum(1) + now.root.square().sum((1, 2))) / 2 - log_volume

        wrong = (-margin).sigmoid()
        # Far on the wrong side the true curvature vanishes, and a step would overshoot.
        bend = torch.maximum(wrong * (1 - wrong), wrong / (2 + margin.abs()))
        curvature = (slopes * (weights * bend / widening)[..., None]).mT.double() @ slopes.double()
        identity = torch.eye(curvature.shape[1], dtype=curvature.dtype)
        lower = torch.linalg.cholesky(curvature + identity)
        root = torch.linalg.solve_triangular(lower, identity, upper=False).mT.float()
        pull = ((weights * sign * wrong)[:, None] @ slopes)[:, 0] - now.mean
        step = (root @ (root.mT @ pull[..., None]))[..., 0].renorm(2, 0, _LONGEST_STEP)
        evidence = now.priors.log_weight - misfit - surprise
        return Posterior(now.priors, now.mean + step, root, evidence)

    def _log_odds(self, now: Posterior, points: Tensor) -> tuple[Tensor, Tensor]:
        """That each point is in each structure, `(H, C * M)`, and its slopes `(H, C * M, P)`."""
        dims, step, count = self.frame.dims, self.frame.step, len(now.mean)
        pose, coefficients = _decode(now.priors, now.mean)
        arms, scale = points - pose.translation[:, None], pose.scale[:, None, None]
        aligned = arms @ pose.rotation / scale
        nudges = F.pad(torch.eye(dims).float() * step / 2, [0, 0, 1, 0])
        probes = (aligned[:, None] + nudges[:, None]).flatten(1, 2)
        half = (points.new_tensor(self.frame.shape) - 1) * step / 2
        beyond = (probes.abs() - half).clamp(min=0).norm(dim=2)[:, None]
        values = sample_points(self.maps(coefficients), step, probes) + beyond
        values = values.unflatten(2, (dims + 1, -1))
        distance = values[:, :, 0] * scale
        normals = (values[:, :, 1:] - values[:, :, :1]).mT / (step / 2) @ pose.rotation.mT[:, None]

        generators = skew(torch.eye(count_angles(dims)).float())
        by_rotation = torch.einsum("hcmi,aij,hmj->hcma", normals, generators, arms)
        by_rotation = by_rotation @ now.priors.hinges[:, None]
        by_scale = (normals * arms[:, None]).sum(3) - distance
        by_pose = torch.cat([normals, by_rotation, by_scale[..., None]], 3)
        modes = sample_points(self.modes.flatten(0, 1)[None], step, aligned.reshape(1, -1, dims))
        by_modes = modes.view(*self.modes.shape[:2], count, -1).permute(2, 1, 3, 0)
        slopes = [by_pose * now.priors.spread[:, None, None], -by_modes * scale[..., None]]
        width = _WIDTH * self.frame.radius
        return -distance.flatten(1) / width, torch.cat(slopes, 3).flatten(1, 2) / width


def _noise(*shape: int) -> Tensor:
    """The same on every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _decode(priors: Hypotheses, unknowns: Tensor) -> tuple[Pose, Tensor]:
    dims, size = priors.rotation.shape[1], priors.centre.shape[1]
    parameters = priors.centre + priors.spread * unknowns[:, :size]
    turn = (priors.hinges @ parameters[:, dims:-1, None])[..., 0]
    rotation = rotation_matrix(turn) @ priors.rotation
    return Pose(rotation, parameters[:, :dims], parameters[:, -1].exp()), unknowns[:, size:]
