"""Optional dependencies, and what to say when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says how to install `extra`.

    Examples:
        >>> with needs_extra("io"):
        ...     from PIL import Image
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with the extra [{extra}]: in a checkout of "
            f'shapeloss, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
