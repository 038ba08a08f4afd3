"""Writing files so that a failure loses nothing."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace `path` with `content` in one step, or leave it as it was.

    A symbolic link stays, and the file behind it is replaced. The file keeps its permissions.
    """
    write_together({Path(path): content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """As `write_atomically`, but no file is replaced until all are on the disk."""
    drafts = {}
    try:
        for name, content in contents.items():
            path = name.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}.partial")
            drafts[draft] = path
            with draft.open("wb") as file:
                if path.exists():  # before any content, which may be private
                    shutil.copymode(path, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for draft, path in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Of the files that writing to `paths` would replace. All names of one file give the same.

    `new/../old` does not exist while `new` does not, but writing to it replaces `old`.
    """
    found = (os.stat(real) for real in map(os.path.realpath, paths) if os.path.exists(real))
    return {(status.st_dev, status.st_ino) for status in found}
