"""Choose a reader by a file's name, and put that name in every error."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shapeloss.io.labels import as_labels
from shapeloss.io.limits import check_size
from shapeloss.io.pictures import read_grey_picture, read_label_picture
from shapeloss.io.segments import select_segments
from shapeloss.io.volumes import VOLUME_READERS, Volume, read_volume

_MASK_SUFFIXES = (*VOLUME_READERS, ".png", ".tif", ".tiff", ".npy")
_IMAGE_SUFFIXES = (*_MASK_SUFFIXES, ".jpg", ".jpeg")


def read_mask(
    path: str | os.PathLike[str], *, segment: str | None = None
) -> tuple[np.ndarray, tuple[float, ...] | None]:
    """Read a label file: NIfTI, NRRD, Slicer's `.seg.nrrd`, MHA, PNG, TIFF or `.npy`.

    A volume's axes grow towards the patient's right, anterior and superior, however it was stored.
    A single slice has rows, then columns. TIFF stacks and `.npy` files have no orientation, and
    stay as stored. A mask of 0 and 255 reads as 0 and 1.

    Args:
        path: The file.
        segment: The name of one segment of a `.seg.nrrd` file, to be read as 0 and 1.

    Returns:
        The 2D or 3D labels, as uint8 if they fit and as int64 otherwise, and the spacing along each
        axis in millimetres, or `None` for a file that has none.

    Raises:
        ValueError: The file is broken, or holds something other than labels.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/mask.npy", [[0.0, 255.0]])
        ...     read_mask(f"{folder}/mask.npy")
        (array([[0, 1]], dtype=uint8), None)
    """
    path = Path(path)
    with _blaming(path):
        volume = _read(path, labels=True)
        return as_labels(select_segments(volume, segment)), volume.spacing


def read_image(path: str | os.PathLike[str]) -> tuple[np.ndarray, tuple[float, ...] | None]:
    """Read a grey image, oriented as `read_mask` orients its mask. JPEG is allowed too.

    Returns:
        The stored intensities as float32, and the spacing or `None`. A colour picture gives its
        brightness.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/scan.npy", [[0.5, 255.0]])
        ...     read_image(f"{folder}/scan.npy")[0].tolist()
        [[0.5, 255.0]]
    """
    path = Path(path)
    with _blaming(path):
        volume = _read(path, labels=False)
        return np.array(volume.only_layer(), dtype=np.float32, order="C"), volume.spacing


def list_masks(folder: str | os.PathLike[str]) -> list[Path]:
    """The files in `folder` whose names `read_mask` accepts, sorted.

    Hidden files such as `._scan.nii.gz`, other kinds of file and subfolders are passed over.

    Raises:
        ValueError: There is no such file in the folder.
    """
    paths = [
        path
        for path in sorted(Path(folder).iterdir())
        if _suffix(path) in _MASK_SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    ]
    if not paths:
        raise ValueError(
            f"{folder} holds no masks: no name in it ends in {', '.join(_MASK_SUFFIXES)}. "
            "Subfolders are not searched."
        )
    return paths


def _suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def _read(path: Path, *, labels: bool) -> Volume:
    suffix, known = _suffix(path), _MASK_SUFFIXES if labels else _IMAGE_SUFFIXES
    if suffix not in known:
        raise ValueError(f"its name ends in none of {', '.join(known)}. Convert it to one of them.")
    if suffix in VOLUME_READERS:
        return read_volume(path, suffix)
    if suffix == ".npy":
        array, spacing = _map_array(path), None
    else:
        array, spacing = read_label_picture(path) if labels else read_grey_picture(path)
    while array.ndim > 2 and 1 in array.shape:
        axis = array.shape.index(1)
        array, spacing = array.squeeze(axis), spacing and spacing[:axis] + spacing[axis + 1 :]
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not a 2D or 3D image.")
    return Volume(array[None], spacing, {})


def _map_array(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"it is truncated, damaged or not a plain array ({error}).") from error
    check_size(array.shape)
    return array


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
