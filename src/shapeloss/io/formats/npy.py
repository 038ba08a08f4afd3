"""NumPy's arrays."""

from pathlib import Path

import numpy as np

from shapeloss.io.stored import Stored, check_size


def read(path: Path) -> Stored:
    """The array. Nothing is unpickled."""
    array = np.lib.format.open_memmap(path, mode="r")
    check_size(array.shape)
    return Stored(np.array(array)[None], lambda target, layers: np.save(target, layers[0]))


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new file. It has no place for a spacing."""
    np.save(path, labels)
