"""Older model files, brought to today's form as they load."""

import json
from typing import Any

import numpy as np
from torch import Tensor

from shapeloss.geometry.components import NEGLIGIBLE_SHARE, count_topology
from shapeloss.shape_model.frame import Frame

# No distance map or network weight holds this many bytes of zeros in a row. A lost sector does.
_LOST_BYTES = 256


def from_format_1(metadata: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, str]:
    """Format 1 has no checksum, so look for damage in what every fit guarantees."""
    modes, rotations = tensors["basis.modes"].flatten(1).double(), tensors["summary.rotations"]
    lengths = modes.norm(dim=1)
    if ((lengths - 1).abs() > 1e-4).logical_and(modes.any(1)).any():
        raise RuntimeError("its modes are not of unit length")
    positive = [tensors["basis.deviations"], tensors["summary.scales"], rotations.norm(dim=2)]
    dense = [t for name, t in tensors.items() if name.startswith(("transformer.", "basis.mean"))]
    if any((t <= 0).any() for t in positive) or any(
        bytes(_LOST_BYTES) in tensor.numpy().tobytes() for tensor in dense
    ):
        raise RuntimeError("part of it is zeroed")
    facts = {name: json.loads(metadata[name]) for name in ("spacing", "names")}
    return metadata | {"summary": json.dumps(facts)}


def complete_summary(stored: dict[str, Any], frame: Frame, mean: np.ndarray) -> dict[str, Any]:
    """Add the fields that a fit of format 1 did not record, also if it was saved again since.

    Such a fit had one organ of one structure in each mask. Its `mean` map stands in for them.
    """
    stored = {name: value for name, value in stored.items() if value is not None}
    known = {"spacing": None, "structures": None, "axes": None}
    if "pieces" in stored:
        return known | stored
    count = len(stored["names"])
    pieces, holes = count_topology(mean < 0, NEGLIGIBLE_SHARE)
    # A mean shows only the holes that all organs share, so half as many again get one more.
    unsure = np.repeat([[holes] * 2, [holes + 1] * 2], [count, count // 2], 0)
    assumed = {
        "labels": (),
        "neighbours": ((),),
        "instances": 1,
        "spacing_per_mask": False,
        "left_out": {},
        "notes": {},
        "sources": np.arange(count),
        "sides": np.zeros(count, int),
        "organ_counts": np.ones(count, int),
        "extents": np.zeros((count, frame.dims)),
        "volumes": frame.volume * stored["scales"][:, None] ** frame.dims,
        "pieces": np.full((count, 2), max(pieces, 1)),
        "holes": unsure,
        "occupancy": (0.5 - mean[None] / frame.step).clip(0, 1),
        "structure_dice": stored["held_out_dice"][:, None],
        "unusual_rows": np.zeros(0, int),
        "unusual_sections": np.zeros((0, 1, 1, 1), np.int32),
    }
    return known | assumed | stored
