"""What a type checker sees in a user's program."""

from pathlib import Path

import pytest

import shapeloss as sl

PROGRAM = """
import shapeloss as sl

sl.ShapeLoss()
sl.ShapeLosss()
sl.metrics.dice(1, 2, 3, 4)
"""


def test_a_misspelt_name_and_a_wrong_call_of_a_lazy_module_are_found(tmp_path):
    api = pytest.importorskip("mypy.api")
    # Only the package's own files are read, which keeps this quick.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {Path(sl.__file__).parents[1]}")
    options += ["--config-file", str(tmp_path / "mypy.ini"), "--cache-dir", str(tmp_path)]
    errors = [
        line for line in api.run([*options, "-c", PROGRAM])[0].splitlines() if "error:" in line
    ]
    assert {line.split(":")[1] for line in errors} == {"5", "6"}
