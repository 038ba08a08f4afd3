"""Two real processes on the CPU, with different data. Rank 0 alone validates after every step."""

import os
import subprocess
import sys

import pytest
import torch
from frameworks import ddp_worker


@pytest.fixture(scope="module")
def ranks(model_2d, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    model_2d.save(folder / "model.safetensors")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, ddp_worker.__file__, folder]
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("case", ddp_worker.CASES)
def test_both_ranks_end_with_equal_weights(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert first["terms"]["voxels"] != second["terms"]["voxels"]
    assert first["steps"] == second["steps"] == ddp_worker.STEPS
    for name in ("voxels", "mode_0"):
        assert abs(first["weights"][name] - 1) > 1e-3, "the weights adapt"
    for part in ("weights", "parameters"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)


def test_each_rank_keeps_its_own_faults_and_coverage(ranks):
    (clean, first), (fault, second) = (rank["faults"] for rank in ranks)
    assert not clean
    assert "label 7" in fault
    assert first["whole"] == 1
    assert second["absent"] == pytest.approx(2 / 3)  # the patch with the bad label is not empty
