"""A model's mean shape as a label file or a mesh, lying as the organ did in the fit's files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from skimage.measure import marching_cubes

from shapeloss._utils.files import write_atomically
from shapeloss.api import ShapeModel
from shapeloss.geometry.components import bounding_box, grow_box
from shapeloss.geometry.pose import rotated_by
from shapeloss.io import write_mask
from shapeloss.shape_model.fitted import ShapeCode
from shapeloss.shape_model.neighbours import paint_labels
from shapeloss.shape_model.structures import name_structure

MESH_SUFFIXES = (".stl", ".obj")

_ZOOM = 2  # the maps are smooth, so a finer grid shows the surface without steps
_TITLE = "A mean shape from shapeloss. SPACE=RAS"  # without it, 3D Slicer assumes LPS
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])


def write_mean_labels(path: Path, model: ShapeModel) -> None:
    """In any format that `write_mask` writes."""
    maps, spacing = _mean_maps(model)
    write_mask(path, paint_labels(maps[None], model.structures)[0], spacing=spacing)


def write_mean_mesh(path: Path, model: ShapeModel) -> None:
    """One closed surface for each structure, in the coordinates of `write_mean_labels`."""
    encode = _as_obj if path.suffix.lower() == ".obj" else _as_stl
    write_atomically(path, encode(_surfaces(model)))


def _mean_maps(model: ShapeModel) -> tuple[torch.Tensor, tuple[float, ...]]:
    frame, rotation = model.frame, model.usual_poses[0].rotation
    shape = np.ceil(np.abs(rotation) @ np.array(frame.shape) * _ZOOM).astype(int).tolist()
    spacing = (frame.step / _ZOOM,) * frame.dims
    pose = rotated_by(torch.tensor(rotation, dtype=torch.float32)[None])
    maps = model.decode(ShapeCode(pose, torch.zeros(1, model.num_modes)), shape, spacing=spacing)[0]
    box = bounding_box((maps < 0).any(0).numpy())
    if box is None:
        raise ValueError("The mean shape is empty, since the model's masks hardly overlap.")
    return maps[:, *grow_box(box, _ZOOM, shape)], spacing


_Surfaces = Iterator[tuple[str, np.ndarray, np.ndarray]]


def _surfaces(model: ShapeModel) -> _Surfaces:
    maps, spacing = _mean_maps(model)
    for labels, sdm in zip(model.structures or [(1,)], maps.numpy(), strict=True):
        if sdm.min() < 0:
            closed = np.pad(sdm, 1, constant_values=spacing[0])
            vertices, faces, *_ = marching_cubes(closed, 0, spacing=spacing)
            yield name_structure(labels).replace(" ", "_"), vertices - spacing, faces


def _as_obj(surfaces: _Surfaces) -> bytes:
    lines, first = [f"# {_TITLE}"], 1
    for name, vertices, faces in surfaces:
        lines.append(f"o {name}")
        lines += [f"v {x:.6g} {y:.6g} {z:.6g}" for x, y, z in vertices]
        lines += [f"f {a} {b} {c}" for a, b, c in faces + first]
        first += len(vertices)
    return "\n".join([*lines, ""]).encode()


def _as_stl(surfaces: _Surfaces) -> bytes:
    corners = np.concatenate([vertices[faces] for _, vertices, faces in surfaces])
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles = np.zeros(len(corners), _STL_TRIANGLE)
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    triangles["corners"] = corners
    return _TITLE.encode().ljust(80) + len(triangles).to_bytes(4, "little") + triangles.tobytes()
