"""The demo: one small U-Net, trained twice on a few scans, and scored on unseen ones."""

import copy
import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import shapeloss as sl
from shapeloss.demo.unet import UNet
from shapeloss.metrics import dice, hd95, stray_components
from shapeloss.synthetic import kidney_shape, ultrasound_image

STEPS = 600
GRID, SPACING = (64, 64), (2.0, 2.0)
# The seeds of the kidneys. The shape model sees more masks than the networks see scans.
MASKS, LABELLED, UNSEEN = range(60), range(20), range(1000, 1100)
_BATCH = 4


class Scans(NamedTuple):
    """Images and boolean masks, both `(N, 1, *GRID)`."""

    images: Tensor
    masks: Tensor


class Outcome(NamedTuple):
    """One method's masks `(N, *GRID)` for the unseen scans, and their scores `(N,)`."""

    masks: np.ndarray
    dice: np.ndarray
    hd95: np.ndarray
    strays: np.ndarray


class Demo(NamedTuple):
    """All that the picture shows."""

    model: sl.ShapeModel
    unseen: Scans
    outcomes: dict[str, Outcome]


def run_demo(steps: int = STEPS) -> Demo:
    """Fit, train, score and print. Both networks get the same first weights and batches."""
    _say(f"1/3  Fitting a shape model to {len(MASKS)} synthetic kidney masks")
    masks = simulate(MASKS).masks
    model = sl.fit_shape_model(masks, spacing=SPACING, pose="moments", progress=sys.stderr.isatty())

    _say(
        f"2/3  Training a U-Net twice, {steps} steps on {len(LABELLED)} simulated ultrasound scans"
    )
    labelled, unseen = simulate(LABELLED), simulate(UNSEEN)
    torch.manual_seed(0)
    untrained = UNet(2)
    criteria = {"Dice + CE": sl.DiceCrossEntropyLoss(), "ShapeLoss": sl.ShapeLoss(model)}
    logits = {}
    for name, criterion in criteria.items():
        net = train(copy.deepcopy(untrained), criterion, labelled, steps, name)
        with torch.no_grad():
            logits[name] = net(unseen.images)

    _say(f"3/3  Scoring {len(UNSEEN)} unseen scans, before and after ShapeModel.refine\n")
    logits |= {f"{name}, refined": model.refine(values) for name, values in logits.items()}
    outcomes = {name: evaluate(values, unseen.masks) for name, values in logits.items()}
    _say(score_table(outcomes))
    return Demo(model, unseen, outcomes)


def simulate(seeds: Iterable[int]) -> Scans:
    """One kidney and its scan for each seed."""
    masks = {seed: kidney_shape(seed, shape=GRID, spacing=SPACING).mask for seed in seeds}
    images = [ultrasound_image(mask, spacing=SPACING, seed=seed) for seed, mask in masks.items()]
    return Scans(*(torch.tensor(np.stack(part))[:, None] for part in (images, [*masks.values()])))


def train(net: nn.Module, criterion: nn.Module, scans: Scans, steps: int, title: str) -> nn.Module:
    """An ordinary training loop. Nothing in it knows which loss it has."""
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rng = np.random.default_rng(0)
    for _ in tqdm(range(steps), title, leave=False, disable=None):
        rows = rng.choice(len(scans.images), _BATCH, replace=False)
        flips = [2] * int(rng.integers(2))  # the beam runs along the other axis
        images, masks = (part[rows].flip(flips) for part in scans)
        loss = criterion(net(images), masks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def evaluate(logits: Tensor, truth: Tensor) -> Outcome:
    """Score each scan. A missed kidney counts as being as far off as the image allows."""
    masks, farthest = logits.argmax(1).bool().numpy(), math.hypot(*np.multiply(GRID, SPACING))
    scores = [
        (100 * dice(p, t), min(hd95(p, t, spacing=SPACING), farthest), stray_components(p, t))
        for p, t in zip(masks, truth[:, 0], strict=True)
    ]
    return Outcome(masks, *np.transpose(scores))


def score_table(outcomes: dict[str, Outcome]) -> str:
    """Means over the scans, and each method's paired difference in Dice from the first."""
    baseline, width = next(iter(outcomes.values())), max(map(len, outcomes))
    lines = [f"{'':{width}}   Dice   HD95 (mm)   stray parts   Dice gained"]
    for name, outcome in outcomes.items():
        line = f"{name:{width}}  {outcome.dice.mean():5.1f}  {outcome.hd95.mean():10.1f}"
        line += f"  {outcome.strays.mean():12.2f}"
        if outcome is not baseline:
            gains = outcome.dice - baseline.dice
            margin = 1.96 * gains.std(ddof=1) / math.sqrt(len(gains))
            line += f"   {gains.mean():+z.1f} +/- {margin:.1f}"
        lines.append(line)
    return "\n".join([*lines, "\nOne training run each; +/- is the 95% interval over scans."])


def _say(text: str) -> None:
    print(text, flush=True)
