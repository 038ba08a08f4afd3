"""The kernels of the pass against the plain one in float64."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from no_card import compiler, interpreter, traffic

from shapeloss._utils import threads
from shapeloss.sums import Inputs, cpu, operator, plain, voxel_sums
from shapeloss.sums.inputs import BACKGROUND_ENTROPY, ENTROPY, MOMENTS

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "one of two heads": lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "transposed": lambda x: x.mT.contiguous().mT,
}


def draw(seed, channels=None, grid=None, dtype=torch.float32, device="cpu", **options):
    """A seeded draw from all the options, types and layouts."""
    rng = np.random.default_rng(seed)
    sigmoid, soft, squared, moments, keeping, masked, weighted = (rng.random(7) < 0.5).tolist()
    sigmoid = options.pop("sigmoid", sigmoid)
    channels = channels or int(rng.choice([1 if sigmoid else 2, 2, 3, 5, 14]))
    grid = grid or [(1100,), (37, 30), (3, 1, 5), (7, 10, 17), (8, 16)][rng.integers(5)]

    def tensor(values, dtype=None):
        layout = LAYOUTS[rng.choice(list(LAYOUTS))]
        return layout(torch.tensor(values, dtype=dtype, device=device))

    valid = rng.random((2, rng.choice([1, channels]), *grid)) < (0.7 if masked else 2)
    if soft:
        target = tensor(rng.random((2, channels, *grid)) / channels * valid, dtype)
    else:
        labels = rng.integers(channels + sigmoid, size=(2, 1, *grid)) * valid.any(1, keepdims=True)
        target = tensor(labels, torch.uint8 if channels < 256 else torch.int32)
    weight = rng.random((rng.choice([1, 2]), rng.choice([1, channels]), *grid))
    return Inputs(
        tensor(3 * rng.normal(size=(2, channels, *grid)), dtype),
        target,
        tensor(valid) if masked else None,
        tensor(weight, torch.float32) if weighted else None,
        sigmoid,
        float(rng.choice([0, 0.1])),
        squared,
        moments and len(grid) > 1,
        torch.tensor(rng.permutation(np.arange(channels) - channels // 2).clip(-1), device=device)
        if keeping
        else None,
        (channels - channels // 2) * keeping,
    )._replace(**options)


def in_float64(inputs):
    def convert(part):
        return part.detach().to("cpu", torch.float64 if part.is_floating_point() else part.dtype)

    return Inputs(*[convert(part) if torch.is_tensor(part) else part for part in inputs])


def assert_close(found, expected, scale, tolerance=2e-6):
    """Sums of signed terms are only as exact as the `scale` of those terms."""
    scale = torch.as_tensor(scale).nan_to_num() + 1e-12
    found, expected = found.cpu().double() / scale, expected / scale
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_like_plain(backend, inputs):
    exact = in_float64(inputs)
    (table, kept), expected = backend.sums(inputs), plain.sums(exact)
    assert table.dtype == kept.dtype == torch.float32
    assert_close(table[..., :MOMENTS], expected[0][..., :MOMENTS], 1.0)
    moments = expected[0][..., MOMENTS:]
    assert_close(table[..., MOMENTS:], moments, moments.amax(2, keepdim=True))
    assert_close(kept, expected[1], 1.0)

    by_table, by_kept = torch.randn_like(table), torch.randn_like(kept)
    by_table[..., MOMENTS + 1 :] /= max(inputs.logits.shape[2:]) ** 2
    found = backend.gradient(inputs, by_table, by_kept)
    like = torch.empty_like(inputs.logits)
    assert (found.dtype, found.stride()) == (like.dtype, like.stride())
    expected = plain.gradient(exact, by_table.cpu().double(), by_kept.cpu().double())
    assert_close(found, expected, 1.0, max(4e-6, torch.finfo(found.dtype).eps))


@pytest.fixture(scope="module")
def gpu():
    return pytest.importorskip("shapeloss.sums.gpu")


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as call:
        yield call


@pytest.fixture
def interpreted(gpu, interpret):
    return SimpleNamespace(
        sums=partial(interpret, gpu.sums), gradient=partial(interpret, gpu.gradient)
    )


@pytest.fixture(params=["numba", "interpreted"])
def backend(request):
    return cpu if request.param == "numba" else request.getfixturevalue(request.param)


@pytest.mark.parametrize("seed", range(24))
def test_random_options(backend, seed):
    assert_like_plain(backend, draw(seed))


@pytest.mark.parametrize(("seed", "channels"), [(0, 118), (1, 118), (4, 300)])
def test_many_classes(backend, seed, channels):
    assert_like_plain(backend, draw(seed, channels, (5, 9)))


@pytest.mark.parametrize("grid", [(1, 1), (8200, 1), (2, 4100), (17, 16, 32)])
def test_moments_across_the_shares_of_the_work(backend, grid):
    assert_like_plain(backend, draw(0, 2, grid, moments=True))


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("seed", range(2))
def test_logits_that_are_not_finite(backend, seed, value, sigmoid):
    inputs = draw(seed, 3, (4, 5), sigmoid=sigmoid, weight=torch.rand(1, 1, 4, 5))
    inputs.logits[0, 1, 2, 3] = inputs.logits[0, :, 1, 1] = value
    assert_like_plain(backend, inputs)
    assert backend.sums(inputs)[0][0, 1, ENTROPY].isnan() == math.isnan(value)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_sure_and_right_prediction_has_no_entropy(backend, sigmoid):
    labels = torch.randint(3, (2, 1, 50), dtype=torch.uint8)
    logits = torch.where(labels == torch.arange(3)[:, None] + sigmoid, 1e4, -1e4)
    table = backend.sums(Inputs(logits, labels, sigmoid=sigmoid))[0]
    assert not table[..., [ENTROPY, BACKGROUND_ENTROPY]].any()


def test_a_prediction_that_equals_its_soft_target_splits_the_overlaps_gradient(backend):
    target = torch.tensor([0.5, 0.25]).view(1, 2, 1)
    assert_like_plain(backend, Inputs(torch.zeros(1, 2, 1), target))


def test_one_weight_for_each_class(backend):
    assert_like_plain(backend, draw(0, 3, (4, 5), weight=torch.rand(1, 3, 1, 1)))


def test_the_cpus_exp_and_log_are_exact_to_rounding():
    logits = torch.linspace(-40, 40, 4001).view(1, -1, 1)
    inputs = Inputs(logits, torch.ones_like(logits), sigmoid=True)
    table, expected = cpu.sums(inputs)[0], plain.sums(in_float64(inputs))[0]
    torch.testing.assert_close(table.double(), expected, rtol=3e-7, atol=0)


def test_confident_logits_give_the_cpu_no_denormals():
    logits = torch.linspace(-110, 0, 500) * torch.arange(2.0).view(1, 2, 1)
    inputs = Inputs(logits, torch.zeros(1, 1, 500, dtype=torch.uint8))
    gradient = cpu.gradient(inputs, torch.full((1, 2, 7), 1e-9), torch.empty(0))
    assert gradient[gradient != 0].abs().min() >= torch.finfo().tiny


def test_the_cpus_sums_over_a_hundred_million_voxels():
    one = Inputs(torch.tensor([[[0.3], [1.0]]]), torch.ones(1, 1, 1, dtype=torch.uint8))
    many = Inputs(one.logits.expand(-1, -1, 10**8), one.target.expand(-1, -1, 10**8))
    assert_close(cpu.sums(many)[0], plain.sums(in_float64(one))[0] * 10**8, 1.0, 1e-6)


def test_the_cpus_results_do_not_depend_on_the_threads(monkeypatch):
    monkeypatch.setattr(threads, "VALUES_PER_THREAD", 1)
    inputs, results = draw(0, 3, (30, 40, 50), moments=True), []
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        outputs = cpu.sums(inputs)
        results.append([*outputs, cpu.gradient(inputs, *outputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(3))
def test_triton_reads_and_writes_half_precision(interpreted, seed, dtype):
    assert_like_plain(interpreted, draw(seed, grid=(6, 7), dtype=dtype))


@pytest.mark.parametrize("channels", [14, 118])
def test_triton_moves_little_more_than_three_times_the_logits(gpu, interpret, channels):
    logits = torch.randn(1, channels, 4, 16, 16, dtype=torch.float16)
    labels = torch.randint(channels, (1, 1, 4, 16, 16), dtype=torch.uint8)
    inputs = Inputs(logits, labels, labels > 0, labels.float(), moments=True)
    moved = interpret(traffic, gpu.sums, inputs)
    moved += interpret(traffic, gpu.gradient, inputs, *plain.sums(inputs))
    assert 3 < moved / logits.nbytes < 4


@pytest.mark.parametrize(
    ("capability", "seed", "channels", "grid", "dtype"),
    [
        (80, 0, 2, (16, 16, 16), torch.float16),
        (90, 1, 14, (37, 30), torch.bfloat16),
        (80, 2, 118, (16, 16, 16), torch.float32),
        (90, 3, 1, (1,), torch.float16),
    ],
)
def test_triton_compiles_without_a_card(gpu, capability, seed, channels, grid, dtype):
    inputs = draw(seed, channels, grid, dtype)
    with compiler(capability) as kernels:
        gpu.gradient(inputs, *gpu.sums(inputs))
    assert [kernel.name for kernel in kernels] == ["write_sums", "write_gradient"]
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert not any(word in kernel.asm["ptx"] for word in ("atom.", "mma."))


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((2, 512, 1 << 15, 1 << 15), torch.float16, True),
        ((1, 2, 8), torch.bfloat16, False),
        ((2, 513, 8), torch.float32, False),
        ((1, 2, 1 << 31), torch.float32, False),
        ((1, 2, 8), torch.float64, False),
    ],
)
def test_what_triton_serves_on_an_older_card(monkeypatch, gpu, shape, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    logits = torch.empty(shape, dtype=dtype, device="meta")
    assert gpu.serves(Inputs(logits, logits)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_numba_serves_float32(dtype):
    assert operator._backend(draw(0, dtype=dtype)) is (cpu if dtype == torch.float32 else plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("seed", "channels"), list(enumerate([2, 2, 3, 5, 14, 16, 118, 300])))
def test_the_entry_point_on_the_device(device, seed, channels, dtype):
    inputs = draw(seed, channels, [(6, 16, 16), (37, 30)][seed % 2], dtype, device)
    *sums, kept, gradient = step(inputs)
    *exact_sums, exact_kept, exact_gradient = step(in_float64(inputs))
    for found, expected in zip(sums, exact_sums, strict=True):
        assert_close(found, expected, expected.abs().max(), 1e-5)
    assert_close(kept, exact_kept, 1.0)
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    assert_close(gradient, exact_gradient, exact_gradient.abs().max(), tolerance)


def step(inputs):
    """The sums, and the gradient of a loss that uses them all."""
    inputs.logits.requires_grad_()
    sums = voxel_sums(inputs)
    loss = sum(part.log1p().sum() for part in sums[:5]) + sums.probabilities.square().sum() / 100
    loss = loss + sums.predicted.square().mean().sqrt()
    return *sums, *torch.autograd.grad(loss, inputs.logits)
