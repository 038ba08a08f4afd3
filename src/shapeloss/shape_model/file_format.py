"""The model file: one safetensors file, with its conventions and version in the metadata."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from shapeloss._utils.files import write_atomically
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.pca import ShapeBasis
from shapeloss.shape_model.pose_network import PoseNetwork
from shapeloss.shape_model.summary import FitSummary

FORMAT = "shapeloss.ShapeModel"
VERSION = 1
CONVENTIONS = (
    "Lengths are physical and axes are in array order. A signed distance is negative inside, and "
    "is measured from a voxel's centre to the surface of the other class's voxels. A pose maps the "
    "model's frame to the image, x = scale * rotation @ u + translation, between grid centres."
)
_ARRAYS = [field.name for field in fields(FitSummary) if field.name not in ("spacing", "names")]

Parts = tuple[SpatialTransformer, ShapeBasis, FitSummary]


def write_model(path: str | os.PathLike[str], parts: Parts) -> None:
    """Write a model, leaving an existing file intact if anything fails."""
    transformer, basis, summary = parts
    tensors = transformer.state_dict(prefix="transformer.") | basis.state_dict(prefix="basis.")
    tensors |= {f"summary.{name}": torch.tensor(getattr(summary, name)) for name in _ARRAYS}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "conventions": CONVENTIONS,
        "pose": transformer.method,
        "frame": json.dumps(asdict(transformer.frame)),
        "spacing": json.dumps(summary.spacing),
        "names": json.dumps(summary.names),
    }
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, save(tensors, metadata))


def read_model(path: str | os.PathLike[str]) -> Parts:
    """Read a model onto the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no shape model file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        parts = _assemble(metadata, tensors)
        _check_parts(parts, tensors)
        return parts
    except (SafetensorError, KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a shape model ({error}). "
            "Copy it again, or fit a new one."
        ) from error


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path} is a safetensors file, but not a shape model. Use one from ShapeModel.save."
        )
    if metadata["version"] != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata['version']}, newer than the version {VERSION} "
            "that this shapeloss reads. Upgrade shapeloss."
        )


def _check_parts(parts: Parts, tensors: dict[str, torch.Tensor]) -> None:
    transformer, basis, summary = parts
    grid, count = transformer.frame.shape, len(summary.names)
    if (basis.mean.shape, basis.modes.shape) != (grid, (len(basis.deviations), *grid)):
        raise RuntimeError("its modes do not match its grid")
    if any(len(getattr(summary, name)) != count for name in _ARRAYS if name != "variance_ratios"):
        raise RuntimeError("its summary does not match its masks")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RuntimeError("it holds values that are not finite")


def _assemble(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> Parts:
    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    geometry = json.loads(metadata["frame"])
    frame = Frame(**geometry | {"shape": tuple(geometry["shape"])})
    state = under("transformer.")
    network = None
    if metadata["pose"] == "stn":
        network = PoseNetwork(frame.coarse_grid.shape, torch.Generator())
        network.freeze()
    transformer = SpatialTransformer(
        frame, state["reference"], network=network, origin=state.get("origin")
    )
    transformer.load_state_dict(state, assign=True)
    spacing = json.loads(metadata["spacing"])
    summary = FitSummary(
        spacing=None if spacing is None else tuple(spacing),
        names=tuple(json.loads(metadata["names"])),
        **{name: tensors[f"summary.{name}"].numpy() for name in _ARRAYS},
    )
    return transformer, ShapeBasis(**under("basis.")), summary
