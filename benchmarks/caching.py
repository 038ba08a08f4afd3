"""Results that are computed once, however many processes ask for them."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from shapeloss._utils.files import write_atomically

CACHE = Path(__file__).parent / "cache"


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """Load tensors and plain values from `path`, computing and saving them first if need be."""
    with lock(path):
        if not path.exists():
            buffer = io.BytesIO()
            torch.save(compute(), buffer)
            write_atomically(path, buffer.getvalue())
    return torch.load(path, map_location="cpu", weights_only=True)


def lock(path: Path, *, wait: bool = True) -> FileLock:
    """The right to make `path`. It ends with the process, so a crash leaves nothing stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock", blocking=wait)
