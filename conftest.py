"""The examples in the source's docstrings run as tests, each in a temporary folder."""

from importlib.util import find_spec

import pytest

pytest_plugins = ["missing_packages"]

_NEEDS = {
    "src/shapeloss/integrations/nnunet/trainer.py": "nnunetv2",
    "src/shapeloss/integrations/nnunet/padding.py": "nnunetv2",
    "src/shapeloss/integrations/nnunet/dice.py": "nnunetv2",
    "src/shapeloss/integrations/nnunet/lookup": "nnunetv2",
}
collect_ignore = [path for path, package in _NEEDS.items() if find_spec(package) is None]


@pytest.fixture(autouse=True)
def _doctest_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
