"""One module for each format, around that format's own library.

Each has `read(path) -> Stored`, and `create(path, labels, spacing)` for a file with no template.
A reader raises a `FileError` for what it refuses. Any other error counts as damage.
"""

import importlib
from pathlib import Path
from types import ModuleType

from shapeloss._utils.extras import needs_extra
from shapeloss.io.errors import FileError, last_line
from shapeloss.io.stored import Stored

_MODULES = {
    **dict.fromkeys([".nii", ".nii.gz", ".hdr", ".img", ".mgz", ".mgh"], "nifti"),
    **dict.fromkeys([".nrrd", ".nhdr"], "nrrd"),
    **dict.fromkeys([".mha", ".mhd"], "metaimage"),
    **dict.fromkeys([".tif", ".tiff"], "tiff"),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], "png"),
    ".npy": "npy",
}
IMAGE_SUFFIXES = tuple(_MODULES)
MASK_SUFFIXES = tuple(suffix for suffix in _MODULES if suffix not in (".jpg", ".jpeg"))


def suffix_of(path: Path) -> str:
    """In lower case, and whole in the case of `.nii.gz`."""
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def format_of(path: Path, known: tuple[str, ...]) -> ModuleType:
    """The module for a file, by its name. Only now is its library imported."""
    if suffix_of(path) not in known:
        raise FileError(f"its name ends in none of {', '.join(known)}. Use one of them.")
    with needs_extra("io"):
        return importlib.import_module(f"{__name__}.{_MODULES[suffix_of(path)]}")


def read_stored(path: Path, known: tuple[str, ...]) -> Stored:
    """A file of any of the `known` formats."""
    reader = format_of(path, known)
    try:
        return reader.read(path)
    except (FileError, PermissionError):
        raise
    except Exception as error:  # on a damaged file, the libraries raise nearly anything
        raise FileError(
            f"it is truncated, damaged or no {suffix_of(path)} file ({last_line(error)})."
        ) from error
