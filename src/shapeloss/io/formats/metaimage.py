"""MetaImage, which is ITK's own format, through SimpleITK."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapeloss.io.errors import FileError
from shapeloss.io.orientation import LPS, new_grid, split_steps
from shapeloss.io.stored import Stored, check_size

_LONGEST_HEADER = 2**16


def read(path: Path) -> Stored:
    """The voxels. ITK reports a spacing of 1 for a header that has none, so that is looked up."""
    with path.open("rb") as file:
        header, _, rest = file.read(_LONGEST_HEADER).partition(b"ElementDataFile")
    if re.match(rb" *= *(LIST\S|.*%(?!\d*d))", rest):  # ITK would return garbage, or crash
        raise FileError(
            "ITK takes the name of its data file for a list of files. Rename that file, and in "
            "the header too, so that it has no % and does not start with LIST."
        )
    reader: Any = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(_for_itk(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    check_size((*size, reader.GetNumberOfComponents()))
    if math.prod(size[3:]) > 1:
        raise FileError(f"it has the shape {size}, not that of one 2D or 3D image.")
    image = reader.Execute()

    dims = min(len(size), 3)
    layers = sitk.GetArrayFromImage(image).reshape(*size[dims - 1 :: -1], -1).T
    matrix = np.reshape(image.GetDirection(), (len(size),) * 2)[:dims, :dims]
    compressed = re.search(rb"CompressedData *= *True", header) is not None
    spaced = re.search(rb"Element(Spacing|Size)", header) is not None
    return Stored(
        layers,
        partial(_save, image, compressed, spaced),
        image.GetSpacing()[:dims] if spaced else None,
        split_steps(LPS[:, :dims] @ matrix)[1],
        LPS[:, :dims] @ image.GetOrigin()[:dims],
    )


def _save(like: Any, compressed: bool, spaced: bool, path: Path, layers: np.ndarray) -> None:
    channels = [len(layers)] * (len(layers) > 1)
    voxels = layers.T.reshape(*like.GetSize()[::-1], *channels)
    image: Any = sitk.GetImageFromArray(voxels, isVector=bool(channels))
    image.CopyInformation(like)
    for key in like.GetMetaDataKeys():
        if not key.startswith("ITK_"):  # those are the reader's notes
            image.SetMetaData(key, like.GetMetaData(key))
    sitk.WriteImage(image, _for_itk(path), compressed)
    if not spaced:  # ITK has made one up
        path.write_bytes(re.sub(rb"ElementSpacing = .*\n", b"", path.read_bytes(), count=1))


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new file, with its first voxel at the origin."""
    voxels, steps = new_grid(labels, spacing)
    lengths, directions = split_steps((LPS @ steps)[: labels.ndim])
    image: Any = sitk.GetImageFromArray(voxels.T)
    image.SetSpacing(lengths.tolist())
    image.SetDirection(directions.ravel().tolist())
    sitk.WriteImage(image, _for_itk(path), True)


def _for_itk(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError as error:  # ITK would abort the process
        raise FileError("its path is not in UTF-8, which ITK needs. Rename it.") from error
