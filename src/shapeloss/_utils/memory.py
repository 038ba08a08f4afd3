"""Memory for the CPU kernels to write to."""

import numpy as np


def empty_floats(size: int) -> np.ndarray:
    """Floats that start on a cache line. Unlike torch, NumPy asks for huge pages: fewer faults."""
    memory = np.empty(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]
