"""`signed_distance` beside other exact transforms; theirs measure from centre to centre."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed.inputs import GRID, kidney
from benchmarks.speed.measure import Comparison, Setup, Target, Work, compare, ratios, threads
from shapeloss.distance import signed_distance

OURS = "signed_distance"
FLOOR = "read the mask, write a map"
BAND = 10.0


def run(setup: Setup) -> Iterator[Comparison]:
    noise = torch.rand(1, 1, *GRID, generator=torch.Generator().manual_seed(0)) < 0.5
    section = kidney(setup, (512, 512, 1), (0.4, 0.4, 1.0))[..., 0]
    thick = (5.0, 0.8, 0.8)
    cases = [  # what, the mask, its spacing, and the lead wanted on the CPU
        ("A kidney at 1 mm", kidney(setup), (1.0, 1.0, 1.0), 6),
        ("Dense noise", noise.to(setup.device), (1.0, 1.0, 1.0), 1),
        ("A kidney's section", section, (0.4, 0.4), 1),
        ("A kidney in 5 mm slices", kidney(setup, (40, 256, 256), thick), thick, 1),
    ]
    for what, mask, spacing, lead in cases:
        work = f"{what}, {_size(mask)}"
        yield _against_peers(work, mask, spacing, lead, setup)
        if setup.device.type == "cpu" and len(spacing) == 3:
            yield _two_threads(work, mask, spacing, setup)
    yield _growth(setup)


def _against_peers(
    work: str, mask: Tensor, spacing: tuple[float, ...], lead: float, setup: Setup
) -> Comparison:
    if setup.device.type == "cuda":
        peers, lead = _cuda_peers(mask[0, 0], spacing), 3
    else:
        peers = _cpu_peers(mask[0, 0].cpu(), spacing)
    ours = partial(signed_distance, mask, spacing=spacing)
    banded = {f"the same, truncated at {BAND:g} mm": partial(ours, truncate=BAND)}
    result = compare(work, {OURS: ours, **banded, **peers, FLOOR: mask.float}, setup)
    if setup.device.type != "cpu":  # torch's counters do not see the peers' memory
        result.peak_bytes = {name: n for name, n in result.peak_bytes.items() if name not in peers}
    fastest, seconds = min(result.seconds[name] for name in peers), result.seconds[OURS]
    result.targets = [
        Target("speed over the fastest peer's", fastest / seconds, at_least=lead),
        Target("time over the bandwidth floor", seconds / result.seconds[FLOOR]),
    ]
    return result


def _cpu_peers(mask: Tensor, spacing: tuple[float, ...]) -> dict[str, Work]:
    import edt
    import SimpleITK
    from scipy.ndimage import distance_transform_edt as scipy_edt

    array = mask.contiguous().numpy()
    image = SimpleITK.GetImageFromArray(array.view("uint8"))
    image.SetSpacing(spacing[::-1])
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    return {
        "edt.sdf": lambda: edt.sdf(array, anisotropy=spacing, parallel=torch.get_num_threads()),
        "SimpleITK's Maurer": lambda: SimpleITK.SignedMaurerDistanceMap(
            image, squaredDistance=False, useImageSpacing=True
        ),
        "SciPy, twice": lambda: scipy_edt(~array, spacing) - scipy_edt(array, spacing),
    }


def _cuda_peers(mask: Tensor, spacing: tuple[float, ...]) -> dict[str, Work]:
    import cupy
    from cupyx.scipy.ndimage import distance_transform_edt

    cupy.cuda.Device(mask.device.index).use()
    array = cupy.from_dlpack(mask.to(torch.uint8)).astype(bool)
    sampling = None if set(spacing) == {1.0} else spacing  # its faster path
    transform = partial(distance_transform_edt, sampling=sampling, float64_distances=False)
    return {"CuPy, twice": lambda: transform(~array) - transform(array)}


def _two_threads(work: str, mask: Tensor, spacing: tuple[float, ...], setup: Setup) -> Comparison:
    ours = partial(signed_distance, mask, spacing=spacing)
    result = compare(work, {"one thread": ours, "two threads": threads(2)(ours)}, setup)
    one, two = result.seconds.values()
    result.targets = [Target("speed over one thread's", one / two, at_least=1.6)]
    return result


def _growth(setup: Setup) -> Comparison:
    contenders = {}
    for zoom in (1, 10 ** (1 / 3)):
        spacing = (1 / zoom,) * 3
        mask = kidney(setup, tuple(round(size * zoom) for size in GRID), spacing)
        contenders[_size(mask)] = partial(signed_distance, mask, spacing=spacing)
    result = compare("The same kidney in ten times the voxels", contenders, setup)
    result.targets = [
        Target(f"growth of {what}", ratio, at_most=12)
        for what, ratio in ratios(result, *reversed(contenders)).items()
    ]
    return result


def _size(mask: Tensor) -> str:
    return "×".join(map(str, mask.shape[2:]))
