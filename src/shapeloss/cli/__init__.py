"""The `shapeloss` command. Needs the extra `[cli]`."""

import sys
from collections.abc import Sequence

from shapeloss._utils.extras import needs_extra
from shapeloss.cli.text import in_options, printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure is one line on standard error."""
    try:
        with needs_extra("cli"):
            from shapeloss.cli.app import run

            return run(sys.argv[1:] if arguments is None else arguments)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, ModuleNotFoundError) as error:
        return _fail(str(error))


def _fail(message: str) -> int:
    print(f"Error: {printable(in_options(message))}", file=sys.stderr)
    return 1
