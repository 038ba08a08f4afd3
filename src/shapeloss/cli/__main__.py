"""`python -m shapeloss.cli`, for where the `shapeloss` script is not on the path."""

from shapeloss.cli import main

raise SystemExit(main())
