"""From label files to one organ each, and from a folder to the masks of a fit."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.geometry.exposure import is_cut
from shapeloss.io.files import list_masks, read_mask

EMPTY = "empty"
CUT = "cut by the scan's edge"


class Organ(NamedTuple):
    """One structure of a label file.

    Attributes:
        mask: Booleans.
        spacing: The file's own, or else the one given, or else `None`.
        labels: Every positive label in the file, chosen or not.
    """

    mask: np.ndarray
    spacing: tuple[float, ...] | None
    labels: tuple[int, ...]

    def flaw(self) -> str | None:
        """Why this is no whole organ, if it is not."""
        if not self.mask.any():
            return EMPTY
        spacing = torch.tensor([spacing_tuple(self.spacing, self.mask.ndim)])
        cut = is_cut(torch.from_numpy(self.mask)[None, None], spacing)
        return CUT if cut and not _is_tight_crop(self.mask) else None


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
        labels: The labels that together make the organ; by default all positive ones.
        segment: Or the name of a segment of a `.seg.nrrd` file.
        spacing: For a file that stores none: one number for all axes, or one for each.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/mask.npy", [[0, 1, 2]])
        ...     read_organ(f"{folder}/mask.npy", labels=[2], spacing=0.5)
        Organ(mask=array([[False, False,  True]]), spacing=(0.5, 0.5), labels=(1, 2))
    """
    if labels is not None and segment is not None:
        raise ValueError("Choose the organ by labels or by segment, not by both.")
    values, stored = read_mask(path, segment=segment)
    found = tuple(np.unique(values[values > 0]).tolist())
    if labels is None and 255 in found:  # alone, it would have been read as 1
        raise ValueError(
            f"{path} holds the labels {_listed(found)}, and 255 often marks voxels to ignore. "
            "Choose the organ's labels."
        )
    if stored is None and spacing is not None:
        steps = (spacing,) * values.ndim if np.isscalar(spacing) else spacing
        stored = spacing_tuple(steps, values.ndim)
    return Organ(values > 0 if labels is None else np.isin(values, labels), stored, found)


class MaskFolder:
    """The whole organs in a folder of label files, ready for `fit_shape_model`.

    Every file is checked at once, and read again on iteration, so only one is ever in memory.

    Args:
        folder: Its files are those of `list_masks`.
        labels: The labels that together make the organ; by default all positive ones.
        segment: Or the name of a segment in `.seg.nrrd` files.
        spacing: For files that store none: one number for all axes, or one for each.
        keep_cut: Whether to keep organs that the scan's edge cuts.
        progress: Whether to show a progress bar.

    Attributes:
        names: The kept files' names.
        spacings: One for each of them, or `None` if no file has one.
        labels: The labels that make the organ, as far as they occur.
        left_out: The reason for each of the other files, by name.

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
        labels: Sequence[int] | None = None,
        segment: str | None = None,
        spacing: Sequence[float] | float | None = None,
        keep_cut: bool = False,
        progress: bool = True,
    ) -> None:
        self._folder, self._labels, self._segment = Path(folder), labels, segment
        self.left_out: dict[str, str] = {}
        kept: dict[str, tuple[float, ...] | None] = {}
        found: set[int] = set()
        examples: dict[int, str] = {}
        for path in tqdm(list_masks(folder), "Checking files", leave=False, disable=not progress):
            organ = read_organ(path, labels=labels, segment=segment, spacing=spacing)
            found.update(organ.labels)
            examples.setdefault(organ.mask.ndim, path.name)
            if len(examples) > 1:
                raise ValueError(f"{examples[2]} is 2D, but {examples[3]} is 3D. Move one away.")
            flaw = organ.flaw()
            if flaw is None or (flaw == CUT and keep_cut):
                kept[path.name] = organ.spacing
            else:
                self.left_out[path.name] = flaw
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
            yield read_organ(self._folder / name, labels=self._labels, segment=self._segment).mask


def _is_tight_crop(mask: np.ndarray) -> bool:
    """An organ cropped to its bounding box touches every side, but fills little of them."""
    sides = [mask.take(end, axis) for axis in range(mask.ndim) for end in (0, -1)]
    return all(side.any() for side in sides) and sum(map(np.mean, sides)) < len(sides) / 2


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
