"""What only a real card can show: `pytest --device cuda`. The checks are the GPU benchmark's."""

import pytest

from benchmarks.gpu import loss_checks
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.job import Bench


@pytest.mark.parametrize("claim", loss_checks.ON_CUDA)
@pytest.mark.parametrize("name", CASES)
def test_on_a_card(name, claim, device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    loss_checks.ON_CUDA[claim](name, Bench(device))  # it asserts
