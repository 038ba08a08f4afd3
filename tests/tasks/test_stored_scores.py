"""The golden model files score faulty label maps as they did when their formats were released."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import shapeloss as sl

GOLDEN = Path(__file__).parents[1] / "golden"


def faulty_maps(version):
    rows, columns = np.indices((60, 50)) - np.array([27, 25])[:, None, None]
    if version == 1:
        labels = 1 * ((rows / 23) ** 2 + ((columns - 0.012 * rows**2) / 10) ** 2 < 1)
    else:
        ring, beside = (
            np.hypot(rows / 13, columns / 9),
            np.hypot((rows - 12) / 10, (columns - 4) / 7),
        )
        labels = np.select([ring < 0.6, ring < 1, beside < 1], [1, 2, 3])
    holed, twice, blob, parted = (labels.copy() for _ in range(4))
    holed[24:30, 23:27] = twice[24:30, 23:27] = twice[34:38, 24:28] = parted[27] = 0
    blob[1:4, 1:4] = 1
    maps = [labels, holed, twice, blob, parted, np.tile(labels, 2), labels.repeat(2, 0)]
    return [torch.tensor(one) for one in maps]


def scores(version):
    model = sl.ShapeModel.load(GOLDEN / f"model_format_{version}.safetensors")
    return [model.score(one, spacing=(2, 2.5)).item() for one in faulty_maps(version)]


@pytest.mark.parametrize("version", [1, 2])
def test_the_scores_are_the_stored_ones(version):
    stored = json.loads((GOLDEN / "model_scores.json").read_text())[str(version)]
    np.testing.assert_allclose(scores(version), stored, rtol=2e-3)
