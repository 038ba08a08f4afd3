"""The parts of the nnU-Net trainer that need no nnU-Net."""

import pytest
import torch
import torch.nn.functional as F
from phantoms import SPACING
from scans import scans

import shapeloss as sl
from shapeloss.integrations.nnunet.loss import StockPlusShape


class Stock(torch.nn.Module):
    weight_factors = (0.75, 0.25)

    def forward(self, outputs, targets):
        return sum(output.square().mean() for output in outputs)


def shape_terms(model, logits, labels):
    """Of one structure, from the public loss."""
    criterion = sl.ShapeLoss(model, base=False, ignore_index=9, ramp_steps=0)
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


@pytest.mark.parametrize("regions", [None, [(1,)]], ids=["labels", "regions"])
def test_an_organ_beside_the_padding_counts_as_cut(model_2d, regions):
    _, labels = scans(2, [100, 100])
    padding = torch.zeros_like(labels)
    padding[0, :, 40:] = padding[1, :, 62:] = 1
    labels, seen = labels * (1 - padding), []

    def stock(output, target):
        seen.append(target)
        return output.sum()

    loss = StockPlusShape(stock, {(1,): model_2d}, regions=regions, ignore_label=None)
    loss(torch.zeros(2, 1 if regions else 2, 64, 64), torch.cat([labels, padding], 1))
    assert loss.coverage() == {(1,): {"whole": 0.5, "absent": 0, "cut": 0.5, "misfit": 0}}
    assert torch.equal(seen[0], labels)
