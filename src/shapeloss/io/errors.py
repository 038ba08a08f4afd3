"""The error for a file that cannot be read or written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FileError(ValueError):
    """What is wrong with a file. The `reason` calls it "it", and `blaming` adds its path."""

    def __init__(self, reason: str, path: Path | None = None, action: str = "read") -> None:
        super().__init__(reason if path is None else f"Cannot {action} {path}: {reason}")
        self.reason, self.path = reason, path


@contextmanager
def blaming(path: Path, action: str = "read") -> Iterator[None]:
    """Put the file's name in every error."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise FileError(str(error), path, action) from error


def last_line(error: Exception) -> str:
    """Where a library's long message gives the reason."""
    return str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
