"""Text that stays text, in a terminal and in a spreadsheet."""

import csv
import io
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from shapeloss._utils.errors import OptionError

Row: TypeAlias = Mapping[str, str | float]

_FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """Spell out line breaks, terminal escapes and undecodable bytes, as file names may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe_error(error: Exception) -> str:
    """An error's message, with the command's option in place of the library's keyword."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if not isinstance(error, OptionError) or not error.option:
        return str(error)
    words = ["--" + error.option.replace("_", "-")]
    if error.value is not None and error.value is not True:
        parts = error.value if isinstance(error.value, tuple | list) else [error.value]
        words.append(("x" if error.option == "spacing" else ",").join(map(str, parts)))
    return error.before + shlex.join(words) + error.after


def as_table(rows: Sequence[Row], formats: Mapping[str, str]) -> str:
    """Aligned columns. Those in `formats` hold numbers; a missing value is blank."""
    columns = []
    for name in rows[0]:
        cells = [name, *(_cell(row[name], formats.get(name, "")) for row in rows)]
        width = max(map(len, cells))
        columns.append([c.rjust(width) if name in formats else c.ljust(width) for c in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def as_csv(rows: Sequence[Row]) -> bytes:
    """A file that a spreadsheet opens with its accents intact, and without running any cell."""
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return file.getvalue().encode("utf-8-sig")


def _cell(value: str | float, style: str) -> str:
    if isinstance(value, str):
        return printable(value)
    return "" if math.isnan(value) else format(value, style)


def _csv_cell(value: str | float) -> str | float:
    if isinstance(value, str):
        text = printable(value)
        return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
    if isinstance(value, int):
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else ""
