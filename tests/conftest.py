"""`pytest --device cuda` runs every test that takes the `device` fixture on that device."""

import os

import pytest
import torch
from phantoms import SPACING, fit_kidneys, hearts, kidney_pair

import shapeloss as sl


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="run the tests on this torch device")


def pytest_configure(config):
    torch.set_num_threads(1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode demands it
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


# The models are fitted once, and shared. They stay on the CPU. Deepcopy one before changing it.
@pytest.fixture(scope="session")
def model_2d():
    """An STN and 6 modes of the kidneys in phantoms.py."""
    return fit_kidneys(2, 40, modes=6, cells=1500, stn_steps=150)


@pytest.fixture(scope="session")
def model_3d():
    """The same in 3D."""
    return fit_kidneys(3, 24, modes=6, cells=5000, stn_steps=60)


@pytest.fixture(scope="session")
def heart_model():
    """A joint model of the three structures of the 2D hearts in phantoms.py."""
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 2000, "progress": False}
    return sl.fit_shape_model(hearts(2, range(30)), structures=[1, 2, 3], modes=10, **options)


@pytest.fixture(scope="session")
def pair_model():
    """A model of one 2D kidney, fitted on images that hold two."""
    options = {"spacing": SPACING[2], "pose": "moments", "cells": 1500, "progress": False}
    return sl.fit_shape_model([kidney_pair(2, seed) for seed in range(15)], modes=6, **options)


@pytest.fixture(scope="session", params=[2, 3], ids=["2d", "3d"])
def dims(request):
    return request.param


@pytest.fixture(scope="session")
def model(request, dims):
    """Each of the two in turn."""
    return request.getfixturevalue(f"model_{dims}d")
