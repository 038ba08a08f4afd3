"""Reading and writing one file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.inputs.labels import Image, as_array
from shapeloss.io.drafts import write_through_draft
from shapeloss.io.errors import blaming
from shapeloss.io.formats import IMAGE_SUFFIXES, MASK_SUFFIXES, format_of
from shapeloss.io.label_file import LabelFile
from shapeloss.io.labels import copy_labels, white_of
from shapeloss.io.layers import brightness
from shapeloss.metrics.masks import require_one_case


def read_mask(
    path: str | os.PathLike[str], *, segment: str | None = None
) -> tuple[np.ndarray, tuple[float, ...] | None]:
    """Read a label file: NIfTI, Analyze, MGH, NRRD, MetaImage, PNG, TIFF or `.npy`.

    A volume's axes grow towards the patient's right, anterior and superior, however it was stored.
    A single slice has rows, then columns. TIFF stacks, `.npy` files and NIfTI files with neither
    qform nor sform have no orientation, and stay as stored. A mask of 0 and 255 reads as 0 and 1.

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
    file = LabelFile(Path(path), segment)
    return (file.labels > 0).view(np.uint8) if white_of(file.labels) else file.labels, file.spacing


def write_mask(
    path: str | os.PathLike[str],
    labels: Image,
    *,
    like: str | os.PathLike[str] | None = None,
    segment: str | None = None,
    spacing: Sequence[float] | None = None,
) -> None:
    """Write a label file, undoing all that `read_mask` does.

    Args:
        path: Its name gives the format. An older file is replaced in one step.
        labels: 2D or 3D whole numbers, with the axes that `read_mask` gives.
        like: A mask or a scan in the same format. The new file gets its orientation, header and
            palette, and its number type if the labels fit. If it holds only 0 and 255, and the
            labels only 0 and 1, then 1 is written as 255.
        segment: The one segment of `like` that the labels replace. Where another segment of the
            same layer lies, that one stays.
        spacing: Without `like`: a voxel's size in millimetres, for the formats that store one.

    Examples:
        >>> write_mask("first.nii.gz", np.eye(3), spacing=(0.5, 2.0))
        >>> labels, _ = read_mask("first.nii.gz")
        >>> write_mask("second.nii.gz", 2 * labels, like="first.nii.gz")
        >>> labels, spacing = read_mask("second.nii.gz")
        >>> labels.diagonal().tolist(), spacing
        ([2, 2, 2], (0.5, 2.0))
    """
    path = Path(path)
    with blaming(path, "write"):
        values = as_array(labels)
        require_one_case(values)
        values, writer = copy_labels(values), format_of(path, MASK_SUFFIXES)
        if np.abs(values).max() >= 2**31:
            raise ValueError("its labels do not fit in 32 bits. Number them from 1.")
        if (like is None and segment is not None) or (like is not None and spacing is not None):
            raise ValueError("segment needs like, and spacing is for a file without like.")
        if like is None:
            steps = None if spacing is None else spacing_tuple(spacing, values.ndim)
            values = values if values.dtype == np.uint8 else values.astype(np.int32)
            write_through_draft(path, lambda draft: writer.create(draft, values, steps))
            return
    template = LabelFile(Path(like), segment)
    stored = template.stored
    white = None if segment else white_of(stored.layers[0])
    if white and values.min() >= 0 and values.max() <= 1:
        values = values.astype(np.uint16) * white
    template.write(path, values)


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
    file = LabelFile(Path(path), known=IMAGE_SUFFIXES)
    with blaming(file.path):
        image = file.orientation.apply(brightness(file.stored))
    return np.array(image, dtype=np.float32, order="C"), file.spacing
