"""Does the second head of `ShapeLoss.paper` learn the organ, with its anchor and without?

Three kinds of U-Net learn the left ventricle from 48 echo frames, with no augmentation.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import shapeloss as sl
from benchmarks.accuracy.records import RESULTS, Record, recorded
from benchmarks.caching import CACHE, lock
from benchmarks.datasets import ECHO, Parts
from benchmarks.tables import table
from benchmarks.training import residual_unet
from shapeloss.demo.unet import UNet

FRAMES, STEPS, BATCH, LEARNING_RATE = 48, 400, 4, 1e-3
NETWORKS = ("demo", "BasicUNet", "residual UNet")


def build(name: str) -> torch.nn.Module:
    from monai.networks import nets

    if name == "BasicUNet":
        return nets.BasicUNet(2, 1, 2, (8, 8, 16, 32, 64, 8))
    return UNet(2) if name == "demo" else residual_unet(2, 2)


def train(name: str, anchor: float, seed: int, model: sl.ShapeModel, parts: Parts) -> Record:
    """Each head's mean Dice on the validation frames."""
    torch.manual_seed(seed)
    net, criterion = (
        sl.WithDistanceHead(build(name), model),
        sl.ShapeLoss.paper(model, anchor=anchor),
    )
    optimizer = torch.optim.Adam([*net.parameters(), *criterion.parameters()], LEARNING_RATE)
    for rows in torch.randint(FRAMES, (STEPS, BATCH)):
        optimizer.zero_grad()
        criterion(net(parts.training.images[rows]), parts.training.labels[rows] == 1).backward()
        optimizer.step()
    net.net.eval()  # the wrapper stays in training mode, in which it gives both heads
    with torch.no_grad():
        logits, sdm = net(parts.validation.images)
    heads = {"first": logits.argmax(1, keepdim=True) == 1, "second": sdm < 0}
    truth = parts.validation.labels == 1
    return {
        head: round(100 * np.mean(list(map(sl.metrics.dice, masks, truth))), 2)
        for head, masks in heads.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy.second_head", description=__doc__
    )
    parser.add_argument("--data", type=Path, required=True, help="holds echo/")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--anchors", nargs="+", type=float, default=[1.0, 0.0])
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the records go")
    parser.add_argument("--cache", type=Path, default=CACHE)
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts, path = ECHO.load(options.data, options.cache), options.cache / "ventricle.safetensors"
    with lock(path):
        if not path.exists():
            sl.fit_shape_model(parts.training.labels[:FRAMES, 0] == 1, progress=False).save(path)
    model, file = sl.ShapeModel.load(path), options.results / "validation" / "second-head.jsonl"
    torch.set_flush_denormal(True)
    rows = []
    for anchor, name in product(options.anchors, NETWORKS):
        records = [
            recorded(
                file,
                {"arm": f"{name},anchor={anchor:g}", "seed": seed},
                partial(train, name, anchor, seed, model, parts),
                options.cache,
            )
            for seed in options.seeds
        ]
        first, second = (np.array([r[head] for r in records if r]) for head in ("first", "second"))
        figures = first.mean(), second.mean(), (first - second).max()
        rows.append([name, f"{anchor:g}", *(f"{figure:.1f}" for figure in figures)])
    print(table(["Network", "Anchor", "First head", "Second head", "Largest gap"], rows))


if __name__ == "__main__":
    main()
