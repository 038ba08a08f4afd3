import numpy as np
import pytest
import torch

from shapeloss._utils.spacing import read_spacing, spacing_tuple

ROWS = [[0.5, 2.0], [1.0, 3.0], [4.0, 0.25]]


@pytest.mark.parametrize("hold", [list, tuple, np.array, torch.tensor, lambda x: list(np.array(x))])
def test_every_container_gives_one_row_per_sample(device, hold):
    like = torch.zeros(3, 1, 4, 4, device=device)
    assert read_spacing(hold(ROWS), like).tolist() == ROWS
    assert read_spacing(hold(ROWS[0]), like).tolist() == [ROWS[0]] * 3


def test_numpy_floats_become_python_floats():
    assert [type(step) for step in spacing_tuple(tuple(np.float32([1, 2])), 2)] == [float, float]


@pytest.mark.parametrize(
    "spacing",
    [1.0, (), (1, 1, 1), (1, 0), (1, np.nan), np.array([-1, 1]), ROWS[:2], [torch.ones(3)] * 2],
)
def test_bad_spacing_is_refused(spacing):
    with pytest.raises(ValueError, match="spacing"):
        read_spacing(spacing, torch.zeros(3, 1, 4, 4))


@pytest.mark.parametrize("spacing", ["12", ("1", "2"), (None, 1), [np.ones(2)] * 2])
def test_what_is_not_numbers_is_refused(spacing):
    with pytest.raises(ValueError, match="must hold 2 numbers"):
        spacing_tuple(spacing, 2)
