"""Principal component analysis of aligned maps (Boussaid et al., section 2.1.1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shapeloss.organs.measures import overlap_with_reconstruction
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.pca import ShapeBasis

_FOLDS = 5
# A share of the variance that float32 cannot tell from none.
_NEGLIGIBLE = 1e-6


class PrincipalComponents:
    """The PCA of `aligned` `(N, C, *G)`, by way of the small `N` by `N` Gram matrix."""

    def __init__(self, aligned: Tensor, frame: Frame) -> None:
        self.frame = frame
        self.mean = aligned.mean(0).squeeze(0)
        self.centred = (aligned - self.mean).flatten(1)
        energies, mixtures = torch.linalg.eigh((self.centred @ self.centred.mT).cpu().double())
        rank = max(len(aligned) - 1, 1)
        self.variances = energies.flip(0)[:rank].clamp(min=0) / rank
        self.mixtures = mixtures.flip(1)[:, :rank].to(aligned)

    @property
    def variance_ratios(self) -> Tensor:
        """The share of the variance in each mode."""
        return self.variances / self.variances.sum().clamp(min=1e-30)

    def modes_for(self, variance: float) -> int:
        """The fewest modes that hold the share `variance`."""
        left_out = self.variances.flip(0).cumsum(0).flip(0)
        return max(int((left_out > (1 - variance + 1e-6) * left_out[0]).sum()), 1)

    def basis(self, count: int) -> ShapeBasis:
        """The mean and the first `count` modes, or all there are."""
        mixtures = self.mixtures[:, :count]
        # An eigenvector's sign is arbitrary; fix it, so that fits agree between machines.
        mixtures = mixtures * mixtures.gather(0, mixtures.abs().argmax(0, keepdim=True)).sign()
        # Repeated masks span fewer directions than were asked for. The rest are rounding errors,
        # and not orthogonal to the true modes, which they would count twice.
        mixtures = mixtures * (self.variance_ratios[:count] > _NEGLIGIBLE).to(mixtures)
        modes = F.normalize(mixtures.mT @ self.centred, dim=1).unflatten(1, self.mean.shape)
        deviations = self.variances[:count].sqrt().to(modes)
        # Losses divide by these. No mode counts as stiffer than 1% of the first, or than a
        # hundredth of a cell all over the grid.
        floor = max(0.01 * deviations[0].item(), 0.01 * self.frame.step * self.mean.numel() ** 0.5)
        return ShapeBasis(self.mean, modes, deviations.clamp(min=floor), self.frame.dims)


def cross_validate(aligned: Tensor, frame: Frame, count: int) -> tuple[Tensor, Tensor]:
    """Each map's Dice `(N, C)` and coefficients in deviations `(N, count)`, held out."""
    dice = aligned.new_empty(aligned.shape[:2])
    deviations = aligned.new_zeros(len(aligned), count)
    folds = torch.arange(len(aligned), device=aligned.device) % _FOLDS
    for fold in folds.unique():
        held_out = folds == fold
        basis = PrincipalComponents(aligned[~held_out], frame).basis(count)
        dice[held_out] = overlap_with_reconstruction(frame, basis, aligned[held_out])
        deviations[held_out, : len(basis.modes)] = (
            basis.project(aligned[held_out]) / basis.deviations
        )
    return dice, deviations
