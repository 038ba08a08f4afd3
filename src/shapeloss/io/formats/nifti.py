"""NIfTI-1 and 2, Analyze and FreeSurfer's MGH, through nibabel."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.openers import ImageOpener
from numpy.lib import recfunctions

from shapeloss.io.errors import FileError
from shapeloss.io.labels import fitting_type
from shapeloss.io.orientation import new_grid, split_steps
from shapeloss.io.stored import Stored, check_size

_UNITS = {1: 1e3, 3: 1e-3}  # NIfTI's codes for metres and microns
_VALUE_RANGE = {"cal_min", "cal_max", "glmin", "glmax"}  # 0 leaves them to the viewer


def read(path: Path) -> Stored:
    """The voxels, placed by nibabel's affine: the sform if there is one, and else the qform."""
    image: Any = nib.load(path)
    check_size(image.shape)
    if len(image.shape) < 2 or image.shape[3:4] > (1,):
        raise FileError(f"it has the shape {image.shape}, not that of one 2D or 3D image.")
    voxels = _read_voxels(image)
    if voxels.dtype.names:  # RGB
        voxels = recfunctions.structured_to_unstructured(voxels)
    dims = min(len(image.shape), 3)
    layers = np.moveaxis(voxels.reshape((*image.shape[:dims], -1), order="F"), -1, 0)

    lengths, directions = split_steps(image.affine[:3, :dims])
    # Some programs round the affine. The header's own voxel size is then the more exact.
    zooms = np.array(image.header.get_zooms()[:dims], float)
    lengths = zooms if np.allclose(zooms, lengths, rtol=0.005, atol=0) else lengths
    unit = _UNITS.get(int(image.header.get("xyzt_units", 0)) & 7, 1.0)
    save, spacing = partial(_save, image, _read_gap(image)), (unit * lengths).tolist()
    if image.header.get("qform_code") == 0 and image.header.get("sform_code") == 0:
        return Stored(layers, save, spacing)  # its affine is only nibabel's guess
    return Stored(layers, save, spacing, directions, unit * image.affine[:3, 3])


def _read_gap(image: Any) -> bytes:
    """All between a NIfTI's header and its voxels: extensions, or an atlas's label names."""
    if not getattr(image.header, "is_single", False):
        return b""
    with ImageOpener(image.get_filename()) as file:
        return file.read(image.dataobj.offset)[len(image.header.binaryblock) :]


def _read_voxels(image: Any) -> np.ndarray:
    file: Any
    with ImageOpener(image.file_map["image"].filename) as file:
        files = image.file_map | {"image": nib.FileHolder(fileobj=file)}
        voxels = np.asarray(image.from_file_map(files, mmap=False).dataobj)
        file.seek(0, os.SEEK_END)  # gzip verifies its checksum only at the end
    return voxels


def _save(like: Any, gap: bytes, path: Path, layers: np.ndarray) -> None:
    voxels, stored_type = np.moveaxis(layers, 0, -1), like.get_data_dtype()
    if stored_type.names:
        voxels = recfunctions.unstructured_to_structured(voxels, stored_type)
    else:  # a file of scaled integers reads as floats, but labels go back unscaled
        voxels = voxels.astype(fitting_type(voxels, stored_type))
    image = type(like)(voxels.reshape(like.shape, order="F"), like.affine, like.header)
    image.set_data_dtype(voxels.dtype)
    for field in _VALUE_RANGE.intersection(image.header.keys()):
        image.header[field] = 0
    if not gap:
        nib.save(image, path)
        return
    start = len(image.header.binaryblock)
    image.header.extensions.clear()
    image.header.set_data_offset(start + len(gap))
    content = image.to_bytes()
    with ImageOpener(str(path), "wb") as file:
        file.write(content[:start] + gap + content[start + len(gap) :])


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new file, with its first voxel at the origin."""
    voxels, steps = new_grid(labels, spacing)
    affine = np.eye(4)
    affine[:3, : labels.ndim] = steps
    image = nib.Nifti1Image(voxels, affine)
    image.set_qform(affine, "aligned")
    image.header.set_xyzt_units("mm")
    nib.save(image, path)
