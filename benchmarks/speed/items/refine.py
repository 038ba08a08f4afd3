"""`ShapeModel.refine` on a whole scan."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.speed.measure import Comparison, Setup, Target, compare
from benchmarks.speed.networks import default_model
from shapeloss import signed_distance
from shapeloss.synthetic import kidney_shape

SHAPE, SPACING, BOX = (100, 512, 512), (3.0, 0.8, 0.8), (60, 190, 190)


def run(setup: Setup) -> Iterator[Comparison]:
    refine = partial(default_model(setup).refine, whole_scan().to(setup.device), spacing=SPACING)
    work = "Two kidneys in 512×512×100, as noisy logits of two classes"
    result = compare(work, {"refine": refine}, replace(setup, repeats=3))
    result.targets = [Target("seconds", result.seconds["refine"], at_most=2)]
    if result.peak_bytes:
        gigabytes = result.peak_bytes["refine"] / 1e9
        result.targets.append(Target("GB added at the peak", gigabytes, at_most=0.5))
    yield result


def whole_scan() -> torch.Tensor:
    """Kidneys of about 200 ml, with ragged surfaces, and a blob in each of two far corners."""
    odds, generator = torch.full(SHAPE, -8.0), torch.Generator().manual_seed(0)
    for seed, start in enumerate((50, 270)):
        mask = torch.as_tensor(kidney_shape(seed, shape=BOX, spacing=SPACING, scale=1.25).mask)
        sdm = signed_distance(mask[None, None], spacing=SPACING, truncate=8)
        noise = torch.randn(1, 1, 15, 12, 12, generator=generator)
        noise = F.interpolate(noise, BOX, mode="trilinear")
        odds[20:80, 160:350, start : start + 190] = (2 * noise - sdm)[0, 0]
    odds[2:6, 10:25, 10:25] = odds[-6:-2, -25:-10, -25:-10] = 4
    return torch.stack([torch.zeros_like(odds), odds])[None]
