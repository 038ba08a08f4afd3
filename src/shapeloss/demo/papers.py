"""The demo: a U-Net learns with each paper's loss, and with the plain loss that it replaces."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import shapeloss as sl
from shapeloss import metrics, synthetic
from shapeloss.demo.training import STEPS, build_network, say, train

# The seeds of the eyes and the kidneys.
TRAINING_EYES, UNSEEN_EYES = range(20), range(1000, 1030)
TRAINING_KIDNEYS, UNSEEN_KIDNEYS = range(200), range(1000, 1100)
SPACING = (2.0, 2.0)  # of the kidneys' scans, in millimetres
CE, AMPLIFIED = "Cross-entropy", "Amplified cross-entropy"
DICE_CE, FEATURES = "Dice + CE", "Dice + CE + shape features"


class Case(NamedTuple):
    """An unseen scan, the prediction after training with a paper's loss, and the true mask."""

    image: np.ndarray
    predicted: np.ndarray
    truth: np.ndarray


class Demo(NamedTuple):
    """All that the picture shows."""

    weight_map: Tensor
    eyes: list[Case]
    shape_model: sl.ShapeModel
    term_weights: list[dict[str, Tensor]]
    kidneys: list[Case]


def run_demo(steps: int = STEPS) -> Demo:
    """Train, score and print. A loss and its baseline get the same first weights and batches."""
    weight_map, eyes = amplified_target_loss(steps)
    shape_model, term_weights, kidneys = shape_feature_loss(steps)
    say("The data are simulated. One seed shows no gain, whichever row is ahead.")
    return Demo(weight_map, eyes, shape_model, term_weights, kidneys)


def amplified_target_loss(steps: int) -> tuple[Tensor, list[Case]]:
    """Orlando et al.: errors near the fovea cost more. Scored per volume, as in the paper."""
    say("1/2  The amplified-target loss, on the photoreceptor layer in OCT")
    say(f"     Training a U-Net twice on {len(TRAINING_EYES)} eyes")
    training = [synthetic.oct_volume(seed) for seed in TRAINING_EYES]
    images = torch.tensor(np.concatenate([eye.image for eye in training]))[:, None]
    labels = torch.tensor(np.concatenate([eye.mask for eye in training])).long()
    weight_map = sl.band_weight_map(images.shape[-1], peak=8)
    losses = {
        CE: nn.CrossEntropyLoss(),
        AMPLIFIED: sl.AmplifiedCrossEntropyLoss(weight_map, amplified_weight=8),
    }

    unseen = [synthetic.oct_volume(seed) for seed in UNSEEN_EYES]
    regions = metrics.etdrs_regions(unseen[0].mask.shape, spacing=unseen[0].spacing)
    shown = [regions[name] for name in ("csf", "3mm", "full")]
    cases, scores = {}, {}
    for name, criterion in losses.items():
        net = train(build_network(labels), criterion, images, labels, steps, name)
        cases[name] = [
            Case(eye.image, metrics.otsu_mask(predict(net, eye.image)), eye.mask) for eye in unseen
        ]
        scores[name] = [[dice(case, region) for region in shown] for case in cases[name]]
    columns = ["Central 1 mm", "Central 3 mm", "Whole scan"]
    say(score_table(f"Dice on {len(unseen)} unseen eyes", columns, scores))
    return weight_map, cases[AMPLIFIED]


def shape_feature_loss(steps: int) -> tuple[sl.ShapeModel, list[dict[str, Tensor]], list[Case]]:
    """Boussaid et al.: a second head must match the pose and the modes, under learned weights."""
    say("2/2  The shape feature loss, on kidneys in ultrasound")
    say(f"     Fitting a shape model (STN and PCA) to {len(TRAINING_KIDNEYS)} masks")
    scans, masks = simulate_kidneys(TRAINING_KIDNEYS)
    shape_model = sl.fit_shape_model(
        masks,
        spacing=SPACING,
        modes=6,
        stn_steps=math.ceil(steps / 4),
        cells=3000,
        progress=sys.stderr.isatty(),
    )

    say("     Training a U-Net twice on their scans")
    images, labels = torch.tensor(scans)[:, None], torch.tensor(masks).long()
    plain = train(build_network(labels), sl.DiceCrossEntropyLoss(), images, labels, steps, DICE_CE)
    criterion, term_weights = sl.ShapeLoss.paper(shape_model), []
    two_headed = train(
        sl.WithDistanceHead(build_network(labels), shape_model),
        criterion,
        images,
        labels,
        steps,
        FEATURES,
        after_step=lambda: term_weights.append(criterion.term_weights),
    )

    scans, masks = simulate_kidneys(UNSEEN_KIDNEYS)
    cases, scores = {}, {}
    for name, net in {DICE_CE: plain, FEATURES: two_headed}.items():
        cases[name] = list(map(Case, scans, predict(net, scans) > 0.5, masks))
        scores[name] = [[dice(case), hd95(case)] for case in cases[name]]
    say(score_table(f"On {len(scans)} unseen kidneys", ["Dice", "HD95 (mm)"], scores))
    return shape_model, term_weights, cases[FEATURES]


def simulate_kidneys(seeds: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """Scans and masks, both `(N, H, W)`, of kidneys in any rotation."""
    scans, masks = [], []
    for seed in seeds:
        kidney = synthetic.kidney_shape(seed, shape=(64, 64), spacing=SPACING, max_angle=180)
        scans.append(synthetic.ultrasound_image(kidney.mask, spacing=SPACING, seed=seed))
        masks.append(kidney.mask)
    return np.stack(scans), np.stack(masks)


@torch.no_grad()
def predict(net: nn.Module, scans: np.ndarray) -> np.ndarray:
    """The foreground's probabilities in scans `(N, H, W)`."""
    return net(torch.tensor(scans)[:, None]).softmax(1)[:, 1].numpy()


def dice(case: Case, region: np.ndarray | None = None) -> float:
    """In percent."""
    return 100 * metrics.dice(case.predicted, case.truth, region)


def hd95(case: Case) -> float:
    """In millimetres. A missed kidney is as far off as the image allows."""
    farthest = math.hypot(*np.multiply(case.truth.shape, SPACING))
    return min(metrics.hd95(case.predicted, case.truth, spacing=SPACING), farthest)


def score_table(title: str, columns: Sequence[str], scores: Mapping[str, list[list[float]]]) -> str:
    """A row for each loss, with the means of its scores `(cases, columns)`."""
    lines = [f"{title:26}" + "".join(f"{column:>14}" for column in columns)]
    for name, values in scores.items():
        lines.append(f"{name:26}" + "".join(f"{mean:14.1f}" for mean in np.mean(values, 0)))
    return "".join(f"\n     {line}" for line in lines) + "\n"
