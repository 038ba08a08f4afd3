"""Whether the Triton kernels can run."""

import functools
import importlib.util
import warnings

import torch


@functools.cache
def triton_works(device: torch.device) -> bool:
    """Triton is missing on Windows, and needs a C compiler, which slim containers lack."""
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        import triton

        probe = torch.empty(1, device=device)
        with torch.cuda.device_of(probe):
            triton.jit(_idle)[(1,)](probe)
    except Exception as error:  # it has no one type of error for a failed build
        warnings.warn(
            f"Triton cannot build a kernel here ({error}), so losses and distance maps use plain "
            "torch, which is slower. Install a C compiler and Python's headers.",
            stacklevel=2,
        )
        return False
    return True


def _idle(pointer):  # type: ignore[no-untyped-def]
    pass
