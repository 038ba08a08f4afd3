"""`--clicks`: a U-Net learns from clicks, without and with a shape model, and from masks."""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import shapeloss as sl
from shapeloss.demo.training import STEPS, UNLABELLED, build_network, say, train
from shapeloss.metrics import by_label
from shapeloss.synthetic import echo_frame

STRUCTURES = {1: "ventricle", 2: "wall", 3: "atrium"}
CLICKS = (4, 1, 3, 1)  # in the background, and in each structure
# The seeds of the hearts. No heart has two roles.
TRAINING, MASKS, UNSEEN = range(200), range(1000, 1200), range(2000, 2100)
PLAIN, GUIDED, DENSE = "9 clicks", "9 clicks + shape model", "Dense labels"


class Frames(NamedTuple):
    """Images and label maps, both `(N, 1, H, W)`."""

    images: Tensor
    labels: Tensor


class Outcome(NamedTuple):
    """One network's label maps `(N, H, W)` for the unseen frames, and their scores `(N,)`."""

    labels: np.ndarray
    dice: np.ndarray
    hd95: np.ndarray
    right_topology: np.ndarray


class Demo(NamedTuple):
    """All that the picture shows."""

    training: Frames
    clicks: Tensor
    shape_model: sl.ShapeModel
    unseen: Frames
    outcomes: dict[str, Outcome]


def run_demo(steps: int = STEPS) -> Demo:
    """Fit, train, score and print. All networks get the same first weights and batches."""
    say(f"1/3  Fitting a shape model to the masks of {len(MASKS)} simulated hearts")
    masks = simulate(MASKS).labels
    shape_model = sl.fit_shape_model(
        masks, structures=list(STRUCTURES), pose="moments", progress=sys.stderr.isatty()
    )

    say(f"2/3  Training a U-Net three times, on simulated ultrasound of {len(TRAINING)} others")
    training, unseen = simulate(TRAINING), simulate(UNSEEN)
    clicks = click(training.labels)
    methods = {
        PLAIN: (sl.DiceCrossEntropyLoss(), clicks),
        GUIDED: (sl.PartialLabelLoss(shape_model), clicks),
        DENSE: (sl.DiceCrossEntropyLoss(), training.labels),
    }
    networks = {
        name: train(
            build_network(masks), criterion, training.images, labels, steps, name, augmented=True
        )
        for name, (criterion, labels) in methods.items()
    }

    say(f"3/3  Scoring {len(UNSEEN)} unseen frames\n")
    with torch.no_grad():
        outcomes = {
            name: evaluate(net(unseen.images), unseen.labels) for name, net in networks.items()
        }
    say(score_table(outcomes))
    return Demo(training, clicks, shape_model, unseen, outcomes)


def simulate(seeds: Iterable[int]) -> Frames:
    """One frame for each seed."""
    parts = zip(*map(echo_frame, seeds), strict=True)
    images, labels = (torch.tensor(np.stack(part))[:, None] for part in parts)
    return Frames(images, labels.long())


def click(labels: Tensor) -> Tensor:
    """Keep `CLICKS[k]` random pixels of class `k` in each label map, and hide all others."""
    rng, clicks = np.random.default_rng(0), torch.full_like(labels, UNLABELLED)
    for kept, full in zip(clicks.numpy(), labels.numpy(), strict=True):
        for label, count in enumerate(CLICKS):
            kept.flat[rng.choice(np.flatnonzero(full == label), count, replace=False)] = label
    return clicks


def evaluate(logits: Tensor, truth: Tensor) -> Outcome:
    """Each frame's means over the structures. A missed one is as far off as the image allows."""
    predicted, farthest = logits.argmax(1).numpy(), math.hypot(*truth.shape[2:])
    rows = []
    for pair in zip(predicted, truth[:, 0], strict=True):
        scores = by_label(*pair, labels=STRUCTURES).values()
        dice, hd95 = np.mean([(each.dice, min(each.hd95, farthest)) for each in scores], 0)
        rows.append((100 * dice, hd95, not any(each.wrong_topology for each in scores)))
    return Outcome(predicted, *np.transpose(rows))


def score_table(outcomes: dict[str, Outcome]) -> str:
    """Means over the frames, and each network's paired difference in Dice from the first."""
    baseline, width = next(iter(outcomes.values())), max(map(len, outcomes))
    lines = [f"{'':{width}}   Dice   HD95 (pixels)   Right topology   Dice gained"]
    for name, outcome in outcomes.items():
        line = f"{name:{width}}  {outcome.dice.mean():5.1f}  {outcome.hd95.mean():14.1f}"
        line += f"  {outcome.right_topology.mean():15.0%}"
        if outcome is not baseline:
            gains = outcome.dice - baseline.dice
            margin = 1.96 * gains.std(ddof=1) / math.sqrt(len(gains))
            line += f"   {gains.mean():+z.1f} +/- {margin:.1f}"
        lines.append(line)
    note = f"The images, and the {sum(CLICKS)} clicks in each, are simulated."
    return "\n".join([*lines, "", note, "One training each; +/- is the 95% interval over frames."])
