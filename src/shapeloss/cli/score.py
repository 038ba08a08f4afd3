"""The table of `shapeloss score`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import find_objects
from tqdm.auto import tqdm
from typer import Option

from shapeloss._utils.files import write_atomically
from shapeloss.cli import options
from shapeloss.cli.poses import PoseReadout
from shapeloss.cli.text import Row, as_csv, as_table
from shapeloss.distance import signed_distance
from shapeloss.geometry.pose import Pose
from shapeloss.io import Organ, list_masks, read_organ
from shapeloss.shape_model.model import ShapeModel

NUMBER_FORMATS = {
    "unusualness": ".2f",
    "volume": ".7g",
    "scale": ".2f",
    "turn": "z.0f",
    **{f"turn_{axis}": "z.0f" for axis in range(3)},
    **{f"shift_{axis}": "z.1f" for axis in range(3)},
}


def score_files(
    model: ShapeModel, paths: Sequence[Path], read: Callable[[Path], Organ]
) -> list[Row]:
    """One row per file, the most unusual first. Files are read one at a time."""
    readout, rows = PoseReadout(model.summary), []
    for path in tqdm(paths, "Scoring", leave=False, disable=None):
        organ = read(path)
        try:
            rows.append({"file": path.name, **_measure(model, readout, organ)})
        except ValueError as error:
            raise ValueError(f"Cannot score {path}: {error}") from error
    return sorted(rows, key=lambda row: -float(row["unusualness"]))


def _measure(model: ShapeModel, readout: PoseReadout, organ: Organ) -> Row:
    if organ.mask.ndim != model.frame.dims:
        raise ValueError(f"it is {organ.mask.ndim}D, but the model is {model.frame.dims}D.")
    spacing = organ.spacing or model.summary.spacing
    if spacing is None:
        raise ValueError("it stores no spacing, and the model's masks differed. Give --spacing.")
    notes = [organ.flaw()]
    if organ.mask.any():
        unusualness, pose = _score_and_pose(model, organ.mask, spacing)
        numbers = {name: values.item() for name, values in readout.numbers(pose).items()}
        notes.append("mirrored" if readout.mirrored(pose) else None)
    else:
        unusualness, numbers = math.inf, dict.fromkeys(readout.numbers(readout.fitted), math.nan)
    volume = np.count_nonzero(organ.mask) * math.prod(spacing)
    note = ", ".join(filter(None, notes))
    return {"unusualness": unusualness, "volume": volume, **numbers, "note": note}


def _score_and_pose(
    model: ShapeModel, mask: np.ndarray, spacing: tuple[float, ...]
) -> tuple[float, Pose]:
    """Measured on a crop, so that a whole-body scan costs little more than its organ."""
    size = np.array(mask.shape)
    (box,) = find_objects(mask.view(np.uint8))
    margin = np.ceil(model.reach / np.array(spacing)).astype(int)
    before = ([part.start for part in box] - margin).clip(0)
    after = (size - [part.stop for part in box] - margin).clip(0)
    if model.transformer.method == "none":  # its frame is tied to the image's centre
        before = after = np.minimum(before, after)
    crop = torch.tensor(mask[tuple(map(slice, before, size - after))])[None, None]
    # The image's border is no surface, so an organ that touches it needs background there.
    crop = F.pad(crop, [4, 4] * mask.ndim).to(model.basis.mean.device)
    code = model.encode(signed_distance(crop, spacing=spacing), spacing=spacing)
    pose = Pose(*(part.cpu() for part in code.pose))
    offset = torch.tensor((before - after) / 2 * spacing)
    unusualness = model.score(crop, spacing=spacing).item()
    return unusualness, pose._replace(translation=pose.translation + offset)


def score(
    model: options.Model,
    folder: options.Folder,
    output: Annotated[
        Path | None, Option("--output", "-o", "--csv", help="Also write the table as CSV.")
    ] = None,
    labels: options.Labels = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
    device: options.Device = "cpu",
) -> None:
    """List each mask's unusualness, volume and pose, the most unusual first.

    It needs no ground truth, so it can flag failed segmentations.
    """
    loaded, paths = ShapeModel.load(model).to(options.read_device(device)), list_masks(folder)
    if output is not None:
        options.check_output(output, ".csv", [model, *paths])
    chosen, fallback = options.read_labels(labels), options.read_spacing(spacing)
    rows = score_files(
        loaded, paths, lambda p: read_organ(p, labels=chosen, segment=segment, spacing=fallback)
    )
    if output is not None:  # first, since a reader such as `head` may close the pipe
        write_atomically(output, as_csv(rows))
    print(as_table(rows, NUMBER_FORMATS))
