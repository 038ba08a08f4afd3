import math

import pytest
import torch
from phantoms import SPACING, dice, hearts

from benchmarks.anatomy.data import Case
from benchmarks.anatomy.faults import auroc
from benchmarks.anatomy.forms import FORMS, Forms
from benchmarks.anatomy.harm import survival


def heart(dims):
    return Case("a", hearts(dims, [100])[0, 0].byte(), SPACING[dims])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [2, 15])
def test_every_form_is_a_correct_prediction(dims, form, size):
    case = heart(dims)
    assert torch.equal(FORMS[form](Forms(case, 4, size, seed=0)).argmax(0), case.labels.long())


@pytest.mark.parametrize("form", [name for name in FORMS if name != "Even"])
def test_every_other_form_has_far_weaker_voxels_than_its_surest(form):
    given = torch.stack([FORMS[form](Forms(heart(2), 4, 6, seed)) for seed in range(4)])
    best, second = (given.log() if given.min() >= 0 else given).topk(2, 1).values.unbind(1)
    lowest, highest = (best - second).flatten(1).aminmax(dim=1)
    assert (lowest < 0.4 * highest).any()


def test_harm_shows_as_the_dice_of_the_worst_label(heart_model):
    case = heart(2)
    logits = Forms(case, 4, 6, seed=0).even()
    replaced = heart_model.refine(logits, strength=math.inf).argmax(0)
    worst = min(dice((replaced == k)[None], (case.labels == k)[None]).item() for k in (1, 2, 3))
    assert worst < 0.99
    found = survival([heart_model], case, logits, {"strength": math.inf})
    assert found == pytest.approx(100 * worst)


def test_the_auroc_counts_the_pairs_in_the_right_order():
    assert auroc([1, 3], [2, 3, 4]) == pytest.approx(4.5 / 6)
