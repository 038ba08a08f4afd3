"""NIfTI, NRRD and MHA, through SimpleITK."""

import gzip
import math
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shapeloss._utils.extras import needs_extra
from shapeloss.io.limits import check_size

VOLUME_READERS = {
    ".nii": "NiftiImageIO",
    ".nii.gz": "NiftiImageIO",
    ".nrrd": "NrrdImageIO",
    ".mha": "MetaImageIO",
}


class Volume(NamedTuple):
    """A file's content: `layers` is `(L, *S)`, with one layer per value that a voxel holds."""

    layers: np.ndarray
    spacing: tuple[float, ...] | None
    header: dict[str, str]

    def only_layer(self) -> np.ndarray:
        """The one value of each voxel. Grey stored as RGB counts as one."""
        if any(not np.array_equal(layer, self.layers[0]) for layer in self.layers[1:]):
            raise ValueError(
                f"it holds {len(self.layers)} values per voxel, as colours or channels. Save one "
                "value per voxel."
            )
        return self.layers[0]


def read_volume(path: Path, suffix: str) -> Volume:
    """Read a volume with its axes towards R, A, S, or a single slice as rows and columns."""
    # ITK gets a copy with a plain name. Given `a.nii.gz` it would read the voxels of `a.nii` beside
    # it; it refuses `.NII.gz`; and a name that is not UTF-8 aborts the process.
    with tempfile.TemporaryDirectory() as folder:
        return _read_with_itk(shutil.copyfile(path, Path(folder, "volume" + suffix)), suffix)


def _read_with_itk(path: Path, suffix: str) -> Volume:
    with needs_extra("io"):
        import SimpleITK as sitk

    reader: Any = sitk.ImageFileReader()
    reader.SetImageIO(VOLUME_READERS[suffix])
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        check_size((*size, reader.GetNumberOfComponents()))
        if sum(length > 1 for length in size[:3]) < 2 or math.prod(size[3:]) > 1:
            raise ValueError(f"it has the shape {size}, not that of one 2D or 3D image.")
        if suffix.startswith(".nii"):
            _check_nifti_is_complete(path, reader, compressed=suffix.endswith(".gz"))
        image = reader.Execute()
    except (RuntimeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        if "orthonormal" in str(error):
            raise ValueError("its axes are sheared. Resample it to a rectangular grid.") from error
        kind = "NIfTI-1" if suffix.startswith(".nii") else suffix
        raise ValueError(f"it is truncated, damaged or not a {kind} file.") from error

    header = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    voxels = sitk.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1).T
    if voxels.dtype.kind == "c":
        raise ValueError("it holds complex numbers. Save their magnitude.")
    direction = np.reshape(image.GetDirection(), (image.GetDimension(),) * 2)
    return Volume(*_orient(voxels, image.GetSpacing(), direction), header)


def _orient(
    layers: np.ndarray, spacing: tuple[float, ...], direction: np.ndarray
) -> tuple[np.ndarray, tuple[float, ...]]:
    """Permute and flip `(L, *S)`. The columns of `direction` are the stored axes, in LPS."""
    from scipy.optimize import linear_sum_assignment

    stored = np.array([axis for axis, length in enumerate(layers.shape[1:]) if length > 1])
    # An oblique axis goes to the nearest anatomical one; nothing is interpolated.
    anatomical, nearest = linear_sum_assignment(np.abs(direction[:3, stored]), maximize=True)
    backwards = direction[anatomical, stored[nearest]] < 0
    if len(stored) == 3:
        backwards ^= np.array([True, True, False])  # from LPS to RAS
    else:
        nearest, backwards = nearest[::-1], backwards[::-1]  # rows first, as ITK saves pictures
    layers = layers.reshape(len(layers), *(layers.shape[1 + axis] for axis in stored))
    layers = np.flip(layers.transpose(0, *(1 + nearest)), tuple(1 + np.flatnonzero(backwards)))
    # NIfTI keeps spacing in float32: six digits make the formats agree.
    return layers, tuple(float(f"{spacing[axis]:.6g}") for axis in stored[nearest])


def _check_nifti_is_complete(path: Path, reader: Any, *, compressed: bool) -> None:
    """ITK fills in what a NIfTI file lacks, in silence."""
    voxels = math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
    declared = int(float(reader.GetMetaData("vox_offset"))) + voxels
    with (gzip.open if compressed else open)(path, "rb") as file:
        found = file.seek(0, os.SEEK_END)
    if found < declared:
        raise ValueError(f"it is truncated, with {found:,} of its {declared:,} bytes.")
