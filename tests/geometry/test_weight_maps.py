import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from shapeloss.geometry.weight_maps import band_weight_map, error_weight_map, region_weight_map


def assert_equals_array(tensor, array):
    np.testing.assert_allclose(tensor.cpu().numpy(), array, rtol=1e-5)


def test_the_band_is_equation_3(device):
    v = np.ones(512)
    v[128:384] = 8
    assert_equals_array(band_weight_map(512, device=device), gaussian_filter(v, 32, mode="nearest"))


@pytest.mark.parametrize("width", [1, 2, 3, 7, 30, 97, 1025])
def test_the_band_is_symmetric_and_has_the_same_mean_at_any_width(device, width):
    weights = band_weight_map(width, device=device)
    torch.testing.assert_close(weights, weights.flip(0))
    assert weights.mean().item() == pytest.approx(4.5, rel=1e-4)


def test_a_band_at_the_edge_is_not_dimmed(device):
    weights = band_weight_map(64, peak=5, band=(0, 0.5), device=device)
    assert weights[[0, -1]].tolist() == pytest.approx([5, 1])


@pytest.mark.parametrize(
    ("shape", "spacing"), [((20, 31), None), ((20, 1), (1, 2)), ((5, 12, 17), (5.0, 0.5, 0.8))]
)
def test_a_region_is_blurred_in_physical_units(device, shape, spacing):
    region = np.random.default_rng(0).random(shape) < 0.3
    sigmas = 2 / np.array(spacing or (1, 1))
    expected = gaussian_filter(np.where(region, 6.0, 1.0), sigmas, mode="nearest")
    for given in (region, torch.tensor(region, device=device)):
        assert_equals_array(region_weight_map(given, peak=6, sigma=2, spacing=spacing), expected)


def test_samples_of_a_batch_do_not_mix(device):
    regions = torch.rand(3, 8, 9, device=device) < 0.3
    singly = torch.stack([region_weight_map(region, peak=4, sigma=1) for region in regions])
    torch.testing.assert_close(region_weight_map(regions, peak=4, sigma=1, batched=True), singly)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("pool_axes", [(), (0,), (-1,)])
def test_the_error_map_is_the_blurred_rate_scaled_to_the_peak(device, soft, pool_axes):
    rng = np.random.default_rng(0)
    targets = rng.integers(2 if soft else 3, size=(5, 10, 14))
    predictions = rng.random(targets.shape, "f") if soft else rng.integers(3, size=targets.shape)
    errors = np.abs(predictions - targets) if soft else predictions != targets
    rate = errors.mean(0).mean(pool_axes, keepdims=True)
    blurred, seen = (gaussian_filter(x, (1.5, 3), mode="constant") for x in (rate, 1 + 0 * rate))
    rate = blurred / seen
    weights = error_weight_map(
        torch.tensor(predictions, device=device),
        targets,
        peak=8,
        sigma=3,
        spacing=(2, 1),
        pool_axes=pool_axes,
    )
    assert_equals_array(weights, 1 + 7 * rate / rate.max())


def test_without_mistakes_outside_ignored_pixels_the_error_map_is_flat(device):
    predictions = torch.randint(2, (3, 6, 20), device=device)
    targets = predictions.clone()
    targets[..., :10] = 255
    assert (error_weight_map(predictions, targets, peak=8, sigma=1, ignore_index=255) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: band_weight_map(0), "width"),
        (lambda: band_weight_map(512, band=(128, 384)), "fractions"),
        (lambda: band_weight_map(512, sigma=32), "fraction"),
        (lambda: band_weight_map(512, peak=-1), "peak"),
        (lambda: region_weight_map(np.full((4, 4), 255), peak=2, sigma=1), "255"),
        (lambda: region_weight_map(np.ones((1, 1, 4, 4)), peak=2, sigma=1), "channel"),
        (lambda: region_weight_map(np.ones((4, 4)), peak=2, sigma=1e9), "units"),
        (lambda: region_weight_map(np.ones((4, 4)), peak=2, sigma=1, spacing=(1,)), "spacing"),
        (lambda: error_weight_map(np.ones((2, 4, 4)), np.ones((4, 4)), peak=2, sigma=1), "shape"),
        (lambda: error_weight_map(*-np.ones((2, 1, 4, 4)), peak=2, sigma=1), "logits"),
        (lambda: error_weight_map(*np.ones((2, 1, 4, 4)), peak=2, sigma=1, pool_axes=[2]), "pool"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_errors_in_the_outermost_column_count_once():
    truth = torch.zeros(1, 8, 96, dtype=torch.long)
    predicted = truth.clone()
    predicted[..., 0] = predicted[..., 48] = 1
    rates = error_weight_map(predicted, truth, peak=2, sigma=3, pool_axes=(0,))[0] - 1
    # At the border, the same errors are a share of about half as many columns.
    kernel = np.exp(-0.5 * (np.arange(-12, 13) / 3) ** 2)
    assert rates[0] / rates[48] == pytest.approx(kernel.sum() / kernel[12:].sum(), rel=1e-3)
