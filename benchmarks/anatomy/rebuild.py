"""How well a joint model rebuilds unseen echo masks."""

from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.anatomy.data import echo_parts, fitted
from benchmarks.tables import table
from shapeloss import metrics, signed_distance


def run(data: Path, split: str) -> str:
    parts, rows = echo_parts(data), []
    labels = torch.stack([case.labels for case in parts[split]])
    masks = torch.stack([labels == label for label in (1, 2, 3)], 1)
    for pose in ("stn", "moments"):
        model = fitted(f"echo-{pose}", parts["masks"], structures=[1, 2, 3], pose=pose)
        rebuilt = (model.decode(model.encode(signed_distance(masks)), labels.shape[1:]) < 0).numpy()
        dice = 100 * np.array(
            [list(map(metrics.dice, *pair)) for pair in zip(rebuilt, masks, strict=True)]
        )
        gaps = sum((ndimage.binary_fill_holes(union) != union).any() for union in rebuilt.any(1))
        overlaps = (rebuilt.sum(1) > 1).any((1, 2)).sum()
        means = (f"{value:.1f}" for value in (*dice.mean(0), dice.mean()))
        rows.append([f'`"{pose}"`', *means, f"{gaps} of {len(masks)}", overlaps])
    return table(
        ["`pose`", "Ventricle", "Wall", "Atrium", "Mean", "With a gap", "With an overlap"], rows
    )
