"""`shapeloss inspect`: a model's facts, its report, and its mean shape for other programs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from shapeloss._utils.files import write_atomically
from shapeloss.api import ShapeModel
from shapeloss.cli import options
from shapeloss.cli.facts import print_facts
from shapeloss.cli.mean_shape import MESH_SUFFIXES, write_mean_labels, write_mean_mesh
from shapeloss.cli.report import render_report
from shapeloss.cli.text import printable
from shapeloss.io.formats import MASK_SUFFIXES


def inspect(
    model: options.Model,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The report.", show_default="MODEL's name, with .html"),
    ] = None,
    mean: Annotated[
        Path | None, Option(help="Also write the mean shape as a label file, such as mean.nii.gz.")
    ] = None,
    mesh: Annotated[
        Path | None, Option(help="Also write a 3D mean shape as a mesh: .stl or .obj.")
    ] = None,
) -> None:
    """Print what a model holds, and write a report that opens in any browser."""
    loaded = ShapeModel.load(model)
    output = output or model.with_suffix(".html")
    for path, suffixes in ((output, (".html",)), (mean, MASK_SUFFIXES), (mesh, MESH_SUFFIXES)):
        if path is not None:
            options.check_output(path, suffixes, [model])
    if mesh is not None and loaded.frame.dims != 3:
        raise ValueError("A mesh needs a 3D model. Write this one's mean shape with --mean.")
    print_facts(loaded)
    print()
    for path, write in ((mean, write_mean_labels), (mesh, write_mean_mesh)):
        if path is not None:
            write(path, loaded)
            print(f"Saved the mean shape as {printable(str(path))}")
    write_atomically(output, render_report(loaded, model.name).encode())
    print(f"Saved the report as {printable(str(output))}")
