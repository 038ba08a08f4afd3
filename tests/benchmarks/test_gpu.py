"""The GPU benchmark, as far as a CPU can take it."""

import math
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import shapeloss as sl
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import kernel_checks, loss_checks
from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.job import Job
from benchmarks.gpu.plan import plan
from benchmarks.gpu.scenes import kidney_model
from shapeloss.distance import cpu as distance_kernel
from shapeloss.sums import cpu as sums_kernel

TINY = ["--device", "cpu", "--tiny"]


def read_outcomes(path):
    table = path.read_text(encoding="utf-8").partition("## Jobs\n\n")[2].partition("\n\n")[0]
    return dict(line.split(" | ")[:2] for line in table.replace("\n| ", "\n").splitlines()[2:])


@pytest.fixture
def run_jobs(monkeypatch, tmp_path):
    """Gives the command's status, each job's outcome and the report, for these jobs."""

    def run(jobs, *options):
        monkeypatch.setattr(command, "plan", lambda: jobs)
        status = command.main([*TINY, "--output", str(tmp_path / "gpu.md"), *options])
        report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
        return status, list(read_outcomes(tmp_path / "gpu.md").values()), report

    return run


def test_the_command_passes_what_a_cpu_can_check_and_nothing_else(tmp_path):
    arguments = [sys.executable, "-m", "benchmarks.gpu", *TINY, "--output", tmp_path / "gpu.md"]
    result = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
    outcomes = read_outcomes(tmp_path / "gpu.md")
    assert list(outcomes) == [job.name for job in plan()]
    for name, outcome in outcomes.items():
        if any(word in name for word in ("Triton", "TF32", "stalls", "CUDA")):
            assert outcome == "not run (needs CUDA)"
        else:
            assert outcome == ("timed" if name.endswith("classes") else "passed")
    assert (tmp_path / "gpu.md").read_text(encoding="utf-8").count("(target ≤") == 6


def planted(module, function, check, bench):
    """A check, while a kernel's results are 2% too large."""
    kernel = getattr(sys.modules[module], function)
    with mock.patch(f"{module}.{function}", lambda *arguments: 1.02 * kernel(*arguments)):
        return check(bench)


def die(bench):
    os._exit(3)


def hang(bench):
    threading.Event().wait()


def test_wrong_results_and_a_dead_process_are_reported_and_the_rest_goes_on(run_jobs):
    options = ("labels",), (1, 2, 8, 8), "contiguous", torch.float32
    sums = partial(kernel_checks.sums_equal_the_cpus, *options)
    loss = partial(loss_checks.equals_the_cpu, "DiceCrossEntropyLoss", 2, torch.float32)
    distances = partial(kernel_checks.distances_equal_the_cpus, "noise", None)
    status, outcomes, report = run_jobs(
        [
            Job("a", partial(planted, sums_kernel.__name__, "gradient", sums)),
            Job("b", partial(planted, sums_kernel.__name__, "gradient", loss)),
            Job("c", partial(planted, distance_kernel.__name__, "cpu_distance", distances)),
            Job("d", die),
            Job("e", distances),
        ]
    )
    assert (status, outcomes) == (1, ["FAILED"] * 4 + ["passed"])
    assert sum("2.0e-02" in line for line in report.splitlines() if line.startswith("|")) == 3
    assert "The process died (3)" in report


def test_the_budget_stops_a_job_that_hangs_and_starts_no_other(run_jobs):
    status, outcomes, _ = run_jobs([Job("a", hang), Job("b", die)], "--seconds", "1")
    assert (status, outcomes) == (1, ["FAILED", "not run (out of time)"])


@pytest.mark.parametrize(
    ("found", "expected"), [([1.0, 1.0], [[1.0, 1.0]]), ([math.nan], [1.0]), ([0.0], [0.0])]
)
def test_another_shape_a_nan_and_an_empty_reference_do_not_agree(found, expected):
    with pytest.raises(AssertionError):
        require_close(*([torch.ones(1), torch.tensor(x)] for x in (found, expected)), 0.1)


def test_every_public_loss_is_a_case():
    public = {getattr(sl, name) for name in sl.__all__ if name.endswith("Loss")}
    built = {type(case.build({1: kidney_model(2)})) for case in CASES.values()}
    assert public - built == {sl.SegmentationLoss}
