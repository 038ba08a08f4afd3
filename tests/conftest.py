"""`pytest --device cuda` runs every test that takes the `device` fixture on that device."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the tests on this torch device")


def pytest_configure(config):
    torch.set_num_threads(1)
    name = config.getoption("--device")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise pytest.UsageError(f"--device {name} is not available: {error}") from error


@pytest.fixture(scope="session")
def device(request):
    return torch.zeros(1, device=request.config.getoption("--device")).device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
