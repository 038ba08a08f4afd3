"""The commands, and their help."""

import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import shapeloss as sl
from shapeloss._utils.files import write_atomically
from shapeloss.cli import options
from shapeloss.cli.evaluate import evaluate
from shapeloss.cli.facts import describe
from shapeloss.cli.report import render_report
from shapeloss.cli.scores import NUMBER_FORMATS, score_files
from shapeloss.cli.text import as_csv, as_table, printable
from shapeloss.demo.experiment import STEPS, run_demo
from shapeloss.demo.picture import render_picture
from shapeloss.io import MaskFolder, list_masks, read_organ
from shapeloss.shape_model.fit.label_maps import MAX_MASKS, check_count

_INTERRUPTED = 130  # what typer makes of Ctrl+C

app = typer.Typer(
    help="Fit a shape model to a folder of masks, look at it, and score other masks with it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class PoseMethod(StrEnum):
    """The values of `--pose`."""

    stn = "stn"
    moments = "moments"
    none = "none"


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
) -> None:
    """Train a small U-Net with and without the shape loss, on simulated ultrasound."""
    options.check_output(output, ".png")
    write_atomically(output, render_picture(run_demo(steps)))
    print(f"\nSaved the picture as {printable(str(output))}")


@app.command()
def fit(
    folder: options.Folder,
    output: Annotated[
        Path, Option("--output", "-o", help="The model, such as kidney.safetensors.")
    ],
    labels: options.Labels = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
    keep_cut: options.KeepCut = False,
    variance: Annotated[
        float | None,
        Option(
            min=0.01,
            max=1,
            metavar="SHARE",
            help="Keep the fewest modes that hold this share of the variance.",
            show_default="0.99, but at most 32 modes",
        ),
    ] = None,
    modes: Annotated[int | None, Option(min=1, metavar="N", help="Or keep this many.")] = None,
    pose: Annotated[
        PoseMethod,
        Option(help="Align by a network, by moments alone (much faster), or not at all."),
    ] = PoseMethod.stn,
    seed: Annotated[int, Option(min=0, metavar="N", help="Equal seeds give equal models.")] = 0,
    device: options.Device = "cpu",
) -> None:
    """Fit a shape model to a folder of masks, with one organ in each.

    Empty masks, and organs that the scan's edge cuts, are left out and listed.
    """
    if variance is not None and modes is not None:
        raise ValueError("Give --variance or --modes, not both.")
    paths, torch_device = list_masks(folder), options.read_device(device)
    check_count(len(paths))
    options.check_output(output, ".safetensors", paths)
    warnings.filterwarnings("ignore", "Files left out")  # they are listed below
    masks = MaskFolder(
        folder,
        labels=options.read_labels(labels),
        segment=segment,
        spacing=options.read_spacing(spacing),
        keep_cut=keep_cut,
        progress=sys.stderr.isatty(),
    )
    _account_for(masks, folder, segment)
    # A share that was asked for is not cut short by the default limit on modes.
    share: dict[str, Any] = {"variance": variance, "max_modes": MAX_MASKS} if variance else {}
    model = sl.fit_shape_model(
        masks,
        spacing=masks.spacings,
        names=masks.names,
        modes=modes,
        **share,
        pose=pose.value,
        seed=seed,
        device=torch_device,
        progress=sys.stderr.isatty(),
    )
    model.save(output)
    _print_facts(model)
    print(f"\nSaved. To see it: shapeloss inspect {printable(shlex.quote(str(output)))}")


@app.command()
def inspect(
    model: options.Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The report.", show_default="MODEL's name, with .html"),
    ] = None,
) -> None:
    """Print what a model holds, and write a report that opens in any browser."""
    loaded = sl.ShapeModel.load(model)
    output = output or model.with_suffix(".html")
    options.check_output(output, ".html", [model])
    _print_facts(loaded)
    write_atomically(output, render_report(loaded, model.name).encode())
    print(f"\nSaved the report as {printable(str(output))}")


@app.command()
def score(
    model: options.Model,
    folder: options.Folder,
    output: Annotated[
        Path | None, Option("--output", "-o", "--csv", help="Also write the table as CSV.")
    ] = None,
    labels: options.Labels = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
    device: options.Device = "cpu",
) -> None:
    """List each mask's unusualness, volume and pose, the most unusual first.

    It needs no ground truth, so it can flag failed segmentations.
    """
    loaded, paths = sl.ShapeModel.load(model).to(options.read_device(device)), list_masks(folder)
    if output is not None:
        options.check_output(output, ".csv", [model, *paths])
    chosen, fallback = options.read_labels(labels), options.read_spacing(spacing)
    rows = score_files(
        loaded, paths, lambda p: read_organ(p, labels=chosen, segment=segment, spacing=fallback)
    )
    if output is not None:  # first, since a reader such as `head` may close the pipe
        write_atomically(output, as_csv(rows))
    print(as_table(rows, NUMBER_FORMATS))


app.command()(evaluate)


def _account_for(masks: MaskFolder, folder: Path, segment: str | None) -> None:
    for name, reason in masks.left_out.items():
        print(f"Left out {printable(name)}: {reason}")
    if len(masks) < 2:
        reasons = "".join(f"; {n} {why}" for why, n in Counter(masks.left_out.values()).items())
        raise ValueError(
            f"A fit needs 2 whole organs, but {folder} holds {len(masks)}{reasons}. "
            "Add masks, or see --labels and --keep-cut."
        )
    organ = f"segment {segment!r}" if segment else "label " + " + ".join(map(str, masks.labels))
    print(f"Fitting {organ} of {len(masks)} masks.")
    if masks.spacings is None:
        print("They store no spacing and none was given, so lengths are in voxels.")
    print(flush=True)


def _print_facts(model: sl.ShapeModel) -> None:
    facts = describe(model)
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {printable(fact)}" for name, fact in facts.items()))
