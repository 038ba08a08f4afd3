"""True labels in the forms that a network's output takes. The argmax of each is correct."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from benchmarks.anatomy.data import Case
from shapeloss import signed_distance


class Forms:
    """Logits or probabilities `(C, *S)` of one case. Even logits are ±`size`."""

    def __init__(self, case: Case, classes: int, size: int, seed: int) -> None:
        self.case, self.size, self.rng = case, size, np.random.default_rng(seed)
        self.masks = torch.stack([case.labels == label for label in range(classes)])
        self.steps = np.divide(case.spacing, min(case.spacing))
        self.linear = "bilinear" if case.labels.ndim == 2 else "trilinear"

    def even(self) -> Tensor:
        return (2.0 * self.masks - 1) * self.size

    def faint_label(self) -> Tensor:
        labels = self.case.labels
        return self.even() / (1 + 2 * (labels == self.rng.choice(labels.unique()[1:])))

    def smooth(self) -> Tensor:
        sdm = signed_distance(self.masks[None], spacing=self.steps, truncate=8)[0]
        return -self.size * torch.tanh(sdm / 2) * self._field()

    def blurred(self) -> Tensor:
        shares = ndimage.gaussian_filter(self.masks.float(), [0, *1 / self.steps], truncate=3)
        return self.size * (2 * self._winning(torch.from_numpy(shares)) - 1) * self._field()

    def noisy(self) -> Tensor:
        """Logits that rise over some five voxels, with noise in each."""
        sdm = signed_distance(self.masks[None], spacing=self.steps, truncate=12)[0]
        noise = torch.from_numpy(self.rng.standard_normal(sdm.shape, np.float32))
        return self.size * self._winning(0.06 * noise - torch.tanh(sdm / 3))

    def seam(self) -> Tensor:
        return self._half_weakened(self._even_or_smooth())

    def blurred_seam(self) -> Tensor:
        return self._half_weakened(self.blurred())

    def tiles(self) -> Tensor:
        """Each axis is cut at a random place, and each tile has a scale of its own."""
        logits = self.blurred()
        cuts = [int(self.rng.uniform(0.3, 0.7) * size) for size in logits.shape[1:]]
        for tile in itertools.product(*[(slice(cut), slice(cut, None)) for cut in cuts]):
            logits[:, *tile] *= self.rng.uniform(0.2, 1)
        return logits

    def averaged(self, share: float = 0.2) -> Tensor:
        """A `share` of an ensemble's members is shifted by 1 to 4 voxels."""
        member = self._even_or_smooth().softmax(0)
        axis = int(self.rng.integers(1, member.ndim))
        rows = (torch.arange(member.shape[axis]) - int(self.rng.integers(1, 5))).clamp(min=0)
        return self._probabilities(member.lerp(member.index_select(axis, rows), share))

    def wider_vote(self) -> Tensor:
        """Two of five members see the foreground 1 to 3 voxels wider."""
        member, width = self._even_or_smooth().softmax(0), int(self.rng.integers(1, 4))
        distances, nearest = ndimage.distance_transform_edt(
            self.masks[0], self.steps, return_indices=True
        )
        sources = np.where(distances <= width, nearest, np.indices(distances.shape))
        wider = self.case._replace(labels=self.case.labels[*torch.from_numpy(sources).long()])
        other = Forms(wider, len(member), self.size, int(self.rng.integers(2**31)))
        return self._probabilities(member.lerp(other._even_or_smooth().softmax(0), 0.4))

    def resampled(self) -> Tensor:
        shape = self.case.labels.shape
        halved = F.interpolate(self.even().softmax(0)[None], [n // 2 for n in shape], mode="area")
        return self._probabilities(F.interpolate(halved, shape, mode=self.linear)[0])

    def _even_or_smooth(self) -> Tensor:
        return self.smooth() if self.rng.integers(2) else self.even()

    def _half_weakened(self, logits: Tensor) -> Tensor:
        logits[:, : logits.shape[1] // 2] *= self.rng.uniform(0.1, 0.7)
        return logits

    def _probabilities(self, shares: Tensor) -> Tensor:
        shares = self._winning(shares)
        return shares / shares.sum(0)

    def _winning(self, shares: Tensor) -> Tensor:
        """Where smoothing would wipe out a thin part, the true label still wins, but barely."""
        rival = shares.masked_fill(self.masks, -torch.inf).amax(0)
        return torch.where(self.masks, shares.maximum(rival + 0.01), shares)

    def _field(self) -> Tensor:
        """Factors `(1, *S)` that vary by 15% over 15 mm."""
        shape = self.case.labels.shape
        knots = np.multiply(shape, self.case.spacing).astype(int) // 15
        noise = torch.from_numpy(self.rng.standard_normal(knots.clip(min=2), np.float32))
        noise = F.interpolate(noise[None, None], shape, mode=self.linear)[0]
        return (0.15 * noise / noise.std()).exp()


FORMS: dict[str, Callable[[Forms], Tensor]] = {
    "Even": Forms.even,
    "Faint label": Forms.faint_label,
    "Smooth": Forms.smooth,
    "Blurred": Forms.blurred,
    "Noisy": Forms.noisy,
    "Averaged": Forms.averaged,
    "Resampled": Forms.resampled,
    "Seam": Forms.seam,
    "Blurred seam": Forms.blurred_seam,
    "Split vote": partial(Forms.averaged, share=0.4),
    "Tiles": Forms.tiles,
    "Wider vote": Forms.wider_vote,
}
