"""How often a loss met an organ that it could use."""

import torch
from torch import Tensor

from shapeloss._utils.module import Module
from shapeloss.organs.exposure import Status


class Coverage(Module):
    """Counts each `Status` for `M` models, whose values' names start with `prefixes`."""

    counts: Tensor

    def __init__(self, prefixes: list[str]) -> None:
        super().__init__()
        self.prefixes = prefixes
        counts = torch.zeros(len(prefixes), len(Status), dtype=torch.long)
        self.register_state("counts", counts, saved=False)

    def add(self, status: Tensor) -> None:
        """Count `(B, I, M)` organs. An absent one after the first is only room for an instance."""
        found = status[..., None] == torch.arange(len(Status), device=status.device)
        found[:, 1:, :, int(Status.ABSENT)].zero_()
        self.counts.add_(found.sum((0, 1)))

    def shares(self, reset: bool) -> dict[str, float]:
        """Each model's share of each `Status`."""
        shares = (self.counts / self.counts.sum(1, keepdim=True).clamp(min=1)).tolist()
        if reset:
            self.counts.zero_()
        return {
            prefix + status.name.lower(): row[status]
            for prefix, row in zip(self.prefixes, shares, strict=True)
            for status in Status
        }
