"""NRRD, with 3D Slicer's segmentations, through pynrrd."""

import gzip
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from shapeloss.io.errors import FileError
from shapeloss.io.orientation import LPS, new_grid, split_steps
from shapeloss.io.stored import Stored, check_size, millimetres

_SPATIAL_KINDS = ("domain", "space", "none", "???")
_TO_RAS = {
    **dict.fromkeys(["right-anterior-superior", "ras"], np.eye(3)),
    **dict.fromkeys(["left-anterior-superior", "las"], np.diag([-1.0, 1.0, 1.0])),
}
_OFFSET = "Segmentation_ReferenceImageExtentOffset"
_OF_THE_OLD_VOXELS = re.compile(
    r"(type|endian|encoding|data ?file|(line|byte) ?skip|(old ?)?(min|max)): "
)


def read(path: Path) -> Stored:
    """The voxels. A file that names no space counts in LPS, as it does in ITK and Slicer."""
    with path.open("rb") as file:
        # pynrrd would drop the accents from the names of segments, so it is handed text.
        raw_lines = itertools.takewhile(bytes.strip, file)
        lines = [line.decode(errors="surrogateescape").rstrip() for line in raw_lines]
        header = nrrd.read_header(lines or [""])
        check_size(header.get("sizes", ()))
        voxels = nrrd.read_data(header, file, str(path))
    return _describe(lines, header, voxels)


def _describe(lines: list[str], header: dict[str, Any], voxels: np.ndarray) -> Stored:
    # Older Slicers stacked their segments along a fourth axis of space.
    spatial = [axis for axis in range(voxels.ndim) if _is_spatial(header, axis)][:3]
    listed = [axis for axis in range(voxels.ndim) if axis not in spatial]
    if len(spatial) not in (2, 3) or len(listed) > 1:
        raise FileError(f"it has the shape {voxels.shape}, not that of one 2D or 3D image.")
    layers = np.moveaxis(voxels, listed[0], 0) if listed else voxels[None]
    fields = {key: value for key, value in header.items() if isinstance(value, str)}
    save = partial(_save, lines, header["encoding"] != "raw", listed)
    placed = "space origin" in header and "space directions" in header
    pad = partial(_pad, lines, header, voxels, spatial) if placed else None
    with_fields = partial(_amend, lines, voxels, separator=":=")
    geometry = _geometry(header, spatial)
    return Stored(layers, save, *geometry, fields=fields, pad=pad, with_fields=with_fields)


def _amend(
    lines: list[str], voxels: np.ndarray, changes: Mapping[str, str], separator: str = ""
) -> Stored:
    """The file in which the lines that start with these keys have these values."""
    added = {key + separator: value for key, value in changes.items()}
    edited = [
        next((key + added.pop(key) for key in list(added) if line.startswith(key)), line)
        for line in lines
    ]
    edited += [key + value for key, value in added.items()]
    return _describe(edited, nrrd.read_header(edited), voxels)


def _pad(
    lines: list[str],
    header: dict[str, Any],
    voxels: np.ndarray,
    spatial: list[int],
    margins: Sequence[int],
) -> Stored:
    """Every voxel keeps its place in the patient, and in the scan that Slicer refers to."""
    widths = np.zeros(voxels.ndim, int)
    widths[spatial] = margins
    sizes = voxels.shape + 2 * widths
    check_size(sizes)
    steps = np.array([header["space directions"][axis] for axis in spatial])
    origin = header["space origin"] - margins @ steps
    changes = {
        "sizes: ": nrrd.format_number_list(sizes),
        "space origin: ": nrrd.format_vector(origin),
    }
    if _OFFSET in header:
        offset = nrrd.parse_number_list(header[_OFFSET], int) - margins
        changes[f"{_OFFSET}:="] = nrrd.format_number_list(offset)
    return _amend(lines, np.pad(voxels, np.c_[widths, widths]), changes)


def _is_spatial(header: dict[str, Any], axis: int) -> bool:
    if "space directions" in header:
        return not np.isnan(np.array(_of_axis(header, "space directions", axis), float)).any()
    return "kinds" not in header or _of_axis(header, "kinds", axis).lower() in _SPATIAL_KINDS


def _of_axis(header: dict[str, Any], field: str, axis: int) -> Any:
    if len(header[field]) != header["dimension"]:
        raise FileError(f"its header's {field!r} does not have one entry for each axis.")
    return header[field][axis]


def _geometry(header: dict[str, Any], axes: list[int]) -> tuple[Any, Any, Any]:
    """The spacing, the directions and the origin, as far as the header gives them."""
    if "space directions" not in header:
        if "spacings" not in header:
            return None, LPS[:, : len(axes)], None
        steps = np.array([_of_axis(header, "spacings", axis) for axis in axes])
        units = [_of_axis(header, "units", axis) if "units" in header else "" for axis in axes]
        spacing = np.abs(steps) * _scales(units)
        directions = LPS[:, : len(axes)] * np.where(steps < 0, -1, 1)
        return spacing.tolist() if (spacing > 0).all() else None, directions, None

    origin = header.get("space origin", np.zeros(len(header["space directions"][axes[0]])))
    vectors = np.array([*(header["space directions"][axis] for axis in axes), origin]).T[:3]
    scales = _scales(header.get("space units", [""])[:3])
    known = not np.isnan(scales).any()
    vectors = _TO_RAS.get(header.get("space", "").lower(), LPS)[:, : len(vectors)] @ (
        vectors * scales[:, None] if known else vectors
    )
    lengths, directions = split_steps(vectors[:, :-1])
    return lengths.tolist() if known else None, directions, vectors[:, -1]


def _scales(units: list[str]) -> np.ndarray:
    """Millimetres in each unit, or NaN. No unit at all means millimetres."""
    return np.array([millimetres(unit or "mm") for unit in units], float)


def _save(
    lines: list[str], compressed: bool, listed: list[int], path: Path, layers: np.ndarray
) -> None:
    """The header is copied line by line, since pynrrd writes no accents."""
    voxels = np.moveaxis(layers, 0, listed[0]) if listed else layers[0]
    # Slicer shows a segment only within its extent, which the new voxels may exceed.
    extent = " ".join(f"0 {size - 1}" for size in layers.shape[1:])
    lines = [re.sub(r"^(Segment\d+_Extent:=).*", rf"\g<1>{extent}", line) for line in lines]
    lines = [line for line in lines if not _OF_THE_OLD_VOXELS.match(line)]
    name = {"float32": "float", "float64": "double"}.get(voxels.dtype.name, voxels.dtype.name)
    lines += [f"type: {name}", "endian: little", f"encoding: {'gzip' if compressed else 'raw'}"]
    content = voxels.astype(voxels.dtype.newbyteorder("<")).tobytes("F")
    content = gzip.compress(content, 6, mtime=0) if compressed else content
    if path.suffix == ".nhdr":
        data = path.with_suffix(".raw.gz" if compressed else ".raw")
        data.write_bytes(content)
        lines, content = [*lines, f"data file: {data.name}"], b""
    path.write_bytes("\n".join([*lines, "\n"]).encode(errors="surrogateescape") + content)


def create(path: Path, labels: np.ndarray, spacing: tuple[float, ...] | None) -> None:
    """A new file, with its first voxel at the origin."""
    voxels, steps = new_grid(labels, spacing)
    lines = [
        "NRRD0005",
        f"dimension: {labels.ndim}",
        "space: left-posterior-superior" if labels.ndim == 3 else "space dimension: 2",
        f"sizes: {nrrd.format_number_list(voxels.shape)}",
        f"space directions: {nrrd.format_matrix((LPS @ steps)[: labels.ndim].T)}",
    ]
    _save(lines, True, [], path, voxels[None])
