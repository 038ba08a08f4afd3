"""The parts of the nnU-Net trainer that need no nnU-Net."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from phantoms import SPACING
from scans import scans

import shapeloss as sl
from shapeloss.integrations.nnunet import organs as organs_module
from shapeloss.integrations.nnunet.loss import StockPlusShape
from shapeloss.integrations.nnunet.organs import Organs


def label_map(*boxes):
    """From `(label, top, left, side)`, on nnU-Net's background of -1 and 0."""
    segmentation = np.zeros((60, 50), np.int8)
    segmentation[:2] = -1
    for label, top, left, side in boxes:
        segmentation[top : top + side, left : left + side] = label
    return segmentation


def collect(cases, labels=(1,), ignore_label=None):
    organs = Organs(labels, (1.0, 1.5), ignore_label)
    for name, boxes in cases.items():
        organs.add(name, label_map(*boxes))
    organs.drop_odd_sizes()
    return {name: mask.sum() for name, mask in organs.masks.items()}, organs.left_out


def test_only_whole_organs_are_kept_and_the_rest_are_counted():
    cases = {
        "plain": [(1, 10, 10, 10), (2, 30, 30, 12)],
        "a voxel from the border": [(1, 49, 1, 10)],
        "with a speck": [(1, 10, 10, 10), (1, 40, 40, 2)],
        "pair": [(1, 5, 5, 10), (1, 30, 30, 9)],
        "one of two cut": [(1, 0, 5, 10), (1, 30, 30, 9)],
        "cut at the far side": [(1, 20, 42, 10)],
        "beside ignored voxels": [(1, 10, 10, 10), (9, 20, 10, 10)],
        "far from ignored voxels": [(1, 10, 10, 10), (9, 22, 10, 10)],
        "only a speck": [(1, 10, 10, 2)],
        "only another label": [(2, 10, 10, 10)],
    }
    areas, left_out = collect(cases, ignore_label=9)
    assert areas == {
        "plain": 100,
        "a voxel from the border": 100,
        "with a speck": 100,
        "pair #1": 100,
        "pair #2": 81,
        "one of two cut #2": 81,
        "far from ignored voxels": 100,
    }
    assert left_out == {"cut": 3, "of odd size": 1, "absent": 1}


def test_a_union_of_labels_is_one_organ():
    assert collect({"a": [(1, 10, 10, 10), (2, 20, 10, 10)]}, (1, 2)) == ({"a": 200}, {})


def test_no_more_than_the_limit_are_held(monkeypatch):
    monkeypatch.setattr(organs_module, "MAX_ORGANS", 3)
    assert len(collect({name: [(1, 5, 5, 10), (1, 30, 30, 9)] for name in "abc"})[0]) == 3


class Stock(torch.nn.Module):
    weight_factors = (0.75, 0.25)

    def forward(self, outputs, targets):
        return sum(output.square().mean() for output in outputs)


def shape_terms(model, logits, labels):
    """Of one structure, from the public loss."""
    criterion = sl.ShapeLoss(model, base=lambda *_: torch.zeros(()), ignore_index=9, ramp_steps=0)
    return criterion(logits, labels)


@pytest.mark.parametrize("regions", [None, [(1, 2), (2,)]], ids=["labels", "regions"])
def test_the_loss_is_the_stock_one_plus_the_mean_of_the_shape_terms(model_2d, regions):
    _, labels = scans(2, [100, 101])
    labels[1] *= 2
    labels[..., :6, :] = 9
    whole, part = (
        torch.isin(labels, torch.tensor(members)).long().masked_fill(labels == 9, 9)
        for members in ([1, 2], [2])
    )
    logits = torch.randn(2, 2 if regions else 3, 64, 64, requires_grad=True)
    outputs = [logits, F.avg_pool2d(logits, 2)]
    if regions:
        target, odds = torch.cat([whole == 1, part == 1, labels == 9], 1), logits
    else:
        p = logits.softmax(1)
        target, odds = labels.short(), torch.stack([1 - p[:, 0], p[:, 2]], 1).logit()
    models = {(2,): model_2d, (1, 2): model_2d}
    options = {"ignore_label": 9, "ramp_steps": 0, "spacing": SPACING[2]}
    loss = StockPlusShape(Stock(), models, regions=regions, **options)

    terms = shape_terms(model_2d, odds[:, :1], whole) + shape_terms(model_2d, odds[:, 1:], part)
    got, wanted = loss(outputs, [target, None]), Stock()(outputs, None) + 0.75 * terms / 2
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    gradients = [
        torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (got, wanted)
    ]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
    with torch.no_grad():
        assert loss(outputs, [target, None]) == Stock()(outputs, None)
