"""`fit_shape_model` on two threads. A fit is long, so each runs once, whatever the repeats."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.speed import inputs
from benchmarks.speed.inputs import Kidneys
from benchmarks.speed.measure import Comparison, Setup, Target, Work, peak_bytes, seconds, threads
from shapeloss import fit_shape_model

SCAN, SCAN_SPACING = (512, 512, 300), (0.8, 0.8, 1.0)
# Of 4 GB, the rest is for Python and torch.
MOST_GIGABYTES = 3.5


def run(setup: Setup) -> Iterator[Comparison]:
    kidneys = inputs.kidneys(setup)
    _fit(kidneys[:3], 3, setup, stn_steps=1)  # loads the kernels and the optimiser
    yield _with_and_without_the_stn(kidneys, setup)
    yield _many_masks(kidneys, setup)
    yield _whole_scans(setup)


def _with_and_without_the_stn(kidneys: Kidneys, setup: Setup) -> Comparison:
    fit = partial(_fit, kidneys, len(kidneys), setup)
    contenders = {pose: partial(fit, pose=pose) for pose in ("stn", "moments")}
    result = _run_once(f"Fitting {len(kidneys)} kidneys", contenders, setup)
    result.targets[:0] = [
        Target("seconds with the STN", result.seconds["stn"], at_most=180),
        Target("seconds without", result.seconds["moments"], at_most=30),
    ]
    return result


def _many_masks(kidneys: Kidneys, setup: Setup) -> Comparison:
    fit = partial(_fit, kidneys, 1600, setup, pose="moments")
    return _run_once("Fitting a stream of 1,600 kidneys", {"moments": fit}, setup)


def _whole_scans(setup: Setup) -> Comparison:
    scan = inputs.kidney(setup, SCAN, SCAN_SPACING)[0, 0].cpu().numpy().view(np.uint8)
    fit = partial(_fit, [(scan, SCAN_SPACING)], 8, setup, pose="moments")
    return _run_once("Fitting a stream of 8 scans of 512×512×300", {"moments": fit}, setup)


def _fit(kidneys: Kidneys, count: int, setup: Setup, **options: object) -> None:
    """Fit `count` masks, each a fresh copy as if just read, going round `kidneys`."""
    masks, spacings = zip(*itertools.islice(itertools.cycle(kidneys), count), strict=True)
    stream = (mask.copy() for mask in masks)
    fit_shape_model(stream, spacing=spacings, device=setup.device, progress=False, **options)


@threads(2)
def _run_once(work: str, contenders: dict[str, Work], setup: Setup) -> Comparison:
    result = Comparison(work, {})

    def time(name: str) -> None:
        result.seconds[name] = seconds(contenders[name], setup.device)

    for name in contenders:
        peak = peak_bytes(partial(time, name), setup.device)
        if peak is None:  # it was not run, since this platform gives no figure
            time(name)
        else:
            result.peak_bytes[name] = peak
    if result.peak_bytes:
        most = max(result.peak_bytes.values()) / 1e9
        result.targets.append(Target("GB added at the peak", most, at_most=MOST_GIGABYTES))
    return result
