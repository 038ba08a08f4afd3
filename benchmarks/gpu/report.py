"""The outcomes as Markdown."""

from collections import Counter
from collections.abc import Mapping

from benchmarks.gpu.job import Outcome
from benchmarks.speed.report import HEADER, table_rows

Outcomes = Mapping[str, Outcome]


def markdown(outcomes: Outcomes, planned: int) -> str:
    """The whole report, of the jobs so far."""
    timings = [table_rows(outcome.timing) for outcome in outcomes.values() if outcome.timing]
    rows = [row(name, outcome) for name, outcome in outcomes.items()]
    parts = [
        "# shapeloss on a device",
        tally(outcomes, planned),
        "## Timings",
        "Nothing is compiled, though nnU-Net by default compiles its network and its Dice.",
        "\n".join([HEADER, *timings]),
        "## Jobs",
        "\n".join(["| Job | Outcome | Note |", "|---|---|---|", *rows]),
    ]
    for name, outcome in outcomes.items():
        if outcome.traceback:
            parts += [f"### {name}", f"```\n{outcome.traceback}```"]
    return "\n\n".join(parts) + "\n"


def row(name: str, outcome: Outcome) -> str:
    """One job's line of the table."""
    note = outcome.note.replace("|", r"\|")
    return f"| {name} | {outcome.status} | {note} |"


def tally(outcomes: Outcomes, planned: int) -> str:
    """How many jobs came to each end, and how many goals were met."""
    counts = Counter(outcome.status for outcome in outcomes.values())
    ends = ", ".join(f"{count} {status}" for status, count in counts.items())
    timings = [outcome.timing for outcome in outcomes.values() if outcome.timing]
    met = [goal.met for timing in timings for goal in timing.targets if goal.at_most]
    return f"{len(outcomes)} of {planned} jobs: {ends}. Goals met: {sum(met)} of {len(met)}."
