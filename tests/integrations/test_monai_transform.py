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
