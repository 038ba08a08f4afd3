"""How numba compiles the CPU kernels."""

import functools
from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile for calls from Python. After an edit to another file, delete `__pycache__`."""
    build = functools.partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        return build(cache=True)
    except RuntimeError:  # no folder is writable, as in many containers
        return build()


# What only kernels call compiles faster without the wrappers for Python.
_inner: Any = functools.partial(
    numba.njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
inner = _inner()

# For the body of a hot loop: no call, and no counting of references to its arrays.
inlined = _inner(forceinline=True, _nrt=False)
