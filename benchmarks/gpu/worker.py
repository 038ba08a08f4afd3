"""Running jobs in another process, which can be replaced: a ruined CUDA context stays ruined."""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection

import torch

from benchmarks.gpu.job import Bench, Job, Outcome, Status

LONGEST_JOB = 120
"""In seconds. A kernel that hangs must not take the whole budget."""


def run(jobs: Iterable[Job], bench: Bench, seconds: float) -> Iterator[tuple[Job, Outcome]]:
    """Each job with its outcome, in turn, whatever became of those before it."""
    deadline, worker = time.monotonic() + seconds, _Worker(bench)
    try:
        for job in jobs:
            left = deadline - time.monotonic()
            if job.needs_cuda and bench.device.type != "cuda":
                yield job, Outcome(Status.NO_CUDA)
            elif left <= 0:
                yield job, Outcome(Status.NO_TIME)
            else:
                outcome, sound = worker.attempt(job, min(left, LONGEST_JOB))
                yield job, outcome
                if not sound:
                    worker.stop()
                    worker = _Worker(bench)
    finally:
        worker.stop()


class _Worker:
    def __init__(self, bench: Bench) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, bench), daemon=True)
        self.process.start()
        far_end.close()  # so that the pipe breaks if the process dies

    def attempt(self, job: Job, seconds: float) -> tuple[Outcome, bool]:
        """The outcome, and whether the process can take another job."""
        try:
            self.pipe.send(job)
            if self.pipe.poll(seconds):
                return self.pipe.recv()
            return Outcome(Status.FAILED, f"Stopped after {seconds:.0f} s."), False
        except (EOFError, ConnectionError):
            self.stop()
            return Outcome(Status.FAILED, f"The process died ({self.process.exitcode})."), False

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(2)
        self.process.kill()


def _serve(pipe: Connection, bench: Bench) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic mode demands it
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            outcome = _attempt(pipe.recv(), bench)
            pipe.send((outcome, outcome.status != Status.FAILED or _recover(bench.device)))


def _attempt(job: Job, bench: Bench) -> Outcome:
    try:
        torch.manual_seed(0)
        result = job.work(bench)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return Outcome(Status.FAILED, summary, traceback.format_exc())
    if isinstance(result, str):
        return Outcome(Status.PASSED, result)
    return Outcome(Status.TIMED, timing=result)


def _recover(device: torch.device) -> bool:
    """Free what a failure left, and try the device. A failed capture can spoil its generator."""
    try:
        gc.collect()
        torch.cuda.empty_cache()
        torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True
