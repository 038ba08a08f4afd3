"""`shapeloss fit`: from a folder of label files to a model file."""

import json
import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from tqdm.auto import tqdm
from typer import Option

from shapeloss.cli import options
from shapeloss.cli.facts import print_facts
from shapeloss.cli.slices import SLICE, slice_axis
from shapeloss.cli.text import printable
from shapeloss.fit.label_maps import MAX_MASKS, LabelMap, check_count
from shapeloss.fit.pipeline import fit_shape_model
from shapeloss.fit.selection import CUT, LeftOutWarning
from shapeloss.inputs.labels import select_labels
from shapeloss.io import MaskFolder, list_masks
from shapeloss.shape_model.structures import Structures, name_structure


def fit(
    folder: options.Folder,
    output: Annotated[
        Path, Option("--output", "-o", help="The model, such as kidney.safetensors.")
    ],
    labels: Annotated[
        str | None,
        Option(
            metavar="1,2", help="The labels that together make one organ.", show_default="all but 0"
        ),
    ] = None,
    structures: Annotated[
        str | None,
        Option(metavar="1,2,3+4", help="Or several structures in one model. + joins labels."),
    ] = None,
    instances: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The most organs in a file. 1 takes all pieces as one shape.",
            show_default="counted",
        ),
    ] = None,
    slices: Annotated[
        bool, Option("--slices", help="Fit a 2D model to the slices of volumes with thick slices.")
    ] = False,
    keep_cut: Annotated[
        bool, Option("--keep-cut", help="Keep organs that the scan's edge cuts.")
    ] = False,
    pattern: options.Pattern = None,
    segment: options.Segment = None,
    spacing: options.Spacing = None,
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
        Literal["stn", "moments", "none"],
        Option(help="Align by a network, by moments alone (much faster), or not at all."),
    ] = "stn",
    seed: Annotated[int, Option(min=0, metavar="N", help="Equal seeds give equal models.")] = 0,
    device: options.Device = "cpu",
) -> None:
    """Fit a shape model to a folder of label files.

    Paired organs are split. Broken files, empty masks, specks and cut organs are left out.
    """
    if variance is not None and modes is not None:
        raise ValueError("Give --variance or --modes, not both.")
    if sum(choice is not None for choice in (labels, structures, segment)) > 1:
        raise ValueError("Give only one of --labels, --structures and --segment.")
    union = options.read_labels(labels)
    chosen = (tuple(union),) if union else options.read_structures(structures)
    paths, torch_device = list_masks(folder, pattern), options.read_device(device)
    check_count(len(paths))
    options.check_output(output, ".safetensors", paths)
    # A share that was asked for is not cut short by the default limit on modes.
    share: dict[str, Any] = {"variance": variance, "max_modes": MAX_MASKS} if variance else {}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftOutWarning)  # they are listed instead
        masks = MaskFolder(
            folder,
            pattern=pattern,
            labels=sum(chosen, ()) if chosen else None,
            segment=segment,
            spacing=options.read_spacing(spacing),
            keep_cut=True,  # the fit judges each organ of a pair on its own
            progress=sys.stderr.isatty(),
        )
        _announce(masks, folder, chosen, segment, slices)
        numbering = json.dumps(masks.segments) if chosen and masks.segments else None
        notes = {"segment": segment, "segments": numbering, "slices": "yes" if slices else None}
        chosen = ((1,),) if segment else chosen
        # This gives the stream a length, so that the fit's progress bar has an end.
        maps = tqdm(masks.label_maps(as_one=chosen is None), total=len(masks), disable=True)
        model = fit_shape_model(
            _slices(maps, chosen or (masks.labels,), masks.axes) if slices else maps,
            structures=chosen,
            instances=instances,
            keep_cut=keep_cut,
            modes=modes,
            **share,
            pose=pose,
            axes=None if slices else masks.axes,
            notes={name: note for name, note in notes.items() if note},
            seed=seed,
            device=torch_device,
            progress=sys.stderr.isatty(),
        )
    model.save(output)
    _print_left_out(model.summary.left_out)
    if not slices and Counter(model.summary.left_out.values())[CUT] > len(model.summary.names):
        print("Most organs meet the scan's edge. See --keep-cut, or --slices if slices are thick.")
    print()
    print_facts(model)
    print(f"\nSaved. To see it: shapeloss inspect {printable(shlex.quote(str(output)))}")


def _announce(
    masks: MaskFolder, folder: Path, chosen: Structures | None, segment: str | None, slices: bool
) -> None:
    _print_left_out(masks.left_out)
    if len(masks) < (1 if slices else 2):
        reasons = "".join(f"; {n} {why}" for why, n in Counter(masks.left_out.values()).items())
        raise ValueError(
            f"A fit needs 2 masks, but {folder} holds {len(masks)}{reasons}. Add masks, or see "
            "--labels."
        )
    what = ", ".join(map(name_structure, chosen or [masks.labels]))
    print(f"Fitting {f'segment {segment!r}' if segment else what} of {len(masks)} files.")
    if chosen is None and len(masks.labels) > 1:
        print("They count as one organ. To keep them apart, give --structures.")
    if masks.spacings is None:
        print("The files store no spacing and none was given, so lengths are in voxels.")
    sys.stdout.flush()


def _print_left_out(reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        print(printable(f"Left out {name}: {reason}"))


def _slices(
    maps: Iterable[LabelMap], structures: Structures, axes: str | None
) -> Iterator[LabelMap]:
    """The slices that hold every structure."""
    for labels, spacing, name in maps:
        if labels.ndim != 3:
            raise ValueError(f"--slices is for volumes, but {name} is 2D already.")
        axis, steps = slice_axis(spacing, oriented=axes is not None)
        for index in range(labels.shape[axis]):
            section = labels.take(index, axis)
            if all(select_labels(section, structure).any() for structure in structures):
                yield LabelMap(section, steps, f"{name}{SLICE}{index}")
