"""Finding the label files of a data set, and reading them by one rule."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shapeloss._utils.errors import OptionError
from shapeloss._utils.spacing import spacing_tuple
from shapeloss.io.errors import blaming
from shapeloss.io.formats import MASK_SUFFIXES, suffix_of
from shapeloss.io.label_file import LabelFile
from shapeloss.io.labels import WHITES, white_of


def list_masks(folder: str | os.PathLike[str], pattern: str | None = None) -> list[Path]:
    """The label files in `folder`, sorted; or, if it has none, those in its folders, one per case.

    Hidden files such as `._scan.nii.gz` and other kinds of file are passed over.

    Args:
        folder: A folder, or one file.
        pattern: Tells labels from the scans beside them, as `"*_seg.nii.gz"` does. With a slash it
            is a path from `folder`, such as `"*/anat/*_dseg.nii.gz"`.

    Raises:
        ValueError: There is no such file, or a case has several and there is no pattern.
    """
    folder = Path(folder)
    if not folder.is_dir():
        folder.stat()  # raises if it is missing
        return [folder]
    if pattern is not None and Path(pattern).is_absolute():
        raise ValueError(f"The pattern {pattern!r} must be a name, or a path from {folder}.")
    if pattern is not None and "/" in pattern:
        paths = _masks_among(folder, pattern, "*")
    elif not (paths := _masks_among(folder, "*", pattern or "*")):
        paths = _masks_among(folder, "*/*", pattern or "*")
        if pattern is None:
            _require_one_per_case(paths)
    if not paths:
        matching = "" if pattern is None else f" matches {pattern!r} and"
        raise ValueError(
            f"{folder} holds no masks: no name in it or in its folders{matching} ends in "
            f"{', '.join(MASK_SUFFIXES)}."
        )
    return paths


def _masks_among(folder: Path, places: str, names: str) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob(places))
        if fnmatch.fnmatch(path.name, names)
        and suffix_of(path) in MASK_SUFFIXES
        and suffix_of(path) != ".img"  # its .hdr stands for the pair
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    ]


def _require_one_per_case(paths: list[Path]) -> None:
    for parent, count in Counter(path.parent for path in paths).items():
        if count > 1:
            first, second, *_ = (path.name for path in paths if path.parent == parent)
            holds = f"{parent} holds {count} files, such as {first} and {second}."
            raise OptionError(
                f"{holds} Name the labels' folder, or their names, as in ", "pattern", "*seg*", "."
            )


class Case(NamedTuple):
    """One file of a data set.

    Attributes:
        file: The opened file.
        labels: Its labels, with white as 1 if the data set's masks are black and white.
        spacing: The file's own, or else the one given, or else `None`.
        white: The value that was read as 1, if any.
    """

    file: LabelFile
    labels: np.ndarray
    spacing: tuple[float, ...] | None
    white: int | None

    def write(self, path: Path, labels: np.ndarray) -> None:
        """Write other labels as this file stores its own."""
        if self.white:
            labels = np.where(labels == 1, np.uint16(self.white), labels)
        self.file.write(path, labels)


class Cases:
    """The label files of a data set. The arguments are those of `MaskFolder` and `LabelFile`.

    `check` may refuse a file as it is read.

    Attributes:
        paths: Each file by its name, which is its path from the folder.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        pattern: str | None = None,
        segment: str | None = None,
        spacing: Sequence[float] | float | None = None,
        usual_segment: str | None = None,
        room: float = 0.0,
        check: Callable[[LabelFile], None] | None = None,
    ) -> None:
        self.source = Path(source)
        self._pattern, self._spacing, self._check = pattern, spacing, check
        self._open = partial(LabelFile, segment=segment, usual_segment=usual_segment, room=room)
        root = self.source if self.source.is_dir() else self.source.parent
        self.paths = {p.relative_to(root).as_posix(): p for p in list_masks(source, pattern)}

    def read(self, name: str) -> Case:
        """Open one file."""
        file = self._open(self.paths[name])
        if self._check is not None:
            self._check(file)
        spacing, given, dims = file.spacing, self._spacing, len(file.shape)
        if spacing is None and given is not None:
            with blaming(file.path):
                spacing = spacing_tuple((given,) * dims if np.isscalar(given) else given, dims)
        white = white_of(file.labels)
        if white is None or self._white_is_a_label:
            return Case(file, file.labels, spacing, None)
        return Case(file, (file.labels > 0).view(np.uint8), spacing, white)

    def identities(self) -> dict[str, str]:
        """For each name, the case that it shows, whatever the format and the layout of folders.

        `a.nii.gz` and `a/segmentation.nrrd` are both case `a`, and so is `a_gt.png` under the
        pattern `*_gt.png`.
        """
        ending = re.search(r"\*([^*./]+)(\.[^/]*|\*)?$", self._pattern or "")
        tag = ending[1] if ending else ""
        siblings = Counter(path.parent for path in self.paths.values())
        identities = {}
        for name, path in self.paths.items():
            stem, (*folders, _) = _stem(path).removesuffix(tag), name.split("/")
            if not folders or stem.startswith(folders[0]):
                identities[name] = stem
            else:
                identities[name] = "/".join(folders + [stem] * (siblings[path.parent] > 1))
        return identities

    @cached_property
    def _white_is_a_label(self) -> bool:
        """If 255 stands beside other labels anywhere, it is no organ where it stands alone."""
        for path in self.paths.values():
            with suppress(ValueError, OSError):  # that file is named when its own turn comes
                labels = self._open(path).labels
                if labels.max() in WHITES and white_of(labels) is None:
                    return True
        return False


def _stem(path: Path) -> str:
    suffix = suffix_of(path)
    stem = path.name[: -len(suffix)] if suffix in MASK_SUFFIXES else path.name
    return stem.removesuffix(".seg")
