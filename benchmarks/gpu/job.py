"""What a job is, and what can come of it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from benchmarks.speed.measure import Comparison, Setup


@dataclass(frozen=True)
class Bench(Setup):
    """The setup. If it is `tiny`, the timings are of toy sizes."""

    tiny: bool = False


class Job(NamedTuple):
    """`work` returns a note if it is a check, and else what it timed. It fails by raising.

    It goes to another process, so it must pickle.
    """

    name: str
    work: Callable[[Bench], str | Comparison]
    needs_cuda: bool = False


class Status(StrEnum):
    PASSED = "passed"
    TIMED = "timed"
    FAILED = "FAILED"
    NO_CUDA = "not run (needs CUDA)"
    NO_TIME = "not run (out of time)"


class Outcome(NamedTuple):
    status: Status
    note: str = ""
    traceback: str = ""
    timing: Comparison | None = None
