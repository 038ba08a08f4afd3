"""Odd samples, reduced precision and silent failures, as long trainings meet them."""

import copy
import warnings

import numpy as np
import pytest
import torch
from phantoms import SPACING, distances, kidney_masks
from torch.utils._python_dispatch import TorchDispatchMode

import shapeloss as sl


def round_to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class RoundToTF32(TorchDispatchMode):
    """Keeps ten bits of the inputs of every matmul and convolution, as a GPU may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "mv", "dot"):
            args = [round_to_tf32(x) for x in args]
        elif func.overloadpacket.__name__ == "convolution":
            args = [round_to_tf32(args[0]), round_to_tf32(args[1]), *args[2:]]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_odd_sample_neither_stops_nor_poisons_a_training(model_2d, compiled):
    torch.compiler.reset()
    criterion, labels = sl.ShapeLoss(model_2d), kidney_masks(2, [100])
    call = torch.compile(criterion, fullgraph=True, backend="eager") if compiled else criterion
    for seed, factor in enumerate((0.12, 1, 1, 9, 0.12), 101):
        logits = -distances(kidney_masks(2, [seed]))
        before = criterion.term_weights["mode_0"]
        assert call(logits, labels, spacing=factor * torch.tensor(SPACING[2])).isfinite()
        assert (criterion.term_weights["mode_0"] == before) == (factor != 1)
    criterion.check()


def test_organs_that_are_always_tiny_point_to_the_units(model_2d):
    criterion, labels = sl.ShapeLoss(model_2d), kidney_masks(2, range(100, 112))
    centimetres = 0.1 * np.array(SPACING[2])
    criterion(labels.float(), labels, spacing=centimetres)
    with pytest.raises(ValueError, match="units"):
        criterion(labels.float(), labels, spacing=centimetres)


def test_regions_that_overlap_train_with_sigmoid_and_are_refused_without(model_2d, device):
    organ = kidney_masks(2, [100], device)
    target = torch.cat([organ, distances(organ) < -8], 1).float()
    logits = torch.zeros_like(target).requires_grad_()
    with pytest.raises(ValueError, match="sigmoid=True"):
        sl.ShapeLoss(model_2d)(logits.cpu(), target.cpu())
    criterion = sl.ShapeLoss({1: model_2d}, sigmoid=True, ramp_steps=5)
    optimizer = torch.optim.Adam([logits], 0.5)
    for _ in range(30):
        optimizer.zero_grad()
        criterion(logits, target).backward()
        optimizer.step()
    assert ((logits > 0) == target).float().mean() > 0.995
    assert criterion.coverage()["1/whole"] == 1


def test_the_published_form_needs_its_head_only_in_training(model_2d):
    criterion, labels = sl.ShapeLoss.paper(model_2d), kidney_masks(2, [100])
    with pytest.raises(ValueError, match="WithDistanceHead"):
        criterion(labels.float(), labels)
    with torch.no_grad():
        assert criterion(labels.float(), labels) == criterion.terms["base"]


@pytest.mark.parametrize("cut", [True, False])
@pytest.mark.parametrize("kind", ["paper", "default", "alone", "nested"])
def test_features_that_seldom_act_warn_once(model_2d, kind, cut, monkeypatch):
    monkeypatch.setattr(sl.SegmentationLoss, "patience", 4)
    monkeypatch.setattr("shapeloss.losses._term.MOMENTUM", 0.5)
    criterion = {"paper": sl.ShapeLoss.paper, "default": sl.ShapeLoss}.get(
        kind, sl.ShapeFeatureLoss
    )(model_2d)
    if kind == "nested":
        criterion = sl.CompositeLoss({"inner": sl.CompositeLoss({"features": criterion})})
    labels = kidney_masks(2, [100])[:, :, 33 * cut :]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(6):
            criterion(sl.TwoHeadedOutput(labels.float(), distances(labels)), labels)
        criterion.check()
    assert ["coverage()" in str(warning.message) for warning in caught] == [True] * cut
    assert criterion.coverage()["cut"] == cut


def test_any_term_that_seldom_acts_is_named_at_the_hundredth_call():
    class Picky(sl.SegmentationLoss):
        def compute(self, batch):
            return sl.Measured(
                batch.mean(batch.logits), batch.inside(batch.classes).flatten(2).all(2)
            )

    criterion = sl.CompositeLoss({"picky": Picky()})
    batch = torch.ones(1, 1, 2, 2), torch.eye(2)[None]
    with warnings.catch_warnings(action="error"):
        for _ in range(99):
            criterion(*batch)
    with pytest.warns(UserWarning, match="Picky has used almost no sample"):
        criterion(*batch)


@pytest.mark.parametrize("preset", [sl.ShapeLoss, sl.ShapeLoss.paper])
def test_tf32_changes_the_gradient_of_two_heads_by_under_one_per_cent(model, dims, preset):
    labels, sdm = kidney_masks(dims, [100, 102]), distances(kidney_masks(dims, [101, 103]))

    def gradient():
        criterion = preset(model, base=False, ramp_steps=0, anchor=0)
        value = criterion(sl.TwoHeadedOutput(-sdm.detach(), sdm.requires_grad_()), labels)
        return torch.autograd.grad(value, sdm)[0]

    exact = gradient()
    with RoundToTF32():
        assert 0 < (gradient() - exact).norm() < 0.01 * exact.norm()


def test_tf32_changes_little_for_an_organ_far_from_the_centre(model_2d):
    place = {"shape": (512, 512), "spacing": (1, 1)}
    labels = kidney_masks(2, [100], translation=(190, 190), **place)
    other = kidney_masks(2, [101], translation=(188, 193), **place)
    logits = (40.0 * other - 20).lerp(-distances(other, spacing=None).clamp(-20, 20), 0.9)

    def step():
        criterion = sl.ShapeLoss(model_2d, spacing=(1, 1), base=False, weights={"moments": 1})
        value = criterion(logits.requires_grad_(), labels)
        return criterion.terms, torch.autograd.grad(value, logits)[0]

    terms, gradient = step()
    with RoundToTF32():
        rounded_terms, rounded_gradient = step()
    torch.testing.assert_close(rounded_terms, terms, rtol=3e-3, atol=0)
    assert (rounded_gradient - gradient).norm() < 3e-3 * gradient.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_features_gradient_survives_half_precision_where_the_network_is_sure(
    model_2d, dtype, device
):
    labels, other = kidney_masks(2, [100], device), kidney_masks(2, [101], device)
    logits, gradients = torch.cat([~other, other], 1) * 6.0, []
    for inputs in (logits.requires_grad_(), logits.detach().to(dtype).requires_grad_()):
        value = 1024 * sl.ShapeFeatureLoss(model_2d)(inputs, labels)  # as a GradScaler would
        gradients.append(torch.autograd.grad(value, inputs)[0])
    assert (gradients[1] - gradients[0]).norm() < torch.finfo(dtype).eps * gradients[0].norm()


def test_casting_the_buffers_as_fsdp_does_changes_nothing(model_2d):
    labels, sdm = kidney_masks(2, [100]), distances(kidney_masks(2, [101]))
    plain, cast = sl.ShapeLoss(model_2d), sl.ShapeLoss(model_2d)
    for buffer in cast.buffers():
        buffer.data = buffer.bfloat16()
    for step in range(3):
        output = sl.TwoHeadedOutput(-sdm, sdm + step)
        assert cast(output, labels) == plain(output, labels)
    assert cast.term_weights == plain.term_weights


def test_the_callers_model_stays_where_and_as_it_is(model_2d):
    model = copy.deepcopy(model_2d)
    criterion = sl.ShapeLoss(model).double()
    maps = torch.empty(1, 1, 66, 56, device="meta")
    assert criterion(sl.TwoHeadedOutput(maps, maps), maps > 0).is_meta
    torch.testing.assert_close(model.state_dict(), model_2d.state_dict(), rtol=0, atol=0)


def test_one_model_that_never_acts_is_named(model_2d, monkeypatch):
    monkeypatch.setattr("shapeloss.losses._term.MOMENTUM", 1.0)
    labels = torch.cat([kidney_masks(2, [100]), 2 * kidney_masks(2, [101])[:, :, :33]], 2)
    criterion = sl.ShapeLoss({1: model_2d, 2: model_2d})
    criterion(torch.zeros(1, 3, *labels.shape[2:]), labels)
    with pytest.warns(UserWarning, match="no sample of label 2\\."):
        criterion.check()


@pytest.mark.parametrize("kind", [sl.AmplifiedMSELoss, sl.SurfaceCrossEntropyLoss])
def test_equal_losses_share_a_compiled_graph(model_2d, kind):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    counter, labels = CompileCounter(), kidney_masks(2, [100])
    spacing = tuple(np.float32(SPACING[2]))  # as nibabel gives it
    for _ in range(3):
        criterion = kind(*[model_2d] * (kind is sl.SurfaceCrossEntropyLoss))
        compiled = torch.compile(criterion, fullgraph=True, backend=counter)
        values = [loss(labels.float(), labels, spacing=spacing) for loss in (compiled, criterion)]
        torch.testing.assert_close(*values)
    assert counter.frame_count == 1
