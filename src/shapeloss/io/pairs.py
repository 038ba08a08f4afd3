"""Formats that keep the header in one file, and the voxels in another."""

import glob
import re
from pathlib import Path

from shapeloss.io.formats import suffix_of

ANALYZE_SUFFIXES = (".hdr", ".img", ".mat")
"""These belong together by their name alone. SPM keeps the affine in the last."""
DETACHED_SUFFIXES = {".nhdr": (".raw", ".raw.gz"), ".mhd": (".raw", ".zraw")}
"""These headers name their data file. A new one ends in one of these."""

_LONGEST_HEADER = 2**20
_DATA_FIELD = re.compile(r"^ *(?:data ?file:|ElementDataFile *=)(.*)", re.MULTILINE | re.DOTALL)


def files_of(path: Path) -> list[Path]:
    """`path`, and the files that belong to it now: a header may name any file as its data."""
    if suffix_of(path) in ANALYZE_SUFFIXES:
        return files_to_write(path)
    if suffix_of(path) not in (".nhdr", ".nrrd", ".mhd", ".mha"):
        return [path]
    try:
        with path.open("rb") as file:
            header = file.read(_LONGEST_HEADER).partition(b"\0")[0].decode(errors="surrogateescape")
    except OSError:  # that file is named when its own turn comes
        return [path]
    if not (field := _DATA_FIELD.search(header)):
        return [path]
    name, *listed = map(str.strip, field[1].split("\n"))
    if re.fullmatch(r"LIST( .*)?", name):  # one file for each slice, on the lines that follow
        return [path, *(path.parent / each for each in listed if each)]
    numbered = re.sub(r"%\d*d(\S*).*", r"*\1", glob.escape(name))  # as in `slice%03d.raw 1 40 1`
    names = {name, *glob.glob(numbered, root_dir=path.parent)}
    return [path, *(path.parent / each for each in names)]


def files_to_write(path: Path) -> list[Path]:
    """`path`, and every other file that writing it may replace."""
    suffix = suffix_of(path)
    if suffix in ANALYZE_SUFFIXES:  # nibabel follows the case of the name
        others = [each.upper() if path.suffix.isupper() else each for each in ANALYZE_SUFFIXES]
        return [path, *map(path.with_suffix, others)]
    return [path, *map(path.with_suffix, DETACHED_SUFFIXES.get(suffix, ()))]


def check_name(path: Path) -> None:
    """Refuse a name that, inside its own header, would be taken for something else."""
    if suffix_of(path) in DETACHED_SUFFIXES and (
        word := re.search(r"^LIST|^[\s=:]|%|:=", path.stem)
    ):
        raise ValueError(
            f"its header must name its data file, and {word[0]!r} has a meaning of its own there. "
            "Choose another name, or a format of one file: .nrrd or .mha."
        )
