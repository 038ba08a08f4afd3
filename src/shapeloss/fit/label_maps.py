"""The stream of masks that a fit is given, each with its spacing and its name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from shapeloss._utils.spacing import spacing_tuple
from shapeloss.inputs.labels import as_array, as_labels

# Their reduced distance maps take 1.8 GB in 3D.
MAX_MASKS = 4000


class LabelMap(NamedTuple):
    """A mask for `fit_shape_model` that brings its own spacing and name, as a file does.

    Attributes:
        labels: The 2D or 3D array or tensor.
        spacing: One length for each axis, or `None` for the `spacing` of the fit.
        name: For errors and reports.

    Examples:
        >>> import shapeloss as sl
        >>> kidneys = (sl.synthetic.kidney_shape(seed, shape=(32, 32)) for seed in range(6))
        >>> maps = (LabelMap(k.mask, k.spacing, f"case {n}") for n, k in enumerate(kidneys))
        >>> sl.fit_shape_model(maps, pose="moments").summary.names[-1]
        'case 5'
    """

    labels: Any
    spacing: Sequence[float] | None = None
    name: str | None = None


class MaskStream:
    """Checks masks one at a time, and yields each one's integer labels, spacing and name.

    Attributes:
        per_mask: Whether the masks so far had a spacing each.
    """

    def __init__(
        self, masks: Iterable[Any], spacing: Any, names: Sequence[str] | None, *, binary: bool
    ) -> None:
        self._masks, self._spacing, self._names, self._binary = masks, spacing, names, binary
        self._listed = self.per_mask = _is_per_mask(spacing)

    def __iter__(self) -> Iterator[tuple[np.ndarray, tuple[float, ...], str]]:
        count, first = 0, None
        for count, mask in enumerate(self._masks, 1):
            check_count(count)
            labels, spacing, name = self._unpack(mask, count - 1)
            first = first or (labels.ndim, spacing is None, name)
            if labels.ndim != first[0]:
                raise ValueError(
                    f"Mask {name} is {labels.ndim}D, but the first mask is {first[0]}D."
                )
            if (spacing is None) != first[1]:
                raise ValueError(
                    f"Mask {name if spacing is None else first[2]} has no spacing, but others do. "
                    "Give it one in the same units."
                )
            try:
                steps = spacing_tuple(spacing, labels.ndim)
            except ValueError as error:
                raise ValueError(f"Mask {name}: {error}") from None
            yield labels, steps, name
        if self._listed and len(self._spacing) != count:
            raise ValueError(f"There are {len(self._spacing)} spacings for {count} masks.")
        if self._names is not None and len(self._names) != count:
            raise ValueError(f"There are {len(self._names)} names for {count} masks.")

    def _unpack(self, mask: Any, index: int) -> tuple[np.ndarray, Any, str]:
        values, spacing, name = mask if isinstance(mask, LabelMap) else (mask, None, None)
        if name is None:
            names = () if self._names is None else self._names
            name = names[index] if index < len(names) else str(index)
        if spacing is not None:
            self.per_mask = True
        elif not self._listed:
            spacing = self._spacing
        elif index < len(self._spacing):
            spacing = self._spacing[index]
        else:
            raise ValueError(f"There are more masks than the {len(self._spacing)} spacings given.")
        return _read_labels(values, f"Mask {name}", self._binary), spacing, str(name)


def check_count(count: int) -> None:
    """Refuse more masks than fit in memory."""
    if count > MAX_MASKS:
        raise ValueError(f"A fit takes at most {MAX_MASKS} masks. Pass a random subset.")


def _is_per_mask(spacing: Any) -> bool:
    rows = spacing.tolist() if isinstance(spacing, np.ndarray | Tensor) else spacing
    return isinstance(rows, Sequence) and any(row is None or np.ndim(row) > 0 for row in rows)


def _read_labels(mask: Any, name: str, binary: bool) -> np.ndarray:
    if isinstance(mask, str | os.PathLike):
        raise ValueError(f"{name} is a path. Read it with shapeloss.io.read_mask first.")
    values = as_array(mask)
    while values.ndim > 2 and values.shape[0] == 1:  # a channel axis
        values = values[0]
    if values.ndim not in (2, 3):
        raise ValueError(f"{name} has the shape {values.shape}. Pass 2D or 3D label maps.")
    return as_labels(values, name, soft=binary)
