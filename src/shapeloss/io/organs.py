"""From label files to one organ each, and from a folder to the masks of a fit."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.geometry.exposure import is_cut
from shapeloss.io.cases import Case, Cases, spacing_of
from shapeloss.io.label_file import LabelFile
from shapeloss.io.labels import white_of

EMPTY = "empty"
CUT = "cut by the scan's edge"


class Organ(NamedTuple):
    """One structure of a label file.

    Attributes:
        mask: Booleans.
        spacing: The file's own, or else the one given, or else `None`.
        labels: Every positive label in the file, chosen or not.
        cropped: Whether the file was cropped to the bounding box of all its labels.
    """

    mask: np.ndarray
    spacing: tuple[float, ...] | None
    labels: tuple[int, ...]
    cropped: bool = False

    def flaw(self) -> str | None:
        """Why this is no whole organ, if it is not."""
        if not self.mask.any():
            return EMPTY
        spacing = torch.tensor([spacing_tuple(self.spacing, self.mask.ndim)])
        cut = is_cut(torch.from_numpy(self.mask)[None, None], spacing)
        return CUT if cut and not self.cropped else None


def read_organ(
    path: str | os.PathLike[str],
    *,
    labels: Sequence[int] | None = None,
    segment: str | None = None,
    spacing: Sequence[float] | float | None = None,
) -> Organ:
    """Read one structure from a label file.

    Args:
        path: Any file that `read_mask` reads.
        labels: The stored labels that together make the organ; by default all positive ones.
        segment: Or the name of a segment of a `.seg.nrrd` file.
        spacing: For a file that stores none: one number for all axes, or one for each.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/mask.npy", [[0, 1, 2]])
        ...     organ = read_organ(f"{folder}/mask.npy", labels=[2], spacing=0.5)
        >>> organ.mask, organ.spacing, organ.labels
        (array([[False, False,  True]]), (0.5, 0.5), (1, 2))
    """
    _require_one_choice(labels, segment)
    file = LabelFile(Path(path), segment)
    # One file cannot tell whether its 255 is white or "ignore", so chosen labels count as stored.
    white = white_of(file.labels) if labels is None else None
    values = (file.labels > 0).view(np.uint8) if white else file.labels
    return organ_of(Case(file, values, spacing_of(file, spacing), white), labels)


def organ_of(case: Case, labels: Sequence[int] | None) -> Organ:
    """The union of some labels, by default of all positive ones."""
    values = case.labels
    found = tuple(np.unique(values[values > 0]).tolist())
    if labels is None and 255 in found:
        raise ValueError(
            f"{case.file.path} holds the labels {_listed(found)}, and 255 often marks voxels to "
            "ignore. Choose the organ's labels."
        )
    mask = values > 0 if labels is None else np.isin(values, labels)
    return Organ(mask, case.spacing, found, case.file.is_tight_crop())


def _require_one_choice(labels: Sequence[int] | None, segment: str | None) -> None:
    if labels is not None and segment is not None:
        raise ValueError("Choose the organ by labels or by segment, not by both.")


class MaskFolder:
    """The whole organs in a folder of label files, ready for `fit_shape_model`.

    Every file is checked at once, and read again on iteration, so only one is ever in memory.

    Args:
        folder: Its files are those of `list_masks`.
        pattern: Tells label files from the scans beside them, as in `list_masks`.
        labels: The labels that together make the organ; by default all positive ones.
        segment: Or the name of a segment in `.seg.nrrd` files.
        spacing: For files that store none: one number for all axes, or one for each.
        keep_cut: Whether to keep organs that the scan's edge cuts.
        progress: Whether to show a progress bar.

    Attributes:
        names: The kept files' paths from the folder.
        spacings: One for each of them, or `None` if no file has one.
        labels: The labels that make the organ, as far as they occur.
        left_out: The reason for each of the other files, by name. Those that cannot be read
            also raise one warning.

    Examples:
        >>> import tempfile, shapeloss as sl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/blank.npy", np.zeros((32, 32)))
        ...     for seed in range(6):
        ...         kidney = sl.synthetic.kidney_shape(seed, shape=(32, 32))
        ...         np.save(f"{folder}/{seed}.npy", kidney.mask)
        ...     masks = MaskFolder(folder, spacing=4.0)
        ...     model = sl.fit_shape_model(masks, spacing=masks.spacings, pose="moments")
        >>> len(masks), masks.left_out
        (6, {'blank.npy': 'empty'})
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        pattern: str | None = None,
        labels: Sequence[int] | None = None,
        segment: str | None = None,
        spacing: Sequence[float] | float | None = None,
        keep_cut: bool = False,
        progress: bool = True,
    ) -> None:
        _require_one_choice(labels, segment)
        self._cases = Cases(folder, pattern=pattern, segment=segment, spacing=spacing)
        self._labels = labels
        self.left_out: dict[str, str] = {}
        kept: dict[str, tuple[float, ...] | None] = {}
        found: set[int] = set()
        examples: dict[int, str] = {}
        errors = []
        for name in tqdm(self._cases.paths, "Checking files", leave=False, disable=not progress):
            try:
                case = self._cases.read(name)
            except (ValueError, FileNotFoundError) as error:
                errors.append(error)
                self.left_out[name] = str(error.__cause__ or error).rstrip(".")
                continue
            organ = organ_of(case, labels)
            found.update(organ.labels)
            examples.setdefault(organ.mask.ndim, name)
            if len(examples) > 1:
                raise ValueError(f"{examples[2]} is 2D, but {examples[3]} is 3D. Move one away.")
            flaw = organ.flaw()
            if flaw is None or (flaw == CUT and keep_cut):
                kept[name] = organ.spacing
            else:
                self.left_out[name] = flaw
        if len(errors) == len(self._cases.paths):
            raise errors[0]
        if errors:
            warnings.warn(f"Files left out as unreadable: {len(errors)}. {errors[0]}", stacklevel=2)
        if missing := set(labels or ()) - found:
            raise ValueError(
                f"No mask in {folder} holds the label {min(missing)}. Their labels: "
                f"{_listed(sorted(found))}. A mask of 0 and 255 reads as 0 and 1."
            )
        self.labels = tuple(sorted(set(labels or found)))
        self.names = list(kept)
        self.spacings = _all_or_none(kept)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[np.ndarray]:
        for name in self.names:
            yield organ_of(self._cases.read(name), self._labels).mask


def _all_or_none(spacings: dict[str, tuple[float, ...] | None]) -> list[tuple[float, ...]] | None:
    known = {name: spacing for name, spacing in spacings.items() if spacing is not None}
    if known and len(known) < len(spacings):
        raise ValueError(
            f"{min(spacings.keys() - known)} stores no spacing, but {min(known)} does, so their "
            "sizes cannot be compared. Give a spacing for the files that have none."
        )
    return list(known.values()) or None


def _listed(labels: Sequence[int]) -> str:
    return ", ".join(map(str, labels[:12])) + ", ..." * (len(labels) > 12) or "none"
