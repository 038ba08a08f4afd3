"""The trainers' loss, against nnU-Net's own."""

import pytest
import torch
import torch.nn.functional as F
from phantoms import SPACING
from scans import scans

import shapeloss as sl
from shapeloss.integrations.nnunet.labels import Labelling
from shapeloss.integrations.nnunet.loss import SupervisedShapeLoss

pytestmark = pytest.mark.torchvision

REGIONS, IGNORE, WEIGHTS = ((1, 2), (2,)), 3, (2 / 3, 1 / 3, 0)
LABELLINGS = {
    "labels": Labelling((1, 2)),
    "labels, ignore": Labelling((1, 2), (), IGNORE),
    "regions": Labelling((1, 2), REGIONS),
    "regions, ignore": Labelling((1, 2), REGIONS, IGNORE),
    "one region, ignore": Labelling((1, 2), REGIONS[:1], IGNORE),
}


@pytest.fixture(params=LABELLINGS.values(), ids=LABELLINGS)
def labelling(request):
    pytest.importorskip("nnunetv2")
    return request.param


def ours(labelling, *, batch_dice=False, ddp=False):
    from shapeloss.integrations.nnunet.dice import StockDiceCrossEntropy

    options = {"batch_dice": batch_dice, "ddp": ddp, **labelling.options}
    return StockDiceCrossEntropy(has_ignore_label=labelling.ignore_label is not None, **options)


def theirs(labelling, *, batch_dice=False, ddp=False):
    """As nnUNetTrainer._build_loss has it."""
    from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
    from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss as Dice

    dice = {"batch_dice": batch_dice, "do_bg": bool(labelling.regions), "smooth": 1e-5, "ddp": ddp}
    ignore = labelling.ignore_label
    if labelling.regions:
        return DC_and_BCE_loss({}, dice, use_ignore_label=ignore is not None, dice_class=Dice)
    return DC_and_CE_loss(dice, {}, ignore_label=ignore, dice_class=Dice)


def batch(labelling, seed=100, size=64):
    """Logits, and nnU-Net's target. A class is absent from two samples, one of them all ignored."""
    labels = scans(2, range(seed, seed + 3))[1].short()
    labels[0, :, 32:] *= 2
    if labelling.ignore_label:
        labels[0, :, :4] = labels[2] = IGNORE
    labels = labels[..., :: 64 // size, :: 64 // size]
    if labelling.regions:
        channels = [*labelling.regions, *[(IGNORE,)] * bool(labelling.ignore_label)]
        labels = torch.cat([torch.isin(labels, torch.tensor(own)) for own in channels], 1)
    logits = 3 * torch.randn(3, len(labelling.regions) or 3, size, size)
    return logits.requires_grad_(), labels


def assert_same(found, wanted, logits):
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
    first, second = (torch.autograd.grad(v, logits, retain_graph=True) for v in (found, wanted))
    for own, other in zip(first, second, strict=True):
        assert (own - other).norm() <= 1e-4 * other.norm()


@pytest.mark.parametrize("batch_dice", [False, True], ids=["sample Dice", "batch Dice"])
def test_the_value_and_the_gradient_are_nnunets(labelling, batch_dice):
    base, stock = (make(labelling, batch_dice=batch_dice) for make in (ours, theirs))
    logits, target = batch(labelling)
    for rows in (slice(None), slice(2), slice(2, 3)):
        found = base(logits[rows], labelling.read(target[rows]))
        assert_same(found, stock(logits[rows], target[rows]), logits)


def test_batch_dice_covers_the_other_ranks_as_nnunets_does(labelling, monkeypatch):
    def on_second_rank(loss, mine, others):
        """The first rank's call runs first, and what it gathers is handed to the second's."""
        sent, name = [], "nnunetv2.utilities.ddp_allgather.AllGatherGrad.apply"
        monkeypatch.setattr(name, lambda own: sent.append(own) or own[None])
        loss(*others)
        monkeypatch.setattr(name, lambda own: torch.stack([sent.pop(0), own]))
        return loss(*mine)

    batches = batch(labelling), batch(labelling, seed=110)
    base, stock = (make(labelling, batch_dice=True, ddp=True) for make in (ours, theirs))
    found = on_second_rank(base, *[(x, labelling.read(y)) for x, y in batches])
    assert_same(found, on_second_rank(stock, *batches), [logits for logits, _ in batches])


def test_the_depths_add_up_with_one_pass_each(labelling, model_2d):
    options = {"ramp_steps": 0, "spacing": SPACING[2], **labelling.options}
    models = {labelling.classes((1, 2)): model_2d}
    shape = sl.ShapeLoss(models, base=ours(labelling), **options)
    loss = SupervisedShapeLoss(shape, WEIGHTS, labelling)
    outputs, targets = zip(*(batch(labelling, size=size) for size in (64, 32, 16)), strict=True)
    padded = F.pad(targets[0], (0, 0, 0, 0, 0, 1))  # a channel for the padding
    with torch.profiler.profile() as profile:
        found = loss(outputs, [padded, *targets[1:]])
    assert [event.name for event in profile.events()].count("shapeloss::voxel_sums") == 2
    assert shape.terms_by_group["modes"] > 0

    stock = sum(map(lambda w, x, y: w * theirs(labelling)(x, y), WEIGHTS, outputs, targets))
    terms = sl.ShapeLoss(models, base=False, **options)(outputs[0], labelling.read(targets[0]))
    assert_same(found, stock + WEIGHTS[0] * terms, outputs[:2])
    with torch.no_grad():
        torch.testing.assert_close(loss(outputs, list(targets)), stock)
