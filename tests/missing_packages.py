"""A pytest plugin: a module, test, doctest or page that fails for want of a package is skipped.

CI loads `no_skips`, and then it still fails. These hooks are not in a `conftest.py`, where they
would miss a failure of the `conftest.py` in a folder below.
"""

import sys
import traceback
from doctest import UnexpectedException
from importlib.util import find_spec

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if error := _skip_for_a_missing_package(report, report.call, collector):
        # pytest keeps a module whose import failed, and a later import would get that half of it.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "<module>":
                sys.modules.pop(frame.f_globals["__name__"], None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    _skip_for_a_missing_package(report, call, item)
    return report


def _skip_for_a_missing_package(report, call, node):
    """Gives the failed import, if that made it change the report."""
    if not (report.failed and call.excinfo) or node.config.pluginmanager.has_plugin("no_skips"):
        return None
    error = _failed_import(call.excinfo.value)
    package = error and error.name.partition(".")[0]
    if not package or find_spec(package):  # a missing part of a package that is there is a fault
        return None
    report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"needs {package}")
    return error


def _failed_import(error):
    if isinstance(error, UnexpectedException):
        return _failed_import(error.exc_info[1])
    if isinstance(error, ModuleNotFoundError) and error.name:
        return error
    return error.__cause__ and _failed_import(error.__cause__)
