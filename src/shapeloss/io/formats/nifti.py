"""NIfTI-1 and 2, Analyze and FreeSurfer's MGH, through nibabel."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.openers import ImageOpener
from numpy.lib import recfunctions

from shapeloss.io.orientation import new_grid, split_steps
from shapeloss.io.stored import Stored, check_size

_UNITS = {1: 1e3, 3: 1e-3}  # NIfTI's codes for metres and microns


def read(path: Path) -> Stored:
    """The voxels, placed by nibabel's affine: the sform if there is one, and else the qform."""
    image: Any = nib.load(path)
    check_size(image.shape)
    if len(image.shape) < 2 or image.shape[3:4] > (1,):
        raise ValueError(f"it has the shape {image.shape}, not that of one 2D or 3D image.")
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
    save = partial(_save, image)
    return Stored(layers, save, (unit * lengths).tolist(), directions, unit * image.affine[:3, 3])


def _read_voxels(image: Any) -> np.ndarray:
    file: Any
    with ImageOpener(image.file_map["image"].filename) as file:
        files = image.file_map | {"image": nib.FileHolder(fileobj=file)}
        voxels = np.asarray(image.from_file_map(files, mmap=False).dataobj)
        file.seek(0, os.SEEK_END)  # gzip verifies its checksum only at the end
    return voxels


def _save(like: Any, path: Path, layers: np.ndarray) -> None:
    voxels, stored_type = np.moveaxis(layers, 0, -1), like.get_data_dtype()
    if stored_type.names:
        voxels = recfunctions.unstructured_to_structured(voxels, stored_type)
    else:  # a file of scaled integers reads as floats, but labels go back unscaled
        same_type = voxels.astype(stored_type)
        voxels = same_type if np.array_equal(same_type, voxels) else voxels.astype(np.int32)
    image = type(like)(voxels.reshape(like.shape, order="F"), like.affine, like.header)
    image.set_data_dtype(voxels.dtype)
    nib.save(image, path)


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new file, with its first voxel at the origin."""
    voxels, steps = new_grid(labels, spacing or (1.0,) * labels.ndim)
    affine = np.eye(4)
    affine[:3, : labels.ndim] = steps
    image = nib.Nifti1Image(voxels, affine)
    image.set_qform(affine, "aligned")
    image.header.set_xyzt_units("mm")
    nib.save(image, path)
