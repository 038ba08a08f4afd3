"""Rewriting a folder of label files into another one."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from shapeloss._utils.words import plural
from shapeloss.cli import options
from shapeloss.cli.batch import Batch
from shapeloss.cli.text import printable
from shapeloss.io.cases import Case, Cases
from shapeloss.io.formats import MASK_SUFFIXES, suffix_of
from shapeloss.io.pairs import files_to_write


def rewrite(
    cases: Cases,
    output: Path,
    change: Callable[[Case], tuple[np.ndarray, str]],
    *,
    title: str,
    overwrite: bool,
) -> None:
    """Write each file with the labels that `change` gives, and print what it says about them."""
    targets = _plan(cases, output, overwrite)

    def work(name: str) -> tuple[bool, str]:
        case = cases.read(name)
        labels, remark = change(case)
        case.write(targets[name], labels)
        return not np.array_equal(labels, case.labels), remark

    batch, changes = Batch(cases.paths), []
    for name, (changed, remark) in batch.map(title, work):
        tqdm.write(printable(f"{name}: {remark}"))
        changes.append(changed)
    files = plural(len(changes), "file")
    print(printable(f"Wrote {files} to {output}, {sum(changes)} with changes."))
    batch.finish()


def _plan(cases: Cases, output: Path, overwrite: bool) -> dict[str, Path]:
    """Where each file goes. The names are the inputs', so a wrong folder would lose its files."""
    if cases.source.is_file() and suffix_of(output) in MASK_SUFFIXES:
        targets = dict.fromkeys(cases.paths, output)
    elif output.resolve().is_file():
        raise ValueError(f"{output} is a file. Name a folder for the output.")
    else:
        targets = {name: output / name for name in cases.paths}
    options.refuse_inputs(targets.values(), cases.paths.values())
    for target in chain.from_iterable(map(files_to_write, targets.values())):
        options.check_writable(target)
        if target.resolve().exists() and not overwrite:
            raise ValueError(f"{target} exists. Choose a new folder, or give --overwrite.")
    return targets
