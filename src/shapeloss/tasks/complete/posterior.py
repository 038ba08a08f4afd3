"""The shapes that agree with the observations, as a mixture of Gaussians over pose and modes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.distance import distance_map
from shapeloss.geometry.pose import Pose
from shapeloss.geometry.rotation import count_angles, skew
from shapeloss.geometry.sampling import sample_points
from shapeloss.shape_model.fitted import FittedModel
from shapeloss.tasks.complete.hypotheses import Hypotheses
from shapeloss.tasks.complete.observations import Observations
from shapeloss.tasks.complete.settings import Settings


class Posterior(NamedTuple):
    """Gaussians over `P` unknowns: pose, then modes, each in standard deviations of its prior.

    Attributes:
        priors: What each began as.
        mean: `(H, P)`.
        factor: Triangular, `(H, P, P)`, with `factor @ factor.mT` as the covariance.
        log_evidence: `(H,)`, the prior's weight included.
    """

    priors: Hypotheses
    mean: Tensor
    factor: Tensor
    log_evidence: Tensor

    def select(self, rows: Tensor) -> "Posterior":
        """Some of the hypotheses."""
        return Posterior(self.priors.select(rows), *(part[rows] for part in self[1:]))

    def draw(self, pairs: int) -> tuple[Pose, Tensor]:
        """Poses and coefficients of `2 * pairs` shapes. Opposite draws keep their mean exact."""
        ranks = (torch.arange(pairs).float() + 0.5) / pairs
        rows = torch.searchsorted(self.log_evidence.softmax(0).cumsum(0), ranks)
        chosen, noise = self.select(rows.repeat(2)), _noise(pairs, self.mean.shape[1], 1)
        offsets = chosen.factor @ torch.cat([noise, -noise])
        return chosen.priors.decode(chosen.mean + offsets[..., 0])


class MixtureSolver:
    """Fits a Gaussian `q = N(m, L Lᵀ)` to the posterior under each hypothesis.

    Observation `i` has the weight `wᵢ`, and the side `yᵢ`: 1 inside a structure and -1 outside.
    The unknowns `u`, whose prior is `N(0, I)`, give it the log-odds `aᵢ(u) = -distanceᵢ(u) / b` of
    lying inside, where `b` is the scale of a logistic distribution with the model's error. With
    `J = ∂a/∂u`, Gauss-Newton steps lower the free energy (Opper and Archambeau 2009)

        F(m, L) = Σᵢ wᵢ sᵢ softplus(-yᵢ aᵢ(m) / sᵢ) + KL(q ‖ N(0, I)),   sᵢ² = 1 + π/8 ‖Jᵢ L‖².

    `sᵢ` widens the sigmoid as the uncertainty of `q` does (MacKay 1992). Unlike the single best
    shape, that keeps clicks well inside their structure. A hypothesis has the evidence `exp(-F)`.

    Attributes:
        mean: The model's, `(C, *G)`. It grows on where that levels off, so far labels still count.
        modes: `(K, C, *G)`, each one standard deviation long.
        body: The cells inside the mean shape, as points `(N, D)`.
        middles: The centroid of each of its structures, `(C, D)`.
    """

    def __init__(self, model: FittedModel, settings: Settings) -> None:
        self.frame, self.settings = model.frame, settings
        mean, self.modes = (part.float() for part in model.basis.scaled())
        steps = mean.new_full((1, self.frame.dims), self.frame.step)
        exact = distance_map(mean[None] < 0, steps, None)[0]
        self.mean = mean + F.softshrink(exact, self.frame.truncation)
        middle = (mean.new_tensor(self.frame.shape) - 1) / 2
        parts = [((part <= part.min().clamp(min=0)).nonzero() - middle) for part in mean]
        self.body = torch.cat(parts) * self.frame.step
        self.middles = torch.stack([part.mean(0) for part in parts]) * self.frame.step

    def maps(self, coefficients: Tensor) -> Tensor:
        """The aligned maps `(H, C, *G)`."""
        return self.mean + torch.tensordot(coefficients, self.modes, 1)

    def start(self, priors: Hypotheses, seen: Observations) -> Posterior:
        """Take the marks' centre for a measurement of the organ's.

        Clicks say little else, so it enters their prior. An outline only starts there. But it
        hardly shows where along the organ it was cut, so a single slice may be the middle one.
        """
        marks, radius, settings = seen.marks, self.frame.radius, self.settings
        middle = seen.inside.sum(0) @ self.middles / seen.inside.sum()
        every_axis = torch.ones(self.frame.dims, dtype=torch.bool)

        def centred(priors: Hypotheses, error: float, axes: Tensor) -> Hypotheses:
            places = marks.mean(0) - priors.rotation @ middle
            return priors.measure(places, error * radius, axes, radius)

        if not seen.on_outline.any():
            priors = centred(priors, settings.marks_error, every_axis)
        elif (flat := marks.amax(0) - marks.amin(0) < settings.slice_error * radius).any():
            aimed = centred(priors.select(priors.usual), settings.slice_error, flat)
            priors = Hypotheses(*map(torch.cat, zip(priors, aimed, strict=True)))
        copies = torch.where(priors.usual, settings.starts, 1)
        priors = priors._replace(log_weight=priors.log_weight - copies.float().log())
        priors = priors.select(torch.repeat_interleave(copies))
        near, modes = centred(priors, settings.marks_error, every_axis), [0, len(self.modes)]
        # Half of the variance that is left lies between the starts, and half within each.
        deviation = near.spread / priors.spread
        scatter = deviation * _noise(*deviation.shape) * priors.usual[:, None] / math.sqrt(2)
        mean = F.pad((near.centre - priors.centre) / priors.spread + scatter, modes)
        factor = F.pad(deviation, modes, value=1.0).diag_embed() / math.sqrt(2)
        return Posterior(priors, mean, factor, priors.log_weight)

    def fit(self, now: Posterior, seen: Observations) -> Posterior:
        """Improve every hypothesis briefly, and the best ones to the end."""
        for _ in range(2):
            for _ in range(self.settings.steps):
                now = self.step(now, seen)
            order = now.log_evidence.argsort(descending=True, stable=True)
            now = now.select(order[: self.settings.kept])
        return now

    def step(self, now: Posterior, seen: Observations) -> Posterior:
        """One Gauss-Newton step. The evidence is that of the Gaussian before it."""
        odds, jacobian = self.log_odds(now.priors, now.mean, seen.points)
        side = 2 * seen.inside.T.flatten() - 1
        weights = seen.weights.repeat(seen.inside.shape[1])
        widening = (1 + math.pi / 8 * (jacobian @ now.factor).square().sum(2)).sqrt()
        margin = side * odds / widening
        misfit = (weights * widening * F.softplus(-margin)).sum(1)
        squares = now.mean.square().sum(1) + now.factor.square().sum((1, 2))
        divergence = squares / 2 - now.factor.diagonal(dim1=1, dim2=2).log().sum(1)  # KL + P/2

        wrong = (-margin).sigmoid()
        # Far on the wrong side the true curvature vanishes, and a step would overshoot.
        curvature = torch.maximum(wrong * (1 - wrong), wrong / (2 + margin.abs())) / widening
        hessian = (jacobian * (weights * curvature)[..., None]).mT.double() @ jacobian.double()
        identity = torch.eye(hessian.shape[1], dtype=hessian.dtype)
        lower = torch.linalg.cholesky(hessian + identity)
        factor = torch.linalg.solve_triangular(lower, identity, upper=False).mT.float()
        gradient = now.mean - ((weights * side * wrong)[:, None] @ jacobian)[:, 0]
        mean = now.mean - (factor @ (factor.mT @ gradient[..., None]))[..., 0]
        energy = (misfit + divergence) / torch.where(now.priors.usual, 1, self.settings.convincing)
        return Posterior(now.priors, mean, factor, now.priors.log_weight - energy)

    def log_odds(
        self, priors: Hypotheses, unknowns: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """That each point is in each structure, `(H, C * M)`, and the Jacobian `(H, C * M, P)`."""
        dims, step, count = self.frame.dims, self.frame.step, len(unknowns)
        pose, coefficients = priors.decode(unknowns)
        arms, scale = points - pose.translation[:, None], pose.scale[:, None, None]
        aligned = arms @ pose.rotation / scale
        offsets = F.pad(torch.eye(dims).float() * step / 2, [0, 0, 1, 0])
        probes = (aligned[:, None] + offsets[:, None]).flatten(1, 2)
        half = (points.new_tensor(self.frame.shape) - 1) * step / 2
        beyond = (probes.abs() - half).clamp(min=0).norm(dim=2)[:, None]
        values = sample_points(self.maps(coefficients), step, probes) + beyond
        values = values.unflatten(2, (dims + 1, -1))
        distance = values[:, :, 0] * scale
        normals = (values[:, :, 1:] - values[:, :, :1]).mT / (step / 2) @ pose.rotation.mT[:, None]

        generators = skew(torch.eye(count_angles(dims)).float())
        by_rotation = torch.einsum("hcmi,aij,hmj->hcma", normals, generators, arms)
        by_scale = (normals * arms[:, None]).sum(3) - distance
        by_pose = torch.cat([normals, by_rotation, by_scale[..., None]], 3)
        modes = sample_points(self.modes.flatten(0, 1)[None], step, aligned.reshape(1, -1, dims))
        by_modes = modes.view(*self.modes.shape[:2], count, -1).permute(2, 1, 3, 0)
        columns = [by_pose * priors.spread[:, None, None], -by_modes * scale[..., None]]
        width = self.settings.model_error * self.frame.radius * math.sqrt(3) / math.pi
        return -distance.flatten(1) / width, torch.cat(columns, 3).flatten(1, 2) / width


def _noise(*shape: int) -> Tensor:
    """The same on every call."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
