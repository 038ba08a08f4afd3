"""The one solver that fits a shape to evidence. Nothing in it waits for the device."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.matching.space import Shape, ShapeSpace

Likelihood: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the maps `φ` `(B, N)` to `ρ'(φ)`, and a positive stand-in for `ρ''(φ)`, in each cell."""
Evidence: TypeAlias = Callable[[Shape], Likelihood]
"""Brings what is known of an image into the frame of a shape."""


class Solver(Module):
    """Minimises, over the pose and the coefficients `θ` of each shape in a batch,

        E(θ) = Σ_cells ρ(φ_θ) + ½ (θ - μ)ᵀ Λ (θ - μ)

    by Gauss-Newton steps with a fixed preconditioner `M` and an exact line search. With the
    Jacobian `J` of the `space`, the gradient `g = J ρ' + Λ (θ - μ)` and `H = J diag(ρ'') Jᵀ + Λ`,

        d = M g,    θ ← θ - d · (gᵀd) / (dᵀH d)

    `H` is never formed, so a step costs three thin matrix products. The mean `μ` of translation and
    rotation is wherever the evidence was last aligned, so there `Λ` only damps the step.

    Args:
        space: The shapes.
        precision: `Λ`, `(P, P)`.
        curvature: What `J diag(ρ'') Jᵀ` is expected to be. `M` is the inverse of their sum.
    """

    precision: Tensor
    preconditioner: Tensor

    def __init__(self, space: ShapeSpace, precision: Tensor, curvature: Tensor | float) -> None:
        super().__init__()
        self.space = space
        inverse = torch.linalg.inv(precision.double() + curvature)
        self.register_state("precision", precision.to(space.mean.dtype), saved=False)
        self.register_state("preconditioner", inverse.to(space.mean.dtype), saved=False)

    def forward(
        self,
        evidence: Evidence,
        shape: Shape,
        *,
        alignments: int = 1,
        steps: int = 1,
        log_scale: Tensor | float | None = None,
    ) -> Shape:
        """Improve `shape`.

        Args:
            evidence: Gives `ρ`.
            shape: Where to start.
            alignments: How often to resample the evidence, which is the costly part.
            steps: The steps after each, in which `φ` is taken as linear in the pose.
            log_scale: With it, `μ` is the mean shape at this size. Without, it is `shape`.
        """
        space = self.space
        for _ in range(alignments):
            likelihood, sdm = evidence(shape), space.distances(shape)
            start = sdm.new_zeros(len(sdm), len(self.precision))
            if log_scale is not None:
                size = shape.pose.scale.log()[:, None] - log_scale
                start = F.pad(torch.cat([size, shape.coefficients], 1), [space.pose_size - 1, 0])
            departure = start
            for _ in range(steps):
                first, second = likelihood(sdm)
                gradient = torch.addmm(departure @ self.precision, first, space.jacobian.mT)
                direction = gradient @ self.preconditioner
                effect = direction @ space.jacobian
                curvature = _dot(second * effect, effect) + _dot(
                    direction @ self.precision, direction
                )
                rate = _dot(gradient, direction) / curvature.clamp(min=1e-20)
                sdm, departure = sdm - rate * effect, departure - rate * direction
            shape = space.move(shape, departure - start)
        return shape


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
