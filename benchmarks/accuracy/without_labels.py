"""How well `ShapeModel.score` ranks failures, and whether `refine` spares unusual organs."""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import benchmarks.accuracy.arms  # noqa: F401 (registers them)
from benchmarks.accuracy.arms import FEW_LABELS
from benchmarks.accuracy.registry import get_arm
from benchmarks.accuracy.scoring import foreground_odds
from benchmarks.accuracy.shape_models import count_masks, shape_model
from benchmarks.accuracy.tasks import Task, load_task
from benchmarks.accuracy.training import arm_logits
from shapeloss import ShapeModel, metrics
from shapeloss.io import list_masks, read_mask

SEEDS = (0, 1, 2)


def rank_correlation(task: Task, masks: str) -> float:
    """Spearman's, of the score with the true Dice of the baseline's test masks; over seeds."""
    model, truths, correlations = shape_model(task, masks), task.test.labels.numpy() > 0, []
    for seed in SEEDS:
        found = foreground_odds(arm_logits(task, get_arm("dice-ce"), seed, task.test.images)) > 0
        scores = torch.cat([model.score(part) for part in found.split(8)])
        dice = list(map(metrics.dice, found.numpy(), truths))
        correlations.append(spearmanr(scores, dice).statistic)
    return float(np.mean(correlations))


def survival(model: ShapeModel, path: Path, confidence: float) -> float:
    """The Dice of a mask with itself, after `refine` on logits of this size."""
    labels, spacing = read_mask(path)
    logits = confidence * (2.0 * torch.as_tensor(labels > 0)[None, None] - 1)
    return 100 * metrics.dice(model.refine(logits, spacing=spacing)[0, 0].numpy() > 0, labels > 0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.without_labels")
    parser.add_argument("--data", type=Path, required=True, help="as for the benchmark")
    data = parser.parse_args().data
    torch.set_num_threads(1)
    for task in (load_task(name, data) for name in FEW_LABELS):
        for masks in ("own", "other"):
            seen, correlation = count_masks(task, masks), rank_correlation(task, masks)
            print(f"{task.name}, model of {seen} {masks} masks: {correlation:.2f}", flush=True)
    model = shape_model(load_task("kidney-10", data), "other")
    dice = [survival(model, path, 10) for path in list_masks(data / "kidneys" / "with_tumour")]
    print(
        f"{len(dice)} kidneys with tumours at ±10: mean {np.mean(dice):.1f}, least {min(dice):.1f}"
    )


if __name__ == "__main__":
    main()
