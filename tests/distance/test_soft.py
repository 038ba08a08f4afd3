"""`soft_signed_distance`: exact in value, and with a gradient that moves the surface."""

import numpy as np
import oracles
import pytest
import torch
from phantoms import SPACING, dice, distances, kidney_masks

import shapeloss as sl


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_its_value_is_the_exact_map_of_the_prediction(dims, dtype, device):
    p = torch.rand(1, 2, *(9, 7, 5)[:dims]).to(device, dtype).requires_grad_()
    sdm = sl.soft_signed_distance(p, spacing=SPACING[dims], truncate=3)
    expected = [oracles.truncated(mask, SPACING[dims], 3) for mask in (p[0] > 0.5).cpu().numpy()]
    np.testing.assert_allclose(sdm[0].detach().cpu(), expected, atol=1e-5)
    assert sdm.dtype == torch.float32


def test_descent_on_the_maps_error_finds_the_target(dims, device):
    start, target = kidney_masks(dims, [101], device), kidney_masks(dims, [100], device)
    logits = (4.0 * start - 2).requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.3)
    for _ in range(40):
        optimizer.zero_grad()
        sdm = sl.soft_signed_distance(logits.sigmoid(), spacing=SPACING[dims], truncate=5)
        (sdm - distances(target, truncate=5)).square().mean().backward()
        optimizer.step()
    assert dice(start, target) < 0.85 < 0.97 < dice(logits > 0, target)


@pytest.mark.parametrize("function", [sl.signed_distance, sl.soft_signed_distance])
def test_a_missing_channel_axis_is_named(function):
    with pytest.raises(ValueError, match="channel axis is missing"):
        function(torch.ones(2, 64, 64))
