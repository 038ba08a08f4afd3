import nibabel as nib
import numpy as np
import pytest
import torch
from phantoms import kidney

transforms = pytest.importorskip("monai.transforms")

from monai.data import MetaTensor  # noqa: E402

from shapeloss.integrations.monai import ShapeRefined  # noqa: E402


def test_a_refined_file_is_saved_where_it_was_loaded(tmp_path, model_3d):
    # Neither the spacing nor the order of axes is the fit's, so it has to come from the affine.
    truth = kidney(3, 200, shape=(20, 56, 56), spacing=(9, 2.5, 2.5)).mask
    flawed = np.uint8(truth)
    flawed[:2, :3, :3] = 1
    affine = nib.affines.from_matvec([[0, 2.5, 0], [0, 0, -2.5], [9, 0, 0]], [11, -40, 7])
    nib.save(nib.Nifti1Image(flawed, affine), tmp_path / "a.nii.gz")
    steps = [
        transforms.LoadImaged("pred", ensure_channel_first=True),
        transforms.Lambdad("pred", lambda mask: torch.cat([3 - 6 * mask, 6 * mask - 3])),
        ShapeRefined("pred", model_3d, strength=np.inf),
        transforms.AsDiscreted("pred", argmax=True),
        transforms.SaveImaged("pred", output_dir=tmp_path, separate_folder=False, print_log=False),
    ]
    case = transforms.Compose(steps)({"pred": tmp_path / "a.nii.gz"})
    saved = nib.load(tmp_path / "a_trans.nii.gz")
    assert np.allclose(saved.affine, affine)
    assert np.sum(saved.get_fdata() != truth) < 0.15 * truth.sum()
    assert not saved.get_fdata()[:2, :3, :3].any()
    assert case["pred_refine_report"].organs == 1


def test_what_it_cannot_know_is_asked(model_2d):
    labels = torch.tensor(kidney(2, 200).mask)[None].float()
    with pytest.raises(ValueError, match="Pass spacing="):
        ShapeRefined("pred", model_2d)({"pred": MetaTensor(labels)})
    with pytest.raises(ValueError, match="decollate_batch"):
        ShapeRefined("pred", model_2d)({"pred": labels[None]})
    transform = ShapeRefined(["pred", "other"], model_2d, spacing=(2, 2.5), allow_missing_keys=True)
    assert torch.equal(transform({"pred": MetaTensor(labels)})["pred"], labels)


@pytest.mark.parametrize("logits", [False, True])
def test_each_of_several_models_refines_its_own_label(model_2d, logits):
    left, right = (torch.tensor(kidney(2, seed).mask) for seed in (200, 201))
    truth = torch.cat([1 * left, 3 * right], 1)
    truth[-2:, :2] = 2  # no model describes it
    flawed = truth.clone()
    flawed[0, 0], flawed[0, -2:] = 1, 3
    prediction = 9.0 * torch.eye(4)[flawed].movedim(-1, 0) if logits else flawed[None]
    transform = ShapeRefined("pred", {1: model_2d, (3,): model_2d})
    affine = torch.diag(torch.tensor([2, 2.5, 1, 1]))
    for given in (prediction, MetaTensor(prediction, affine=affine)):
        case = transform({"pred": given})
        assert type(case["pred"]) is type(given)
        assert torch.equal(case["pred"].argmax(0) if logits else case["pred"][0], truth)
        removed = {key: report.removed for key, report in case["pred_refine_report"].items()}
        assert removed == {1: {1: 1}, (3,): {3: 2}}


def test_models_that_cannot_go_together_are_refused(model_2d, model_3d):
    with pytest.raises(ValueError, match="leave labels out"):
        ShapeRefined("pred", {1: model_2d}, labels=2)
    for models in ({}, {1: model_2d, 2: model_3d}):
        with pytest.raises(ValueError, match="at least one model, and not mix"):
            ShapeRefined("pred", models)
