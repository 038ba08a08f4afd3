"""Every backend of the distance transform against brute force."""

import itertools
import re

import numpy as np
import pytest
import torch
from no_card import compiler, interpreter, traffic
from scipy import ndimage

from shapeloss._utils.cuda import triton_works
from shapeloss._utils.jit import kernel
from shapeloss.distance import distance_map, portable, signed_distance


def brute_force(mask, spacing, truncate=None):
    """The definition, for one mask: each voxel against each voxel of the other class."""
    limit = np.linalg.norm(spacing * mask.shape) if truncate is None else truncate
    result = np.empty(mask.shape)
    for side, sign in ((mask, -1), (~mask, 1)):
        gaps = np.abs(np.argwhere(side)[:, None] - np.argwhere(~side)) - 0.5
        distances = np.linalg.norm(gaps.clip(min=0) * spacing, axis=-1)
        result[side] = sign * distances.min(axis=1, initial=limit)
    return result


def on_a_finer_grid(mask, spacing):
    """For larger masks: the nearest point of a surface is a node of a grid twice as fine."""
    nodes = np.zeros([2 * size + 1 for size in mask.shape], bool)
    centres = (slice(1, None, 2),) * mask.ndim
    distances = []
    for side in (mask, ~mask):
        nodes[centres] = side
        solid = ndimage.maximum_filter(nodes, size=3)
        distances.append(ndimage.distance_transform_edt(~solid, sampling=spacing / 2)[centres])
    return distances[0] - distances[1]


@pytest.fixture(scope="module")
def gpu():
    return pytest.importorskip("shapeloss.distance.gpu")


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as call:
        yield call


@pytest.fixture
def interpreted(gpu, interpret):
    return lambda mask, spacing, truncate: interpret(
        gpu.triton_distance, mask.cpu(), spacing.cpu(), truncate
    )


@pytest.fixture(params=["native", "portable", "interpreted"])
def transform(request, device):
    """A backend, from and to NumPy. The native one is numba on the CPU, and Triton on CUDA."""
    backends = {"native": distance_map, "portable": portable.portable_distance}
    backend = backends.get(request.param) or request.getfixturevalue(request.param)

    def run(masks, spacing, truncate=None):
        steps = torch.tensor(spacing, dtype=torch.float32).expand(len(masks), -1).contiguous()
        sdm = backend(torch.tensor(masks, device=device), steps.to(device), truncate)
        assert sdm.dtype == torch.float32
        return sdm.cpu().numpy()

    return run


def assert_exact(transform, masks, spacing, truncate=None):
    sdm = transform(masks, spacing, truncate)
    steps = np.broadcast_to(spacing, (len(masks), masks.ndim - 2))
    for index in np.ndindex(masks.shape[:2]):
        expected = brute_force(masks[index], steps[index[0]], truncate)
        np.testing.assert_allclose(sdm[index], expected, rtol=1e-6)


def test_distances_run_to_the_surface_and_not_to_the_border(transform):
    sdm = transform(np.array([[[0, 0, 1, 1, 1]]], bool), [2.0])
    assert sdm.tolist() == [[[3, 1, -1, -3, -5]]]


def test_the_negative_part_is_the_mask_at_a_spacing_below_one(transform):
    mask = np.array([[[[0, 0, 1, 1, 1, 0, 0]]]], bool)
    np.testing.assert_array_equal(transform(mask, [0.5, 0.5]) < 0, mask)


@pytest.mark.parametrize("truncate", [None, 0.9])
def test_every_3_by_3_mask(transform, truncate):
    masks = np.array(list(itertools.product([False, True], repeat=9))).reshape(-1, 1, 3, 3)
    assert_exact(transform, masks, [0.7, 1.3], truncate)


@pytest.mark.parametrize(
    "shape", [(1,), (1, 1), (1, 9), (9, 1), (1, 1, 1), (1, 5, 6), (5, 1, 6), (5, 6, 1), (1, 7, 1)]
)
def test_axes_of_length_one(transform, shape):
    masks = np.random.default_rng(0).random((2, 2, *shape)) < 0.3
    assert_exact(transform, masks, [1.5, 0.6, 2.0][: len(shape)])


@pytest.mark.parametrize("shape", [(3, 1025), (1025, 3)])
def test_long_thin_images(transform, shape):
    masks = np.random.default_rng(0).random((1, 1, *shape)) < 0.05
    assert_exact(transform, masks, [1.0, 0.8], 3.0)


@pytest.mark.parametrize("size", [7, 8, 9, 15, 16, 17, 127, 128, 129])
def test_each_side_of_a_tile_size(transform, size):
    for shape in [(2, size), (size, 2)]:
        masks = np.random.default_rng(size).random((1, 1, *shape)) < 0.04
        masks[..., -1, -1] = True
        assert_exact(transform, masks, [1.1, 0.9], None if size < 100 else 4.0)


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_with_a_spacing_per_sample(transform, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([[35, 19], [21, 6, 5]][seed % 2])
    density = np.reshape([0.004, 0.1, 0.5, 0.99], (2, 2, *[1] * len(shape)))
    masks = rng.random((2, 2, *shape)) < density
    assert_exact(
        transform, masks, rng.uniform(0.3, 5, (2, len(shape))), [None, 2.5, 20.0][seed % 3]
    )


@pytest.mark.parametrize(("truncate", "expected"), [(None, 13.0), (2.7, 2.7), (1e3, 1e3)])
def test_empty_and_full_masks_give_a_constant(transform, truncate, expected):
    masks = np.stack([np.zeros((1, 3, 2, 4), bool), np.ones((1, 3, 2, 4), bool)])
    sdm = transform(masks, [1.0, 2.0, 3.0], truncate)
    assert (sdm[0] == np.float32(expected)).all()
    assert (sdm[1] == -np.float32(expected)).all()


def test_a_ball_enlarged_twice_is_twice_as_deep(transform):
    radii = np.linalg.norm(np.indices((19, 19, 19)) - 9, axis=0)
    sdm = transform(np.stack([radii <= 4, radii / 2 <= 4])[None], [1.0] * 3)
    # A voxel's corner lies half a diagonal from its centre.
    np.testing.assert_allclose(sdm[0, :, 9, 9, 9], [-4, -8], atol=3**0.5 / 2)


def test_the_portable_path_is_exact_across_its_tiles(monkeypatch, device):
    monkeypatch.setattr(portable, "TILE", 40)
    mask, spacing = np.random.default_rng(0).random((4, 13, 5)) < 0.05, np.array([2.0, 0.5, 1.0])
    sdm = portable.portable_distance(
        torch.tensor(mask, device=device)[None, None],
        torch.tensor(spacing[None], dtype=torch.float32, device=device),
        None,
    )
    np.testing.assert_allclose(sdm[0, 0].cpu(), brute_force(mask, spacing), rtol=1e-6)


@pytest.mark.parametrize("truncate", [0.2, 1.0, 2.25, 3.3])
def test_the_portable_path_is_exact_within_its_band(truncate, device):
    mask, spacing = np.random.default_rng(0).random((5, 23, 19)) < 0.01, np.array([2.0, 0.5, 1.0])
    steps = torch.tensor(np.stack([spacing] * 2), dtype=torch.float32, device=device)
    masks = torch.tensor(np.stack([mask, ~mask]), device=device)[:, None]
    sdm = portable.portable_distance(masks, steps, truncate, 0.5)[:, 0].cpu()
    expected = brute_force(mask, spacing, truncate)
    np.testing.assert_allclose(sdm, [expected, -expected], rtol=1e-6)


def test_a_triton_that_cannot_build_is_reported_and_passed_over(monkeypatch):
    triton = pytest.importorskip("triton")

    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton, "jit", fail)
    with pytest.warns(UserWarning, match="C compiler"):
        assert not triton_works.__wrapped__(torch.device("cpu"))


def test_a_kernel_compiles_without_a_folder_for_its_cache(monkeypatch):
    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse_to_write)
    assert kernel(double)(2) == 4


def refuse_to_write(_):
    raise PermissionError


def double(value):
    return 2 * value


@pytest.mark.parametrize("shape", [(3, 1025), (1025, 3)])
def test_long_thin_images_without_truncation(shape, device):
    mask, spacing = np.random.default_rng(0).random(shape) < 0.002, np.array([1.0, 0.8])
    sdm = signed_distance(torch.tensor(mask, device=device)[None, None], spacing=spacing)
    np.testing.assert_allclose(sdm[0, 0].cpu(), brute_force(mask, spacing), rtol=1e-6)


def test_the_two_oracles_agree():
    mask, spacing = np.random.default_rng(0).random((7, 9, 8)) < 0.03, np.array([3.0, 0.7, 1.0])
    np.testing.assert_allclose(on_a_finer_grid(mask, spacing), brute_force(mask, spacing))


@pytest.mark.parametrize("seed", range(24))
def test_blobs_far_from_the_border(seed, device):
    """Large enough for the CPU kernel's bounding box, band and bisection to matter."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(60, 200, 2) if seed % 3 else rng.permutation([70, 40, 20])
    field = ndimage.gaussian_filter(rng.normal(size=shape // 2), rng.uniform(1, 8))
    before = rng.integers(0, shape - field.shape + 1)
    margins = np.stack([before, shape - field.shape - before], axis=1)
    mask = np.pad(field > np.quantile(field, rng.uniform(0.2, 0.98)), margins)
    mask, spacing = mask ^ (seed % 4 == 0), rng.uniform(0.4, 3, len(shape))
    expected = on_a_finer_grid(mask, spacing)
    for truncate in (None, 0.1, 4.0, 30.0):
        sdm = signed_distance(
            torch.tensor(mask, device=device)[None, None], spacing=spacing, truncate=truncate
        )
        limit = truncate or np.inf
        np.testing.assert_allclose(sdm[0, 0].cpu(), expected.clip(-limit, limit), rtol=1e-6)


@pytest.mark.parametrize("truncate", [None, 0.4 * 2000])
def test_neighbouring_lines_whose_nearest_voxels_lie_far_apart(device, truncate):
    """The CPU kernel gives up its bisection here, and builds envelopes."""
    rng = np.random.default_rng(0)
    mask, spacing = np.zeros((4000, 18), bool), np.array([0.4, 900.0])
    mask[rng.integers(0, 4000, 40), rng.integers(0, 18, 40)] = True
    masks = torch.tensor(np.stack([mask, ~mask]), device=device)[None]
    sdm = signed_distance(masks, spacing=spacing, truncate=truncate)[0].cpu()
    expected = brute_force(mask, spacing, truncate)
    np.testing.assert_allclose(sdm, [expected, -expected], rtol=1e-6)


@pytest.mark.parametrize("truncate", [None, 0.4, 15.4, 15.6, 16.6, 32.0])
def test_a_surface_between_two_tiles_is_found_from_both_sides(transform, truncate):
    for edge in (16, 48):  # one at a time: lines of the same tile would cover for each other
        assert_exact(transform, (np.arange(70) < edge)[None, None], [1.0], truncate)


def test_triton_searches_only_where_there_is_a_surface(gpu, interpret):
    def moved(masks):
        return interpret(traffic, gpu.triton_distance, masks, torch.ones(1, 1), None)

    empty = torch.zeros(1, 128, 160, dtype=torch.bool)
    # A voxel's byte is read three times and its float written once. A search reads more.
    assert 7 < moved(empty) / empty.numel() == moved(~empty) / empty.numel() < 8
    # Here each of the 10 tiles searches one of them, and the row before it.
    assert (moved(empty | (torch.arange(160) < 70)) - moved(empty)) <= 10 * 17 * 128


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("grid", [(8,), (8, 8, 8)])
def test_the_triton_kernels_compile_without_a_card(gpu, capability, grid):
    with compiler(capability) as kernels:
        gpu.triton_distance(
            torch.ones(1, 1, *grid, dtype=torch.bool), torch.ones(1, len(grid)), None
        )
    assert len(kernels) == 2 * len(grid)
    for compiled in kernels:
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        # With two axes, each version of Triton would pick another for neighbouring threads.
        assert not re.search(r"tt\.(load|store) .*tensor<\d+x\d+x!tt\.ptr", compiled.asm["ttgir"])
