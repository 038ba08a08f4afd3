"""TIFF, with ImageJ's and OME's calibrations, through tifffile."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from shapeloss.io.errors import FileError
from shapeloss.io.stored import Stored, check_size, millimetres

# Unless it is told the axes, tifffile calls the slices of an ImageJ or OME stack channels. A lone
# axis with more channels than a microscope usually has is such a stack.
_MOST_CHANNELS = 4
_LOSSLESS = ("NONE", "LZW", "PACKBITS", "ZSTD")
_IMAGEJ_TAGS = ("Info", "Labels", "LUTs")
# A UUID says in which file the voxels are, so a reader would fetch the old ones.
_OME_OF_THE_OLD_FILE = re.compile(
    r'\s(SignificantBits|UUID)="[^"]*"|<([\w:]*UUID)\b[^>]*>[^<]*</\2>'
)


def read(path: Path) -> Stored:
    """The stored numbers, whatever a viewer would make of them."""
    with tifffile.TiffFile(path) as file:
        return _read_stack(file)


def _read_stack(file: Any) -> Stored:
    _check_complete(file)
    series, page = file.series[0], file.pages.first
    if any(other.shape != series.shape for other in file.series):
        raise FileError("its pages differ in size. Save one stack in each file.")
    shape, axes = (len(file.series), *series.shape), "I" + series.axes
    check_size(shape)
    sizes = dict(zip(axes, shape, strict=True))
    stacked = [axis for axis, size in sizes.items() if size > 1 and axis not in "YXS"]
    maybe_untold = series.kind != "shaped" and page.software == "tifffile.py" and stacked == ["C"]
    if "C" in stacked and not (maybe_untold and sizes["C"] > _MOST_CHANNELS):
        raise FileError(
            f"it holds {sizes['C']} channels. Save one channel in each file, or, if they are "
            'slices, save them with the axes "ZYX".'
        )
    voxels = np.stack([each.asarray() for each in file.series]).reshape(shape)

    # Unless it is told the axes, tifffile stores 3 or 4 slices as the planes of a colour picture.
    untold = series.kind == "shaped" and "axes" not in file.shaped_metadata[0]
    colour = "S" in axes and not (untold and axes[-1] != "S")
    layers = np.moveaxis(voxels, axes.index("S"), 0) if colour else voxels[None]
    spacing = _spacing(file)
    return Stored(
        layers,
        partial(_save, axes.index("S") if colour else None, _settings(file)),
        spacing and (*[spacing[0]] * (layers.ndim - 3), *spacing[1:]),
        colour=colour,
        palette=page.colormap.T / 257 if page.photometric == 3 else None,
    )


def _check_complete(file: Any) -> None:
    """Of a file that was cut short, tifffile returns the pages that are left."""
    pages, handle = list(file.pages), file.filehandle
    ends = [sum(part) for p in pages for part in zip(p.dataoffsets, p.databytecounts, strict=False)]
    if not ends or max(ends) > handle.size:
        raise tifffile.TiffFileError("voxels are missing")
    handle.seek(file.pages.next_page_offset)
    if handle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise tifffile.TiffFileError("pages are missing")


def _spacing(file: Any) -> tuple[float, ...] | None:
    """Between pages, rows and columns. A plain TIFF's resolution is meant for printing."""
    if file.is_imagej:
        fields, (across, down) = file.imagej_metadata, file.pages.first.resolution
        steps = [fields.get("spacing", 1), down and 1 / down, across and 1 / across]
        units = [fields.get(f"{axis}unit", fields.get("unit", "")) for axis in ("z", "y", "")]
    elif file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        fields = (image[0] if isinstance(image, list) else image)["Pixels"]
        one_slice = float(len(file.pages) == 1)
        steps = [fields.get(f"PhysicalSize{a}", one_slice if a == "Z" else 0) for a in "ZYX"]
        units = [fields.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"]
    else:
        return None
    spacing = [
        step * (millimetres(str(unit)) or 0) for step, unit in zip(steps, units, strict=True)
    ]
    return tuple(spacing) if min(spacing) > 0 else None


def _settings(file: Any) -> dict[str, Any]:
    """The arguments with which tifffile writes a file like this one."""
    page = file.pages.first
    compression = getattr(page.compression, "name", "")
    settings = {
        "byteorder": file.byteorder,
        "bigtiff": file.is_bigtiff,
        "compression": page.compression if compression in _LOSSLESS else "zlib",
        "photometric": "rgb" if page.photometric == 6 else page.photometric,  # JPEG's YCbCr
        "planarconfig": page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "resolution": page.resolution,
        "resolutionunit": page.resolutionunit,
    }
    if file.is_shaped:
        return settings | {
            "metadata": {k: v for k, v in file.shaped_metadata[0].items() if k != "shape"}
        }
    if file.is_imagej:
        kept = {key: value for key, value in file.imagej_metadata.items() if key in _IMAGEJ_TAGS}
        settings["extratags"] = tifffile.imagej_metadata_tag(kept, file.byteorder)
    return settings | {"metadata": None, "description": page.description}


def _describe(description: str, kind: np.dtype) -> bytes | None:
    """An older file's description, made true of a new file with other voxels."""
    if description.startswith("ImageJ="):  # its display range
        description = re.sub(r"(?m)^(min|max)=.*\n?", "", description)
    elif description.rstrip().endswith("OME>"):
        name = {"bool": "bit", "float32": "float", "float64": "double"}.get(kind.name, kind.name)
        description = re.sub(
            r'(\s(?:Pixel)?Type=)"(u?int\d+|bit|float|double)"', rf'\1"{name}"', description
        )
        description = _OME_OF_THE_OLD_FILE.sub("", description)
    return description.encode() or None


def _save(colours: int | None, settings: dict[str, Any], path: Path, layers: np.ndarray) -> None:
    voxels = layers[0] if colours is None else np.moveaxis(layers, 0, colours)
    if "description" in settings:
        settings = settings | {"description": _describe(settings["description"], voxels.dtype)}
    tifffile.imwrite(path, voxels[0] if len(voxels) == 1 else voxels, **settings)


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new stack. With a spacing it is calibrated for ImageJ, which has no signed integers."""
    if spacing is None:
        tifffile.imwrite(path, labels, photometric="minisblack", compression="zlib")
        return
    tifffile.imwrite(
        path,
        labels if labels.dtype == np.uint8 else labels.astype(np.float32),
        imagej=True,
        resolution=(1 / spacing[-1], 1 / spacing[-2]),
        metadata={"axes": "ZYX"[-labels.ndim :], "unit": "mm", "spacing": spacing[0]},
    )
