import pytest
import torch

from shapeloss import Batch


def read(target, channels, ignore_index=-100):
    logits = torch.zeros(len(target), channels, target.shape[-1], device=target.device)
    return Batch(logits, target, ignore_index=ignore_index)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64, torch.float16])
def test_ignored_labels_become_invalid_background(device, dtype):
    target = read(torch.tensor([[0, 2, 255, 1]], dtype=dtype, device=device), 3, ignore_index=255)
    assert target.target.values.flatten().tolist() == [0, 2, 0, 1]
    assert target.valid.flatten().tolist() == [True, True, False, True]
    assert target.truth(((1, 2),)).flatten().tolist() == [False, True, False, True]


def test_a_class_can_be_ignored_in_labels_and_in_one_hot(device):
    labels = torch.tensor([[0, 1, 2]], device=device)
    for target in (labels, torch.eye(3, device=device)[None]):
        assert read(target, 3, ignore_index=1).valid.flatten().tolist() == [True, False, True]


def test_narrow_labels_do_not_wrap_around(device):
    target = read(torch.tensor([[0, 44]], dtype=torch.uint8, device=device), 301)
    assert not target.truth(((300,),)).any()


def test_floats_for_one_channel_are_probabilities_with_or_without_its_axis(device):
    soft = torch.tensor([[0.25, 0.75]], device=device)
    for target in (soft, soft[None]):
        assert read(target, 1).truth(((1,),)).flatten().tolist() == [0.25, 0.75]


@pytest.mark.parametrize("mixed", [0.6, 1.4, 1.8])
def test_a_fraction_between_two_labels_is_refused(mixed):
    with pytest.raises(ValueError, match=f"{mixed}, which is no label.*MixUp"):
        read(torch.tensor([[0, mixed, 2]]), 3)


def test_soft_memberships_add_up(device):
    target = read(torch.tensor([[[0.5], [0.125], [0.375]]], device=device), 3)
    assert target.truth(((1, 2),)).item() == 0.5


def test_a_target_elsewhere_or_not_a_tensor_is_refused():
    logits = torch.zeros(1, 2, 3, device="meta")
    with pytest.raises(ValueError, match="on meta but the target is on cpu"):
        Batch(logits, torch.zeros(1, 3))
    with pytest.raises(TypeError, match="list"):
        Batch(logits, [torch.zeros(1, 3)])


def test_none_is_no_ignore_index():
    with pytest.raises(TypeError, match="ignore_index"):
        read(torch.tensor([[0, 1]]), 2, ignore_index=None)
