"""The labels that `refine` may exchange, and by how much one of them wins."""

import math

import numpy as np
import torch
from torch import Tensor

from shapeloss.shape_model.structures import Structures, unite


class Classes:
    """The background and the labels of a model's structures.

    Attributes:
        labels: `K` of them, in order.
        members: Whether each is in each structure, `(K, C)`.
        kinds: The rows of labels that are in the same structures. The background's come first.
    """

    def __init__(self, structures: Structures) -> None:
        self.structures, self.labels = structures, [0, *unite(structures)]
        self.members = torch.tensor([[label in s for s in structures] for label in self.labels])
        patterns = self.members.unique(dim=0)
        self.kinds = [(self.members == row).all(1).nonzero()[:, 0].tolist() for row in patterns]

    def margins(self, logits: Tensor) -> np.ndarray:
        """By how much the likeliest kind beats the next, given `Prediction.logits`."""
        best, second = logits[-1], torch.full_like(logits[0], -math.inf)
        for rows in self.kinds:
            own = logits[rows[0]] if len(rows) == 1 else logits[rows].amax(0)
            best, second = torch.maximum(best, own), torch.maximum(second, torch.minimum(best, own))
        return (best - second).numpy()

    def depths(self, sdm: Tensor) -> Tensor:
        """How deep in each class these distance maps put a voxel: from `(C, ...)` to `(K, ...)`."""
        signs = 1 - 2 * self.members.view(*self.members.shape, *[1] * (sdm.ndim - 1))
        return torch.stack([(sdm * sign).amin(0) for sign in signs])


def usual_margin(margins: np.ndarray) -> float:
    """Their upper quartile, since in a poor prediction the median voxel is unsure itself."""
    sample = margins[:: len(margins) // 100_000 + 1]  # plenty, and quick to sort
    return float(np.quantile(sample, 0.75, method="higher"))
