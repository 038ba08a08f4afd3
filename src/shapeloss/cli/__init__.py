"""The `shapeloss` command. Needs the extra `[cli]`."""

import sys
from collections.abc import Sequence

from shapeloss._utils.extras import needs_extra
from shapeloss.cli.text import describe_error, printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure is one line on standard error."""
    try:
        with needs_extra("cli"):
            from shapeloss.cli.app import run

            return run(sys.argv[1:] if arguments is None else arguments)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"Error: {printable(describe_error(error))}", file=sys.stderr)
        return 1
