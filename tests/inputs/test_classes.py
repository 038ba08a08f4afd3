"""One rule for which labels a model describes, and one check of `instances`, in every caller."""

import numpy as np
import pytest
import torch
from phantoms import SPACING, kidney_masks

import shapeloss as sl

MASKS = kidney_masks(2, range(8))[:, 0].long()


def fit(masks, **options):
    quick = {"spacing": SPACING[2], "pose": "moments", "cells": 600, "progress": False}
    return sl.fit_shape_model(masks, **quick | options)


def sliced(labels):
    partial = torch.full_like(labels, -100)
    partial[:, 33] = labels[:, 33]
    return partial


def halved(masks):
    return masks * (1 + (torch.arange(masks.shape[-1]) > 28))


@pytest.mark.parametrize(
    ("fitted", "options", "given", "labels"),
    [
        (255 * MASKS, {}, 1, None),
        (MASKS, {}, 255, None),
        (2 * MASKS, {"structures": [2]}, 2, None),
        (2 * MASKS, {"structures": [2]}, 1, 1),
        (MASKS, {}, 7, 7),
    ],
)
def test_each_tool_takes_the_same_label_for_the_organ(fitted, options, given, labels):
    model, plain, truth = fit(fitted, **options), fit(MASKS), kidney_masks(2, [100])[:, 0].long()
    faulty = truth.clone()
    faulty[:, 2:5, 2:5] = 1
    assert torch.equal(model.refine(given * faulty, labels=labels), given * truth)
    assert model.score(given * faulty, labels=labels) == plain.score(faulty)
    completed = model.complete(sliced(given * truth), labels=labels)
    torch.testing.assert_close(completed[:, given], plain.complete(sliced(truth))[:, 1])


def test_a_model_of_a_union_leaves_a_further_label_alone():
    model, organ = fit(halved(MASKS)), halved(kidney_masks(2, [100])[:, 0].long())
    labels = organ.clone()
    labels[:, 2:12, 2:12] = 3
    assert torch.equal(model.refine(labels), labels)
    assert model.score(labels) == model.score(organ)
    logits = torch.randn(1, 4, *labels.shape[1:])
    named = sl.ShapeFeatureLoss({(1, 2): model})(logits, labels)
    assert sl.ShapeFeatureLoss(model)(logits, labels) == named > 0


def test_tools_that_write_refuse_to_guess_among_several_labels():
    model, labels = fit(MASKS), halved(kidney_masks(2, [100])[:, 0].long())
    assert model.score(labels) == model.score(labels > 0)
    for call in (lambda: model.refine(labels), lambda: model.complete(sliced(labels))):
        with pytest.raises(ValueError, match="labels 1, 2, and the model does not know"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, n: fit(MASKS, instances=n),
        lambda model, n: model.score(MASKS[0], instances=n),
        lambda model, n: model.complete(sliced(MASKS[:1]), instances=n),
        lambda model, n: sl.ShapePriorLoss(model, instances=n),
        lambda model, n: sl.PartialLabelLoss(model, instances=n),
    ],
)
def test_instances_is_a_whole_number_of_any_type(model_2d, call):
    call(model_2d, np.int64(1))
    for wrong in (0, 1.5):
        with pytest.raises(ValueError, match="instances must be a whole number from 1 up"):
            call(model_2d, wrong)
