"""Errors about options, which the command can restate in its own spelling."""

from numbers import Integral
from typing import Any


class OptionError(ValueError):
    """Bad input that an option would mend. Its message names `option` between two texts.

    Examples:
        >>> print(OptionError("The organ is cut. Pass ", "keep_cut", True, " to keep it."))
        The organ is cut. Pass keep_cut=True to keep it.
    """

    def __init__(self, before: str, option: str = "", value: Any = None, after: str = "") -> None:
        super().__init__(before, option, value, after)
        self.before, self.option, self.value, self.after = before, option, value, after

    def __str__(self) -> str:
        value = "" if self.value is None else repr(self.value)
        return self.before + f"{self.option}={value}" * bool(self.option) + self.after


def read_count(name: str, value: Any) -> int | None:
    """An argument that is `None` or a whole number from 1 up, of Python, NumPy or torch."""
    count = value.tolist() if hasattr(value, "tolist") else value
    if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
        raise ValueError(f"{name} must be a whole number from 1 up, but is {value!r}.")
    return None if count is None else int(count)
