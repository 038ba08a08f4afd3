"""What `signed_distance` accepts and refuses, and where it can be called from."""

import math
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

from shapeloss.distance import distance_map, signed_distance


@pytest.fixture
def mask(device):
    return (torch.rand(2, 2, 6, 9, 7) < 0.1).to(device)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.uint8, [0, 0, 1, 2, 255]),
        (torch.int64, [0, -100, 2, 256, 1]),
        (torch.float16, [0, 0.5, 0.51, 1, 2]),
        (torch.float32, [math.nan, -1, 0.988, 1, 255]),
    ],
)
def test_what_counts_as_inside(dtype, values, device):
    sdm = signed_distance(torch.tensor([[[values]]], dtype=dtype, device=device), spacing=[2, 2])
    assert (sdm.dtype, sdm.device) == (torch.float32, device)
    assert sdm.tolist() == [[[[3, 1, -1, -3, -5]]]]


def test_a_permuted_mask_gives_the_permuted_map(mask):
    permuted = signed_distance(mask.transpose(2, 4), spacing=(3, 2, 1))
    torch.testing.assert_close(permuted.transpose(2, 4), signed_distance(mask, spacing=(1, 2, 3)))


def test_each_sample_has_its_own_spacing(mask):
    spacing = torch.tensor([[1, 2, 3], [0.5, 0.5, 5]], dtype=torch.float64)
    apart = [signed_distance(mask[[i]], spacing=spacing[i].tolist()) for i in range(2)]
    assert torch.equal(signed_distance(mask, spacing=spacing), torch.cat(apart))


def test_a_meta_tensor_of_monai_gives_a_plain_map(mask):
    sdm = signed_distance(pytest.importorskip("monai.data").MetaTensor(mask.float()))
    assert type(sdm) is torch.Tensor
    assert torch.equal(sdm, signed_distance(mask))


def test_no_gradient_flows(mask):
    spacing = torch.ones(3, requires_grad=True)
    assert not signed_distance(mask.float().requires_grad_(), spacing=spacing).requires_grad


@pytest.mark.parametrize("shape", [(0, 1, 4, 5), (2, 0, 4, 5), (1, 1, 0, 5)])
def test_no_voxels(shape, device):
    assert signed_distance(torch.zeros(shape, device=device)).shape == shape


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {}, r"mask\[None, None\]"),
        ((1, 1, 2, 2, 2, 2), {}, "2 or 3 spatial axes"),
        ((1, 1, 4, 4), {"spacing": (1, 1, 1)}, "2 numbers"),
        ((1, 1, 4, 4), {"spacing": (1, 0)}, "positive"),
        ((1, 1, 4, 4), {"truncate": 0}, "truncate"),
        ((1, 1, 4, 4), {"truncate": math.nan}, "truncate"),
        ((1, 1, 2, 65_537), {}, "65,536 voxels along an axis"),
        ((1, 1, 9000, 9000, 9000), {}, "Crop it"),
    ],
)
def test_bad_arguments_are_named(shape, options, message, device):
    with pytest.raises(ValueError, match=message):
        signed_distance(torch.zeros((), device=device).expand(shape), **options)


def test_an_array_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="as_tensor"):
        signed_distance(torch.zeros(4, 4).numpy())


def test_the_inner_call_refuses_what_would_read_out_of_bounds(mask):
    with pytest.raises(ValueError, match=r"\(B, D\) spacing"):
        distance_map(mask, torch.ones(1, 3, device=mask.device), None)


def test_the_longest_side_allowed_is_exact(device):
    mask = torch.zeros(1, 1, 65_536, 1, device=device)
    mask[0, 0, 0] = 1
    torch.testing.assert_close(signed_distance(mask).flatten().cpu(), torch.arange(65_536) - 0.5)


@pytest.mark.parametrize("truncate", [None, 2.0])
def test_it_compiles_into_one_graph(mask, truncate):
    compiled = torch.compile(signed_distance, fullgraph=True, backend="aot_eager")
    for spacing in [(1, 2, 3), torch.rand(2, 3, device=mask.device) + 0.5]:
        options = {"spacing": spacing, "truncate": truncate}
        assert torch.equal(compiled(mask, **options), signed_distance(mask, **options))


@pytest.mark.parametrize("step", [0.0, -1.0, math.nan, math.inf])
def test_a_bad_spacing_that_cannot_be_read_gives_nan(mask, step):
    compiled = torch.compile(signed_distance, fullgraph=True, backend="aot_eager")
    assert compiled(mask, spacing=torch.full((3,), step, device=mask.device)).isnan().all()


def test_the_operator_follows_torchs_rules(mask):
    arguments = (mask.transpose(2, 3), torch.ones(2, 3, device=mask.device), 2.0, 1.0)
    report = torch.library.opcheck(torch.ops.shapeloss.distance_map.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_no_value_is_read_off_the_cpu():
    def run():
        mask, spacing = torch.empty(2, 1, 4, 5, device="meta"), torch.empty(2, 2, device="meta")
        sdm = signed_distance(mask, spacing=spacing, truncate=2)
        return sdm.shape, sdm.dtype, sdm.device.type

    with FakeTensorMode():
        faked = run()
    assert run() == faked == ((2, 1, 4, 5), torch.float32, "meta")


def test_a_cuda_graph_replays_it_on_new_masks(mask):
    if mask.device.type != "cuda":
        pytest.skip("needs --device cuda")
    expected = signed_distance(~mask, spacing=(1, 2, 3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sdm = signed_distance(mask, spacing=(1, 2, 3))
    mask.logical_not_()
    graph.replay()
    assert torch.equal(sdm, expected)


@pytest.mark.parametrize("shape", [(3, 1, 70, 60, 70), (1, 1, 1000, 900)])
@pytest.mark.parametrize("truncate", [None, 4.0])
def test_threads_change_nothing(shape, truncate, request):
    masks = torch.rand(shape) < 1e-3
    options = {"spacing": torch.rand(shape[0], len(shape) - 2) + 0.5, "truncate": truncate}
    alone = signed_distance(masks, **options)
    request.getfixturevalue("three_threads")
    assert torch.equal(signed_distance(masks, **options), alone)


def _with_threads(mask):
    torch.set_num_threads(3)
    return signed_distance(mask).numpy()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.usefixtures("three_threads")
def test_forked_workers_use_threads_after_their_parent_did():
    mask = torch.rand(1, 1, 100, 100, 100) < 1e-3
    expected = signed_distance(mask)
    (sdm,) = DataLoader(
        [mask],
        batch_size=None,
        collate_fn=_with_threads,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert torch.equal(torch.from_numpy(sdm), expected)


def test_a_new_process_imports_numba_late_and_compiles_nothing():
    signed_distance(torch.ones(1, 1, 2, 2))
    script = """
import sys, torch
from shapeloss.distance import signed_distance
assert not {"numba", "triton"} & set(sys.modules)
signed_distance(torch.ones(1, 1, 3, 4, 5), truncate=2)
assert "torch._dynamo" not in sys.modules
from shapeloss.distance.cpu_volumes import cross_planes, survey, within_planes
print([len(kernel.stats.cache_hits) for kernel in (survey, within_planes, cross_planes)])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[1, 1, 1]", result.stderr
