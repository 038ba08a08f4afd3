"""A pytest plugin under which a missing package fails a test, where it would have skipped it."""

import importlib

import pytest

pytest.importorskip = lambda name, *_, **__: importlib.import_module(name)
