"""Working through many files, so that a bad one is named and does not cost the rest."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

from shapeloss.cli.text import describe_error, printable
from shapeloss.io.errors import FileError

_Result = TypeVar("_Result")


class Batch:
    """Keeps the failures of a command until its other work is done.

    Attributes:
        failures: The reason for each, by name.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.failures: dict[str, str] = {}

    def map(self, title: str, work: Callable[[str], _Result]) -> Iterator[tuple[str, _Result]]:
        """Each name with its result, under a progress bar. If there is none at all, it raises."""
        for name in tqdm(self._names, title, leave=False, unit="file", disable=None):
            try:
                result = work(name)
            except (ValueError, OSError) as error:
                prefix = "" if isinstance(error, FileError) else f"{name}: "
                self.failures[name] = prefix + describe_error(error)
            else:
                yield name, result
        if len(self.failures) == len(self._names):
            first, *others = self.failures.values()
            raise ValueError(first + f" The other {len(others)} failed too." * bool(others))

    def finish(self, lines: Iterable[str] | None = None) -> None:
        """Name each failure, or print `lines` for them, and fail if there was one."""
        sys.stdout.flush()
        for reason in self.failures.values() if lines is None else lines:
            print(printable(reason), file=sys.stderr)
        if self.failures:
            failed, total = len(self.failures), len(self._names)
            raise ValueError(f"{failed} of {total} cases were left out, as listed above.")
