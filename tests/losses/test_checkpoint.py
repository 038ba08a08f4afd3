"""A stored checkpoint of the default `ShapeLoss` opens, whole, in every later version."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shapeloss as sl

GOLDEN = Path(__file__).parents[1] / "golden"


def test_the_golden_checkpoint_opens_whole(device):
    # Five training calls on whole organs, with the golden model. Never write it anew.
    stored = load_file(GOLDEN / "shape_loss_format_1.safetensors")
    criterion = sl.ShapeLoss(sl.ShapeModel.load(GOLDEN / "model_format_1.safetensors")).to(device)
    criterion.load_state_dict(stored)
    torch.testing.assert_close(criterion.cpu().state_dict(), stored, rtol=0, atol=0)
    assert criterion.steps == 5
    assert criterion.coverage()["whole"] == 1
    weights = {name: criterion.term_weights[name].item() for name in ("voxels", "scale", "mode_2")}
    assert weights == pytest.approx(
        {"voxels": 0.4637, "scale": 20.1985, "mode_2": 0.5304}, rel=1e-3
    )
