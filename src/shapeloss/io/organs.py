"""From a folder of label files to the masks of a fit."""

import os
import statistics
import warnings
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from shapeloss._utils.errors import OptionError
from shapeloss._utils.spacing import spacing_tuple
from shapeloss.fit.label_maps import LabelMap
from shapeloss.fit.selection import LeftOutWarning
from shapeloss.inputs.labels import labels_in, select_labels
from shapeloss.io.cases import Case, Cases
from shapeloss.io.errors import FileError
from shapeloss.io.segments import renumbered
from shapeloss.organs.finder import find_organs

EMPTY = "empty"
CUT = "cut by the scan's edge"
# Scans of one organ differ tenfold in their voxels' size, and units a thousandfold.
_OTHER_UNITS = 100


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
        segments: The label of each Slicer segment by name, as in the first file that has it.
        left_out: The reason for each of the other files, by name. Those that are broken, or
            unlike most in dimensions or units, also raise one warning.
        axes: `"RAS"` if the files are volumes that say how they lie in the patient, or `None`.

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
        if labels is not None and segment is not None:
            raise ValueError("Choose the organ by labels or by segment, not by both.")
        self._cases = Cases(folder, pattern=pattern, segment=segment, spacing=spacing)
        self.left_out: dict[str, str] = {}
        files, errors = {}, []
        for name in tqdm(self._cases.paths, "Checking files", leave=False, disable=not progress):
            try:
                files[name] = _survey(self._cases.read(name), labels, keep_cut)
            except (FileError, OSError) as error:
                errors.append(error)
                reason = error.reason if isinstance(error, FileError) else str(error)
                self.left_out[name] = reason.rstrip(".")
        if not files:
            raise errors[0]
        self.left_out |= _odd_ones(files)
        if self.left_out:
            name, reason = next(iter(self.left_out.items()))
            others = f" So are {len(self.left_out) - 1} more." * (len(self.left_out) > 1)
            warnings.warn(
                f"A file is left out, {name}: {reason}.{others}", LeftOutWarning, stacklevel=2
            )
        files = {name: file for name, file in files.items() if name not in self.left_out}
        self.labels = _choose_labels(folder, files, labels)
        self.left_out |= {name: file.flaw for name, file in files.items() if file.flaw}
        kept = {name: file for name, file in files.items() if file.flaw is None}
        self._all_labels = labels is None
        self._segments = {name: file.segments for name, file in files.items()}
        self.segments = dict(ChainMap(*self._segments.values()))
        self.names = list(kept)
        self.spacings = [file.spacing for file in kept.values() if file.spacing] or None
        self.axes = "RAS" if kept and all(file.anatomical for file in kept.values()) else None

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[np.ndarray]:
        maps = self.label_maps(as_one=self._all_labels)
        return (select_labels(labels, self.labels) for labels, *_ in maps)

    def label_maps(self, *, as_one: bool = False) -> Iterator[LabelMap]:
        """The kept files with all their labels, spacings and names, for a fit with `structures`.

        Slicer files that number a segment differently are refused, unless all their labels are
        to count `as_one` organ.
        """
        if not as_one:
            _require_one_numbering(self._segments, self.labels)
        for name in self.names:
            case = self._cases.read(name)
            yield LabelMap(case.file.beside_other_segments(case.labels), case.spacing, name)


def _require_one_numbering(files: dict[str, dict[str, int]], labels: tuple[int, ...]) -> None:
    usual: dict[str, int] = {}
    for name, segments in files.items():
        for segment in renumbered(segments, usual):
            if segments[segment] in labels or usual[segment] in labels:
                first = next(other for other in files if segment in files[other])
                cause = (
                    f"{first} and {name} give the segment {segment!r} the labels {usual[segment]} "
                    f"and {segments[segment]}, so two organs would mix."
                )
                raise OptionError(f"{cause} Number them alike, or give ", "segment", segment, ".")
        usual = segments | usual


class _Survey(NamedTuple):
    """What is remembered of a file between the two readings."""

    dims: int
    spacing: tuple[float, ...] | None
    anatomical: bool
    labels: tuple[int, ...]
    flaw: str | None
    segments: dict[str, int]


def _survey(case: Case, labels: Sequence[int] | None, keep_cut: bool) -> _Survey:
    found, dims = labels_in(case.labels), case.labels.ndim
    chosen = tuple(label for label in found if labels is None or label in labels)
    flaw = EMPTY if not chosen else CUT if not keep_cut and _is_cut(case, chosen) else None
    anatomical = case.file.oriented and dims == 3
    return _Survey(dims, case.spacing, anatomical, found, flaw, case.file.segment_labels)


def _is_cut(case: Case, labels: tuple[int, ...]) -> bool:
    values = case.file.beside_other_segments(case.labels)
    organs = find_organs(values, (labels,), spacing_tuple(case.spacing, values.ndim)).organs
    return bool(organs) and all(organ.cut for organ in organs)


def _odd_ones(files: dict[str, _Survey]) -> dict[str, str]:
    """The files that cannot be compared with most of the others, and why."""
    flat, solid = ([name for name in files if files[name].dims == dims] for dims in (2, 3))
    if len(flat) == len(solid):
        raise ValueError(f"{flat[0]} is 2D, but {solid[0]} is 3D. Move one away.")
    few, most = sorted((flat, solid), key=len)
    odd = {name: f"it is {files[name].dims}D, unlike most" for name in few}

    most = [name for name in most if files[name].flaw is None]
    steps = {name: max(spacing) for name in most if (spacing := files[name].spacing)}
    if not steps:
        return odd
    lacking = [name for name in most if name not in steps]
    if len(lacking) >= len(steps):
        cause = f"{lacking[0]} stores no spacing, but {min(steps)} does, so no sizes compare."
        raise OptionError(f"{cause} Give ", "spacing", after=" for the files that have none.")
    odd |= dict.fromkeys(lacking, "it stores no spacing, unlike most")
    usual = statistics.median_low(steps.values())
    for name, step in steps.items():
        if not 1 / _OTHER_UNITS < step / usual < _OTHER_UNITS:
            odd[name] = f"its spacing of {step:g} is in other units than the usual {usual:g}"
    return odd


def _choose_labels(
    folder: object, files: dict[str, _Survey], labels: Sequence[int] | None
) -> tuple[int, ...]:
    found = set().union(*(file.labels for file in files.values()))
    if labels is None:
        for name in sorted(files, key=lambda name: -len(files[name].labels)):
            refuse_ignore_label(name, files[name].labels)
    elif missing := set(labels) - found:
        raise ValueError(
            f"No mask in {folder} holds the label {min(missing)}. Their labels: "
            f"{_listed(sorted(found))}. A mask of 0 and 255 reads as 0 and 1."
        )
    return tuple(sorted(set(labels or found)))


def refuse_ignore_label(name: str, found: tuple[int, ...]) -> None:
    """For where the organ is to be all the labels that were `found`."""
    if 255 in found:
        cause = f"{name} holds the labels {_listed(found)}, and 255 often marks voxels to ignore."
        raise OptionError(f"{cause} Give ", "labels", after=" to choose the organ's.")


def _listed(labels: Sequence[int]) -> str:
    return ", ".join(map(str, labels[:12])) + ", ..." * (len(labels) > 12) or "none"
