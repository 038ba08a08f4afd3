"""Catching, without a GPU, what would make a host wait for one."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_STALLS = ("_local_scalar_dense", "nonzero", "lift_fresh", "_linalg_check_errors", "_linalg_eigh")


class ForbidStalls(TorchDispatchMode):
    """Fails on the operations that make a host wait for its device, or upload from it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name not in _STALLS
        if name == "index":
            assert not any(index is not None and index.dtype == torch.bool for index in args[1])
        result = func(*args, **(kwargs or {}))
        if name == "_to_copy":
            assert result.device == args[0].device
        return result
