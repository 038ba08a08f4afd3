"""Options that several commands share, and the checks made before any work is done."""

import os
import textwrap
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

from shapeloss._utils.files import identities
from shapeloss._utils.spacing import spacing_tuple
from shapeloss.io.pairs import files_of, files_to_write
from shapeloss.shape_model.structures import Structures

READING = "Reading the files"

SOURCE_HELP = "A label file, a folder of them, or a folder with one folder per case."

Pattern = Annotated[
    str | None,
    Option(
        metavar="'*_seg.nii.gz'",
        help="The names of the label files, where scans lie beside them.",
        rich_help_panel=READING,
    ),
]
PredictionPattern = Annotated[
    str | None,
    Option(metavar="'pred*'", help="The names of the predictions.", rich_help_panel=READING),
]
Folder = Annotated[Path, Argument(metavar="FOLDER", help=SOURCE_HELP)]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file from `shapeloss fit`.")]
OutputFolder = Annotated[
    Path,
    Option(
        "--output", "-o", metavar="FOLDER", help="The results go here, under their inputs' names."
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files in that folder, but never an input.")
]
Labels = Annotated[
    str | None,
    Option(
        metavar="1,2",
        help="The files' labels for the model's organ, or one for each of its structures.",
        show_default="those of the fit",
    ),
]
Segment = Annotated[
    str | None,
    Option(metavar="NAME", help="One segment of Slicer's .seg.nrrd.", rich_help_panel=READING),
]
Spacing = Annotated[
    str | None,
    Option(
        metavar="MM",
        help="The voxel size of files that store none: 0.5, or 0.5x0.5x2 in array axis order.",
        rich_help_panel=READING,
    ),
]
Device = Annotated[str, Option(metavar="NAME", help="A torch device, such as cuda.")]


def read_labels(text: str | None) -> list[int] | None:
    """From `1,2`."""
    return None if text is None else _read_numbers(text, ",", "--labels", "1 or 1,2")


def read_structures(text: str | None) -> Structures | None:
    """From `1,2,3+4`."""
    if text is None:
        return None
    parts = text.split(",")
    return tuple(tuple(_read_numbers(p, "+", "--structures", "1,2,3 or 1+2,2")) for p in parts)


def _read_numbers(text: str, separator: str, option: str, example: str) -> list[int]:
    parts = [part.strip() for part in text.split(separator)]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"{option} takes whole numbers above 0, such as {example}, not {text!r}.")
    return list(map(int, parts))


def read_spacing(text: str | None) -> tuple[float, ...] | float | None:
    """From `0.5` or `0.5x0.5x2`. A comma could be a decimal mark, so it separates nothing."""
    if text is None:
        return None
    try:
        steps = [float(part) for part in text.lower().split("x")]
        spacing = spacing_tuple(steps, len(steps))
    except ValueError as error:
        raise ValueError(
            f"--spacing takes positive numbers, such as 0.5 or 0.5x0.5x2, not {text!r}."
        ) from error
    return spacing if len(spacing) > 1 else spacing[0]


def read_device(name: str) -> torch.device:
    """A device that works here."""
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = textwrap.shorten(str(error), 100)  # torch may go on for pages
        raise ValueError(f"--device {name} is not available ({cause}). Try cpu.") from error
    return torch.device(name)


def check_output(path: Path, suffixes: str | tuple[str, ...], inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that would replace an input or another kind of file, or fail at the end."""
    suffix = suffixes if isinstance(suffixes, str) else " or ".join(suffixes)
    if path.resolve().is_dir():
        raise ValueError(f"{path} is a folder. Name a {suffix} file to write.")
    refuse_inputs([path], inputs)
    if not path.name.lower().endswith(suffixes):
        raise ValueError(f"The output's name must end in {suffix}, but is {path}.")
    check_writable(path)


def refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse to replace any file of the inputs, by whatever name it is reached."""
    kept = identities(chain.from_iterable(map(files_of, inputs)))
    for path in chain.from_iterable(map(files_to_write, outputs)):
        if identities([path]) & kept:
            raise ValueError(f"{path} is one of the inputs. Choose another place for the output.")


def check_writable(path: Path) -> None:
    """Refuse a file whose folder neither exists nor can be made, or is read-only."""
    parent = next(folder for folder in path.resolve().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ValueError(f"Cannot write {path}: {parent} is not a writable folder.")
