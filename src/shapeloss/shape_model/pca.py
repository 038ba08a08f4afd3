"""The PCA model of aligned signed distance maps."""

from torch import Tensor, nn


class ShapeBasis(nn.Module):
    """The mean shape and its modes of variation.

    Args:
        mean: The mean aligned map: `(*G,)` for one structure, and `(C, *G)` for several.
        modes: Orthonormal modes, `(K, *mean.shape)`; zero for any that the masks did not span.
        deviations: The standard deviation of each mode's coefficient, `(K,)`, never zero.
        dims: The number of axes in `G`.
    """

    mean: Tensor
    modes: Tensor
    deviations: Tensor

    def __init__(self, mean: Tensor, modes: Tensor, deviations: Tensor, dims: int) -> None:
        super().__init__()
        self.shape = (1, *mean.shape)[-dims - 1 :]  # (C, *G)
        self.register_buffer("mean", mean)
        self.register_buffer("modes", modes)
        self.register_buffer("deviations", deviations)

    def project(self, aligned: Tensor) -> Tensor:
        """Eq. 4, `b = Wᵀ(y - ȳ)`: from `(B, C, *G)` to `(B, K)`."""
        change = aligned - self.mean.to(aligned.dtype)
        return change.flatten(1) @ self.modes.flatten(1).mT.to(change.dtype)

    def reconstruct(self, coefficients: Tensor) -> Tensor:
        """Eq. 1, `y = ȳ + Wb`: from `(B, K)` to `(B, C, *G)`."""
        change = coefficients @ self.modes.flatten(1).to(coefficients.dtype)
        return self.mean.to(change.dtype) + change.view(len(coefficients), *self.shape)

    def scaled(self) -> tuple[Tensor, Tensor]:
        """The mean `(C, *G)`, and the modes `(K, C, *G)`, each one standard deviation long."""
        modes = self.modes.flatten(1) * self.deviations[:, None]
        return self.mean.view(self.shape), modes.view(-1, *self.shape)
