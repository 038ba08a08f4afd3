"""The plain pass: its sums against NumPy, and its gradient against autograd."""

import numpy as np
import pytest
import torch
from scipy import special

from shapeloss.sums import Inputs, plain, voxel_sums


@pytest.fixture(params=range(24))
def inputs(request):
    """A seeded draw from all the options."""
    rng = np.random.default_rng(request.param)
    sigmoid, soft, squared, moments = (rng.random(4) < 0.5).tolist()
    channels, size = rng.integers(1 if sigmoid else 2, 5), (5, 4, 3)[: rng.integers(2, 4)]
    shape = (2, channels, *size)
    valid = rng.random((2, channels if sigmoid else 1, *size)) < rng.choice([0.7, 2])
    target = rng.random(shape) / channels
    if not soft and (channels == 1 or not sigmoid):
        target = rng.integers(max(channels, 2), size=(2, 1, *size), dtype=np.uint8)
    return Inputs(
        torch.tensor(3 * rng.normal(size=shape)),
        torch.tensor(target * valid),
        None if valid.all() else torch.tensor(valid),
        torch.tensor(rng.random((rng.choice([1, 2]), rng.choice([1, channels]), *size))),
        sigmoid,
        float(rng.choice([0, 0.1])),
        squared,
        moments,
        torch.tensor([1, -1, 0, -1][:channels] if channels > 2 else [0, -1][:channels]),
        2 if channels > 2 else 1,
    )


@pytest.fixture(params=[False, True], ids=["whole", "in slabs"], autouse=True)
def _slabs(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(plain, "CACHED_VALUES", 50)


def test_the_sums_are_their_formulas(inputs):
    z, y, w = (part.numpy() for part in (inputs.logits, inputs.target, inputs.weight))
    channels, size = z.shape[1], z.shape[2:]
    m = np.ones(z.shape) if inputs.valid is None else inputs.valid.numpy() * np.ones(z.shape)
    if y.dtype == np.uint8:
        y = np.concatenate([y == c + inputs.sigmoid for c in range(channels)], 1) * m
    p = special.expit(z) if inputs.sigmoid else special.softmax(z, 1)
    smoothed = (1 - inputs.smoothing) * y + inputs.smoothing / (2 if inputs.sigmoid else channels)
    hit, miss = -smoothed * np.log(p), -(1 - smoothed) * np.log(1 - p) * inputs.sigmoid
    errors = [w * (p - y) ** 2, 0 * p] if inputs.squared else [w * hit, w * miss]
    found = voxel_sums(inputs)
    for ours, values in zip(found, [np.minimum(p, y), hit, miss, *errors], strict=False):
        np.testing.assert_allclose(ours, (values * m).reshape(2, channels, -1).sum(2), atol=1e-9)

    x = np.indices(size).reshape(len(size), -1) - (np.array(size)[:, None] - 1) / 2
    u = np.vstack([np.ones(x.shape[1]), x])[: None if inputs.moments else 1]
    for ours, mass in [(found.predicted, p * m), (found.truth, y)]:
        expected = np.einsum("bcv,iv,jv->bcij", mass.reshape(2, channels, -1), u, u)
        np.testing.assert_allclose(ours, expected, atol=1e-9)
    np.testing.assert_allclose(found.probabilities, (p * m)[:, [2, 0] if channels > 2 else [0]])


def test_the_gradient_is_autograds(inputs):
    inputs.logits.requires_grad_()
    outputs = plain.sums(inputs)
    directions = [torch.randn_like(output) for output in outputs]
    total = sum((output * d).sum() for output, d in zip(outputs, directions, strict=True))
    expected = torch.autograd.grad(total, inputs.logits)[0]
    torch.testing.assert_close(plain.gradient(inputs, *directions), expected)
