"""Two ways to try Triton's kernels without a card: interpret them, or only compile them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest


@contextmanager
def interpreter():
    """Gives `call(function, *arguments)`, in another process: Triton picks its mode on import."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def traffic(function, *arguments):
    """For the interpreter's process: the bytes that a call's kernels load and store."""
    from triton.runtime.interpreter import InterpreterBuilder

    moved = []

    def counted(access, mask_at):
        def count(builder, pointers, *rest, **options):
            wanted = np.broadcast_to(rest[mask_at].data, pointers.data.shape)
            moved.append(
                np.count_nonzero(wanted) * pointers.get_element_ty().primitive_bitwidth // 8
            )
            return access(builder, pointers, *rest, **options)

        return count

    with pytest.MonkeyPatch.context() as patch:
        for name, mask_at in [("create_masked_load", 0), ("create_masked_store", 1)]:
            patch.setattr(
                InterpreterBuilder, name, counted(getattr(InterpreterBuilder, name), mask_at)
            )
        function(*arguments)
    return sum(moved)


@contextmanager
def compiler(capability):
    """Within it, a launch compiles its kernel as for a card, and adds it to the list it gives."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # the key of a kernel's cache
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(triton.runtime.driver), "active", driver, raising=False)
        patch.setitem(vars(triton.runtime.driver), "active", driver)  # up to Triton 3.3
        patch.setattr(triton.JITFunction, "run", compile_only)
        yield compiled
