"""The list of commands. Each but the demo has a module of its own."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from shapeloss._utils.files import write_atomically
from shapeloss.cli import options
from shapeloss.cli.complete import complete
from shapeloss.cli.evaluate import evaluate
from shapeloss.cli.fit import fit
from shapeloss.cli.inspect import inspect
from shapeloss.cli.refine import refine
from shapeloss.cli.score import score
from shapeloss.cli.text import printable
from shapeloss.demo import clicks, clicks_picture, papers, papers_picture
from shapeloss.demo.training import STEPS

_INTERRUPTED = 130  # what typer makes of Ctrl+C

app = typer.Typer(
    help="Fit a shape model to label files. Use it to check, correct and complete others.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def run(arguments: Sequence[str]) -> int:
    """Run a command; with none, show the help."""
    try:
        status = app(list(arguments) or ["--help"], prog_name="shapeloss", standalone_mode=False)
    except typer.TyperException as error:
        raise ValueError(f"{error.format_message().rstrip('.')}. See --help.") from error
    if status == _INTERRUPTED:
        print("Interrupted.", file=sys.stderr)
    return status or 0


@app.command()
def demo(
    output: Annotated[Path, Option("--output", "-o", help="The picture.")] = Path(
        "shapeloss-demo.png"
    ),
    steps: Annotated[int, Option(min=1, metavar="N", help="Training steps per network.")] = STEPS,
    on_clicks: Annotated[
        bool, Option("--clicks", help="Train on clicks instead, with and without a shape model.")
    ] = False,
) -> None:
    """Train a small U-Net on simulated scans, with each paper's loss and without."""
    options.check_output(output, ".png")
    if on_clicks:
        figure = clicks_picture.draw(clicks.run_demo(steps))
    else:
        figure = papers_picture.draw(papers.run_demo(steps))
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight", pad_inches=0.15)
    write_atomically(output, png.getvalue())
    print(f"\nSaved the picture as {printable(str(output))}")


for command in (fit, inspect, score, refine, complete, evaluate):
    app.command()(command)
