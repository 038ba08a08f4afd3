"""Writing through a draft, so that no file is replaced by one that is not sound."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shapeloss._utils.files import identities, write_together
from shapeloss.io.errors import last_line
from shapeloss.io.formats import MASK_SUFFIXES, read_stored, suffix_of
from shapeloss.io.pairs import ANALYZE_SUFFIXES, DETACHED_SUFFIXES, check_name, files_of


def write_through_draft(
    path: Path,
    write: Callable[[Path], None],
    layers: np.ndarray | None = None,
    like: Path | None = None,
) -> None:
    """Let a library write elsewhere, and move its files to `path` once they read back as `layers`.

    Unless `like` is `path`, its files are kept.
    """
    check_name(path)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, _draft_name(path))
        try:
            write(draft)
        except RuntimeError as error:  # ITK's only kind of error
            raise OSError(f"{last_line(error)}. Is the disk of {folder} full?") from error
        _check_draft(draft, layers)
        others = {path.with_name(f.name): f for f in draft.parent.iterdir() if f != draft}
        _check_owner(path, list(others), like)
        write_together({target: f.read_bytes() for target, f in (others | {path: draft}).items()})


def _draft_name(path: Path) -> str:
    """A plain one that every library takes, unless a second file is named after it."""
    suffix = suffix_of(path)
    if suffix in ANALYZE_SUFFIXES:
        return path.name
    return (path.stem if suffix in DETACHED_SUFFIXES else "labels") + suffix


def _check_draft(draft: Path, layers: np.ndarray | None) -> None:
    """Libraries may write half a file, or other numbers, without a word."""
    try:
        written = read_stored(draft, MASK_SUFFIXES).layers
    except ValueError as error:
        raise ValueError(
            f"it would not be readable: {error} Free some disk space, or choose a plainer name."
        ) from error
    if layers is not None and not np.array_equal(written.squeeze(), layers.squeeze()):
        raise ValueError("under that header, it would read as other labels. Write it without like.")


def _check_owner(path: Path, others: list[Path], like: Path | None) -> None:
    """A data file is replaced only together with the header that names it."""
    own = identities(files_of(path))
    if like is not None and not identities([like]) <= own:
        own -= identities(files_of(like))
    for other in others:
        if not identities([other]) <= own:
            raise ValueError(
                f"its voxels would replace {other}, which belongs to another file. Choose another "
                "name."
            )
