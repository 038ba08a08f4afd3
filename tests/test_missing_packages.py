"""The plugin that skips what needs a missing package, on a small suite of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITE = {
    "test_module.py": "import absent_package.part",  # counts twice: for its tests and its doctests
    "folder/conftest.py": "import absent_package",
    "folder/test_inside.py": "def test(): assert False",
    "example.py": '"""\n>>> import absent_package\n"""',
    "helper.py": "import absent_package\nVALUE = 1",
    "test_calls.py": """
import pytest

@pytest.fixture
def needy(): import absent_package

def test_fixture(needy): pass
def test_call(): import absent_package
def test_after_a_failed_collection(): from helper import VALUE
def test_wrapped(): raise ValueError from ModuleNotFoundError(name="absent_package")
def test_a_missing_submodule_fails(): import json.absent
def test_another_fault_fails(): assert False
""",
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], {"failed": "2", "skipped": "9"}), (["-p", "no_skips"], {"failed": "6", "error": "4"})],
    ids=["skipped", "in CI"],
)
def test_what_needs_a_missing_package(tmp_path, options, expected):
    (tmp_path / "folder").mkdir()
    for name, text in SUITE.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "missing_packages", *options]
    command += ["--doctest-modules", "--import-mode=importlib", "--continue-on-collection-errors"]
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", ".ci"))
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", result.stdout.splitlines()[-1])
    assert {outcome: count for count, outcome in counts} == expected
