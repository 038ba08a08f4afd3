"""The parts of the nnU-Net trainers that need no nnU-Net."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from phantoms import SPACING
from safetensors.torch import load_file
from scans import scans

import shapeloss as sl
from shapeloss.integrations.nnunet import models
from shapeloss.integrations.nnunet.census import Census, Sight
from shapeloss.integrations.nnunet.checkpoint import count_models, save_with
from shapeloss.integrations.nnunet.labels import Labelling
from shapeloss.integrations.nnunet.loss import SupervisedShapeLoss
from shapeloss.integrations.nnunet.network import TwoHeadedUNet

GOLDEN = Path(__file__).parents[1] / "golden"
QUICK_FIT = {"pose": "moments", "cells": 400, "progress": False}
IGNORE = 9


@pytest.mark.parametrize("regions", [(), ((1,),)], ids=["labels", "regions"])
@pytest.mark.parametrize("heads", [1, 2])
def test_padding_cuts_an_organ_but_is_background_to_the_base(model_2d, regions, heads):
    _, labels = scans(2, [100, 100])
    padding = torch.zeros_like(labels)
    padding[0, :, 40:] = padding[1, :, 62:] = 1
    labels, labelling = labels * (1 - padding), Labelling((1,), regions)
    logits = torch.randn(2, 1 if regions else 2, 64, 64)
    output = logits if heads == 1 else sl.TwoHeadedOutput(logits, torch.randn(2, 1, 64, 64))
    shape = sl.ShapeLoss(model_2d, **labelling.options)
    SupervisedShapeLoss(shape, [1], labelling)(output, torch.cat([labels, padding], 1))
    assert shape.coverage() == {"whole": 0.5, "absent": 0, "cut": 0.5, "misfit": 0}
    torch.testing.assert_close(shape.terms["base"], sl.DiceCrossEntropyLoss()(logits, labels))


def blocks(seed):
    """Label 1 is a pair, 2 is long, 3 and 4 are cut, 5 is partly labelled, and 6 is in half."""
    labels, grow = np.zeros((64, 64), np.int8), np.random.default_rng(seed).integers(4, size=2)
    labels[3 : 9 + grow[0], 3 : 9 + grow[1]] = labels[3 : 9 + grow[1], 50 : 56 + grow[0]] = 1
    labels[16 : 22 + grow[0], 4 : 40 + grow[1]] = 2
    labels[26:34, :8], labels[26:34, 20:28], labels[26:34, 28] = 3, 4, -1
    labels[40:48, 4:12], labels[40:48, 12] = 5, IGNORE
    labels[52 : 58 + grow[0], 4 : 10 + grow[1]] = 6 * (seed % 2)
    labels[52 : 58 + grow[1], 30 : 36 + grow[0]] = 7
    return labels


def cases(count):
    return ((str(seed), blocks(seed)) for seed in range(count))


def census(**options):
    return Census((16, 16), SPACING[2], IGNORE, **options)


@pytest.mark.parametrize(("keep_cut", "cut"), [(False, Sight.CUT), (True, Sight.WHOLE)])
def test_the_census_tells_how_each_structure_shows(keep_cut, cut):
    found, structures = census(keep_cut=keep_cut), [(1,), (2,), (3,), (4,), (5,), (6,), (6, 7)]
    found.read(cases(1), structures)
    wanted = [Sight.WHOLE, Sight.LARGE, cut, cut, Sight.PARTLY, Sight.ABSENT, Sight.WHOLE]
    assert [found.sights[labels] for labels in structures] == [{sight: 1} for sight in wanted]
    assert "larger than a patch in 1. Use 3d_lowres" in found.describe((2,))


def test_the_census_keeps_far_less_than_the_organs_voxels():
    labels = np.zeros((100, 100, 100), np.int16)
    labels[10:90, 10:90, 10:90] = 1
    found = Census((128,) * 3, (1, 1, 1), None)
    found.read([("warm", labels)], [(1,)])
    tracemalloc.start()
    found.read([("case", labels)] * 4, [(1,)])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < labels.nbytes / 10
    assert [np.array_equal(one.labels, labels) for one in found.examples((1,))] == [True] * 5


def test_the_structures_that_are_most_often_whole_are_fitted_on_all_cases(tmp_path):
    structures = [(label,) for label in range(1, 8)]
    reasons = models.fit_models(tmp_path, cases(60), structures, census(), 2, QUICK_FIT)
    fitted = models.load_models(tmp_path, structures)
    assert list(fitted) == [(1,), (7,)]
    assert "max_models is 2" in reasons[6,]

    options = {"structures": [7], "spacing": SPACING[2], **QUICK_FIT}
    direct = sl.fit_shape_model([labels for _, labels in cases(60)], **options)
    torch.testing.assert_close(fitted[7,].state_dict(), direct.state_dict())
    np.testing.assert_allclose(fitted[7,].summary.translations, direct.summary.translations)


def test_the_ranks_share_the_fits(tmp_path, monkeypatch):
    structures = [(1,), (2,), (7,)]
    monkeypatch.setattr(models.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(models.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(models.dist, "barrier", lambda: None)
    for rank, wanted in [(1, [(2,)]), (0, structures)]:
        monkeypatch.setattr(models.dist, "get_rank", lambda rank=rank: rank)
        models.fit_models(tmp_path, cases(6), structures, census(), None, QUICK_FIT)
        assert list(models.load_models(tmp_path, structures)) == wanted


@pytest.mark.parametrize(("version", "name"), [(1, "nnunet:"), (2, "several:")])
def test_an_older_checkpoint_keeps_its_models_and_loses_its_weight_decay(version, name, tmp_path):
    model = sl.ShapeModel.load(GOLDEN / "model_format_1.safetensors")
    criterion = sl.ShapeLoss({2: model, (1, 2): model}, calibration="learnable")
    groups = [{"params": [torch.zeros(1)]}, {"params": criterion.parameters()}]
    optimizer = torch.optim.SGD(groups, weight_decay=3e-5)
    stored = load_file(GOLDEN / f"losses_format_{version}.safetensors").items()
    own = {key.removeprefix(name): value for key, value in stored if key.startswith(name)}
    state = optimizer.state_dict() | {"shape_loss": own}
    torch.save({"optimizer_state": state}, tmp_path / "checkpoint.pth")
    assert count_models(str(tmp_path / "checkpoint.pth")) == 2

    save_with(optimizer, criterion)
    optimizer.load_state_dict(state)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [3e-5, 0]


def test_a_network_without_nnunets_decoder_gets_no_second_head(model_2d):
    with pytest.raises(ValueError, match=r"Conv2d lacks\. Use one of nnU-Net's U-Nets"):
        TwoHeadedUNet(torch.nn.Conv2d(1, 2, 1), model_2d)
