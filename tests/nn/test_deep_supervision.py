import copy
import math

import pytest
import torch
import torch.nn.functional as F
from phantoms import SPACING
from scans import scans

import shapeloss as sl


def pyramid(labels, depths=3, channels=2):
    """Logits and labels that halve with depth, as nnU-Net has them."""
    targets = [
        F.interpolate(labels.float(), scale_factor=2.0**-depth, mode="nearest-exact").short()
        for depth in range(depths)
    ]
    outputs = [torch.randn(len(t), channels, *t.shape[2:], device=t.device) for t in targets]
    return [output.requires_grad_() for output in outputs], targets


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels.reshape(len(logits), *logits.shape[2:]).long())


@pytest.mark.parametrize(
    ("weights", "expected"), [(None, [4 / 7, 2 / 7, 1 / 7]), ([1, 0.3, 0], [1, 0.3, 0])]
)
def test_lists_give_the_weighted_sum(dims, weights, expected, device):
    outputs, targets = pyramid(torch.randint(3, (2, 1, *(12, 8, 20)[:dims]), device=device), 3, 3)
    wanted = sum(w * cross_entropy(*p) for w, *p in zip(expected, outputs, targets, strict=True))
    criterion = sl.DeepSupervision(cross_entropy, weights)
    for target in (targets, targets[0], targets[0][:, 0]):
        torch.testing.assert_close(criterion(outputs, target), wanted)
    criterion(outputs, targets).backward()
    assert all(output.grad is not None for output in outputs)


def test_odd_sizes_one_hot_targets_and_ignored_labels_shrink_intact(device):
    labels = torch.randint(2, (1, 1, 11, 7), device=device)
    outputs = [torch.randn(1, 2, *size, device=device) for size in [(11, 7), (6, 7), (3, 4)]]
    criterion = sl.DeepSupervision(sl.DiceCrossEntropyLoss(ignore_index=255))
    one_hot = torch.cat([1 - labels, labels], 1).float()
    torch.testing.assert_close(criterion(outputs, one_hot), criterion(outputs, labels))
    targets = [F.interpolate(labels.float(), o.shape[2:], mode="nearest-exact") for o in outputs]
    torch.testing.assert_close(criterion(outputs, labels), criterion(outputs, targets))
    labels = labels.to(torch.uint8)
    labels[..., :7, :] = 255
    criterion([output.requires_grad_() for output in outputs], labels).backward()
    assert [int(output.grad[0, 0, :, 0].count_nonzero()) for output in outputs] == [4, 3, 2]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_coarse_voxel_is_ignored_only_if_all_its_voxels_are(dims, seed, one_hot, device):
    torch.manual_seed(seed)
    labels = torch.randint(3, (2, 1, *(16, 8, 24)[:dims]))
    labels[torch.rand(labels.shape) > 0.02] = -100
    target, seen = labels, []
    if one_hot:
        target = torch.cat([labels == n for n in range(3)], 1).float()
        target[:, :1][labels < 0] = -100

    def spy(logits, target):
        seen.append(
            target.argmax(1, keepdim=True).masked_fill(target[:, :1] < 0, -100)
            if one_hot
            else target
        )
        return logits.sum()

    sl.DeepSupervision(spy, spatial_dims=dims)(
        pyramid(labels.to(device), 4, 3)[0], target.to(device)
    )
    pool = F.max_pool2d if dims == 2 else F.max_pool3d
    for depth, coarse in enumerate(seen):
        holds = pool(torch.cat([labels == n for n in range(3)], 1).float(), 2**depth)
        assert torch.equal(coarse.cpu() >= 0, holds.any(1, keepdim=True))
        assert holds.gather(1, coarse.cpu().clamp(min=0))[coarse.cpu() >= 0].all()


@pytest.mark.parametrize("channel_axis", [True, False])
def test_a_stack_equals_its_list_and_one_output_is_unweighted(dims, channel_axis, device):
    labels = torch.randint(2, (2, *[1] * channel_axis, *(4, 6, 5)[:dims]), device=device)
    stack = torch.randn(2, 3, 2, *labels.shape[-dims:], device=device)
    criterion = sl.DeepSupervision(cross_entropy, spatial_dims=None if channel_axis else dims)
    torch.testing.assert_close(criterion(stack, labels), criterion(stack.unbind(1), labels))
    torch.testing.assert_close(criterion(stack[:, 0], labels), cross_entropy(stack[:, 0], labels))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("two_heads", [False, True])
def test_a_shape_loss_advances_once_a_call_as_if_alone(model_2d, stacked, two_heads, device):
    _, labels = scans(2, [100, 101], device)
    alone = sl.ShapeLoss(model_2d, ramp_steps=4)
    criterion = sl.DeepSupervision(copy.deepcopy(alone), [0.6, 0.4])
    spacing = [1.2 * step for step in SPACING[2]]
    for _ in range(3):
        outputs, targets = pyramid(labels, 2)
        if stacked:
            outputs, targets = [outputs[0], torch.randn_like(outputs[0])], [labels, labels]
        output, finest = torch.stack(outputs, 1) if stacked else outputs, outputs[0]
        if two_heads:
            sdm = torch.randn(labels.shape, device=device)
            output, finest = sl.TwoHeadedOutput(output, sdm), sl.TwoHeadedOutput(finest, sdm)
        wanted = 0.6 * alone(finest, labels, spacing=spacing)
        wanted = wanted + 0.4 * sl.DiceCrossEntropyLoss()(outputs[1], targets[1])
        torch.testing.assert_close(criterion(output, labels, spacing=spacing), wanted)
    assert criterion.loss.steps == 3
    torch.testing.assert_close(criterion.loss.state_dict(), alone.state_dict())
    criterion.eval()(output, labels)
    torch.testing.assert_close(criterion.loss.state_dict(), alone.state_dict())


def test_coarse_outputs_get_the_shape_losss_own_base_and_ignore_index(model_2d):
    _, labels = scans(2, [100])
    outputs, targets = pyramid(labels, 2)
    criterion = sl.DeepSupervision(sl.ShapeLoss(model_2d, base=cross_entropy), [0, 1])
    torch.testing.assert_close(criterion(outputs, labels), cross_entropy(outputs[1], targets[1]))
    labels[..., :8] = 9
    sl.DeepSupervision(sl.ShapeLoss(model_2d, ignore_index=9))(outputs, labels).backward()
    assert not outputs[1].grad[..., :4].any()
    assert outputs[1].grad[..., 4:].all()


def test_the_state_holds_each_tensor_once():
    criterion = sl.DeepSupervision(torch.nn.CrossEntropyLoss(torch.ones(2)))
    assert list(criterion.state_dict()) == ["loss.weight"]


def test_it_compiles_to_one_graph_and_reports_a_bad_label_later(device):
    torch.compiler.reset()
    outputs, targets = pyramid(torch.randint(2, (2, 1, 8, 8), device=device))
    criterion = sl.DeepSupervision(sl.DiceCrossEntropyLoss())
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(outputs, targets[0]), criterion(outputs, targets))
    assert compiled(outputs, 7 * targets[0]).isnan()
    with pytest.raises(ValueError, match="label 7"):
        criterion.check()


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [1, math.nan], [math.inf]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights must be"):
        sl.DeepSupervision(cross_entropy, weights)


def test_outputs_that_do_not_fit_are_explained():
    outputs, targets = pyramid(torch.zeros(1, 1, 8, 8))
    criterion = sl.DeepSupervision(cross_entropy)
    with pytest.raises(ValueError, match="3 outputs, but 2 targets"):
        criterion(outputs, targets[:2])
    with pytest.raises(ValueError, match="finest output must come first"):
        criterion(outputs[::-1], targets[::-1])
    with pytest.raises(TypeError, match="list of them"):
        criterion({"out": outputs[0]}, targets)
    with pytest.raises(ValueError, match="Pass spatial_dims"):
        criterion(torch.zeros(1, 3, 2, 8, 8), torch.zeros(1, 2, 8, 8))
