"""What a step would ask of an accelerator, counted on `meta` tensors. These are no timings."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


class Counts(NamedTuple):
    """The kernel launches, and the memory that the graph keeps, over the logits' size."""

    launches: int
    kept: float


class _CountLaunches(TorchDispatchMode):
    """Every operation but views and allocations, and what the library's operators launch."""

    launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "distance_map":  # for each axis its steps, a survey and a pass; and the limits
            self.launches += 3 * (args[0].ndim - 2) + 1
        elif name == "voxel_sums":  # the kernel, and the sum of its partial sums
            self.launches += 2
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches += 1
        return func(*args, **(kwargs or {}))


def count(criterion: nn.Module, shape: torch.Size) -> Counts:
    """Count a forward and a backward pass on logits of this shape."""
    criterion = copy.deepcopy(criterion)
    logits = torch.empty(shape, device="meta", requires_grad=True)
    labels = torch.empty(shape[0], 1, *shape[2:], dtype=torch.long, device="meta")
    criterion(logits, labels)  # the first call moves the loss
    own = [getattr(m, name) for m in criterion.modules() for name in getattr(m, "_state", ())]
    kept: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t), _CountLaunches() as counter:
        criterion(logits, labels).backward()
    storages = {t.untyped_storage() for t in kept} - {t.untyped_storage() for t in [logits, *own]}
    return Counts(counter.launches, sum(s.nbytes() for s in storages) / logits.nbytes)
