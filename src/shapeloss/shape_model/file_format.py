"""The model file: one safetensors file, with its conventions and version in the metadata."""

import hashlib
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from shapeloss._utils.files import write_atomically
from shapeloss.shape_model.alignment import SpatialTransformer
from shapeloss.shape_model.frame import Frame
from shapeloss.shape_model.migrations import complete_summary, from_format_1
from shapeloss.shape_model.pca import ShapeBasis
from shapeloss.shape_model.pose_network import PoseNetwork
from shapeloss.shape_model.summary import FitSummary

FORMAT = "shapeloss.ShapeModel"
VERSION = 2
CONVENTIONS = (
    "Lengths are physical and axes are in array order. A signed distance is negative inside, and "
    "is measured from a voxel's centre to the surface of the other class's voxels. A pose maps the "
    "model's frame to the image, x = scale * rotation @ u + translation, between grid centres."
)
_PER_ORGAN = ("rotations", "translations", "scales", "overlaps", "held_out_dice", "held_out_scores")

Parts = tuple[SpatialTransformer, ShapeBasis, FitSummary]


def write_model(path: str | os.PathLike[str], parts: Parts) -> None:
    """Write a model, leaving an existing file intact if anything fails."""
    transformer, basis, summary = parts
    tensors = transformer.state_dict(prefix="transformer.") | basis.state_dict(prefix="basis.")
    facts = {}
    for name, value in vars(summary).items():
        if isinstance(value, np.ndarray):
            tensors[f"summary.{name}"] = torch.tensor(value)
        else:
            facts[name] = value
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "conventions": CONVENTIONS,
        "pose": transformer.method,
        "frame": json.dumps(asdict(transformer.frame)),
        "summary": json.dumps(facts),
    }
    write_atomically(path, save(tensors, metadata | {"sha256": _checksum(metadata, tensors)}))


def read_model(path: str | os.PathLike[str]) -> Parts:
    """Read a model onto the CPU."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no shape model file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["version"] == "1":
            metadata = from_format_1(metadata, tensors)
        elif metadata.pop("sha256") != _checksum(metadata, tensors):
            raise RuntimeError("its checksum does not match")
        parts = _assemble(metadata, tensors)
        _check_parts(parts, tensors)
        return parts
    except (SafetensorError, KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a shape model ({error}). "
            "Copy it again, or fit a new one."
        ) from error


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    layout = {name: (str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path} is a safetensors file, but not a shape model. Use one from ShapeModel.save."
        )
    if metadata["version"] not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format version {metadata['version']}, newer than the version {VERSION} "
            "that this shapeloss reads. Upgrade shapeloss."
        )


def _check_parts(parts: Parts, tensors: dict[str, Tensor]) -> None:
    transformer, basis, summary = parts
    frame, count = transformer.frame, len(summary.names)
    shape = (len(summary.structures or [None]), *frame.shape)
    if basis.shape != shape or basis.modes.shape != (len(basis.deviations), *basis.mean.shape):
        raise RuntimeError("its modes do not match its grid")
    if any(len(getattr(summary, name)) != count for name in _PER_ORGAN):
        raise RuntimeError("its summary does not match its masks")
    lengths = (frame.step, frame.radius, frame.truncation, *(summary.spacing or ()))
    if not all(0 < length < math.inf for length in lengths):
        raise RuntimeError("it holds lengths that are not positive and finite")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RuntimeError("it holds values that are not finite")


def _assemble(metadata: dict[str, str], tensors: dict[str, Tensor]) -> Parts:
    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    frame = Frame(**_read_fields(metadata["frame"]))
    state = under("transformer.")
    network = None
    if metadata["pose"] == "stn":
        network = PoseNetwork(frame.coarse_grid.shape, torch.Generator())
        network.freeze()
    reference, parts, origin = state["reference"], state.get("parts"), state.get("origin")
    transformer = SpatialTransformer(frame, reference, parts=parts, network=network, origin=origin)
    transformer.load_state_dict(state, assign=True)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in under("summary.").items()}
    basis = ShapeBasis(**under("basis."), dims=frame.dims)
    facts = complete_summary(_read_fields(metadata["summary"]) | arrays, frame, basis.mean.numpy())
    return transformer, basis, FitSummary(**facts)


def _read_fields(text: str) -> dict[str, Any]:
    """JSON has lists where the records have tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in dict(json.loads(text)).items()}
