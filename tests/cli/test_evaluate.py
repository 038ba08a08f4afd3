import csv
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

EVALUATE = ("evaluate", "predictions", "labels", "--csv", "scores.csv")
TRUTH = np.zeros((12, 10, 8), np.uint8)
TRUTH[2:6, 2:6, 2:6], TRUTH[8:10, 2:4, 2:4] = 1, 2


def save(path, labels, spacing=(3, 1, 1), origin=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if Path(path).suffix == ".npy":
        np.save(path, labels)
    else:
        nib.save(nib.Nifti1Image(labels, nib.affines.from_matvec(np.diag(spacing), origin)), path)


def read_rows():
    with Path("scores.csv").open(encoding="utf-8-sig", newline="") as file:
        return {(row.pop("case"), row.pop("label")): row for row in csv.DictReader(file)}


def summary(out, label):
    (line,) = [line for line in out.splitlines() if line.startswith(f"{label} ")]
    return list(map(float, line.split()[1:]))


def test_scores_by_case_and_label_and_a_missed_organ_in_the_mean(shapeloss):
    for case in "ab":
        save(f"labels/{case}/segmentation.nii.gz", TRUTH)
        save(f"labels/{case}/imaging.nii.gz", np.random.default_rng(0).normal(size=TRUTH.shape))
    flawed = np.roll(TRUTH == 1, 1, 0).astype(np.uint8)
    flawed[0, 0, 0] = 3
    save("predictions/b.nii", flawed)
    # The same voxels, in another format and orientation.
    image = sitk.DICOMOrient(sitk.ReadImage("labels/a/segmentation.nii.gz"), "IPL")
    sitk.WriteImage(image, "predictions/a.mha")

    out = shapeloss(*EVALUATE, "--pattern", "seg*")
    rows = read_rows()
    assert {key: (float(row["dice"]), row["hd95"], row["note"]) for key, row in rows.items()} == {
        ("a", "1"): (100, "0.0", ""),
        ("a", "2"): (100, "0.0", ""),
        ("b", "1"): (75, "3.0", ""),
        ("b", "2"): (0, "", "missed"),
        ("b", "3"): (0, "", "invented"),
    }
    assert summary(out, 1)[:3] == [2, 87.5, 1.5]
    assert summary(out, 2) == [2, 50, 0, 0, 50, 1, 0, 1]
    assert summary(out, "all")[0] == pytest.approx((87.5 + 50 + 0) / 3, abs=0.01)


def test_no_case_drops_out_in_silence(shapeloss):
    for case in ["good", "broken", "unpredicted", "twice", "cropped", "finer", "moved"]:
        save(f"labels/{case}.nii", TRUTH)
    for name in ["good.nii", "unlabelled.nii", "twice.nii", "twice.npy"]:
        save(f"predictions/{name}", TRUTH)
    save("predictions/cropped.nii", TRUTH[1:])
    save("predictions/finer.nii", TRUTH, (1, 1, 1))
    save("predictions/moved.nii", TRUTH, origin=9)
    Path("predictions/broken.nii").write_text("half a download")
    causes = {
        "broken": "truncated",
        "cropped": "differ in shape",
        "finer": "differ in spacing",
        "moved": "differ in position",
        "twice": "2 predictions",
        "unlabelled": "no label file",
        "unpredicted": "no prediction",
    }
    out = shapeloss(*EVALUATE, skips=7)
    assert "Scored 1 of 8 cases" in out
    rows = read_rows()
    assert rows["good", "1"]["dice"] == "100.0"
    for case, cause in causes.items():
        assert cause in rows[case, ""]["note"]
        assert case in rows[case, ""]["note"]
        assert rows[case, ""]["note"] in out


def test_the_labels_of_other_folds_take_one_line(shapeloss):
    for case in range(30):
        save(f"labels/{case}.npy", TRUTH)
    save("predictions/7.npy", TRUTH)
    assert shapeloss(*EVALUATE, skips=1).count("29 cases have no prediction") == 1
    assert len({case for case, _ in read_rows()}) == 30


def test_255_is_white_or_has_to_be_explained(shapeloss):
    save("predictions/a.npy", TRUTH > 0)
    save("labels/a.npy", 255 * (TRUTH > 0))
    assert summary(shapeloss(*EVALUATE), 1)[1] == 100
    save("labels/a.npy", np.where(TRUTH == 2, 255, TRUTH))
    assert "--ignore" in shapeloss(*EVALUATE, fails=True)
    assert summary(shapeloss(*EVALUATE, "--ignore", 255), 1)[1] == 100


def test_two_files_need_no_common_name(shapeloss):
    save("ours.npy", np.where(np.indices(TRUTH.shape).sum(0) == 0, 1, TRUTH))
    save("theirs.npy", TRUTH)
    out = shapeloss("evaluate", "ours.npy", "theirs.npy", "--labels", 1)
    assert "2 pieces for 1" in out
    assert "in voxels" in out
    assert "both the prediction and" in shapeloss("evaluate", "ours.npy", "ours.npy", fails=True)


def test_folders_that_do_not_belong_together(shapeloss):
    save("predictions/a.npy", TRUTH)
    save("labels/a_gt.npy", TRUTH)
    assert "a.npy and a_gt.npy" in shapeloss(*EVALUATE, fails=True)
    assert "Scored 1 of 1" in shapeloss(*EVALUATE, "--pattern", "*_gt.npy")
    save("predictions/b.nii", TRUTH)
    save("labels/b_gt.nii", TRUTH)
    assert "Give --spacing" in shapeloss(*EVALUATE, "--pattern", "*_gt.*", fails=True)


@pytest.mark.parametrize("name", ["a.npy", "a.nrrd"])
def test_an_array_without_a_geometry_is_not_taken_to_lie_as_the_labels_do(shapeloss, name):
    save("labels/a.nii", TRUTH, (-3, 1, 1))
    (np.save if name == "a.npy" else nrrd.write)(name, TRUTH)
    assert "only one says how it lies" in shapeloss("evaluate", name, "labels", fails=True)


def test_segments_that_were_drawn_in_another_order_are_not_mixed_up(shapeloss):
    for file, (liver, cyst) in {"a.seg.nrrd": (1, 2), "b.seg.nrrd": (2, 1)}.items():
        header = {}
        for index, (name, label) in enumerate({"liver": liver, "cyst": cyst}.items()):
            fields = {"Name": name, "Layer": "0", "LabelValue": str(label)}
            header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
        nrrd.write(file, np.uint8([0, liver, cyst])[TRUTH], header)
    command = ("evaluate", "a.seg.nrrd", "b.seg.nrrd")
    assert "segment 'liver' different labels" in shapeloss(*command, fails=True)
    assert summary(shapeloss(*command, "--segment", "liver"), 1)[1] == 100


def test_truth_on_every_fifth_slice(shapeloss):
    prediction, truth = np.zeros((2, 30, 30, 11), np.uint8)
    prediction[2:28, 2:28, 1:-1] = truth[8:22, 8:22, 1:-1] = 1
    truth[..., np.arange(11) != 5] = 255
    truth[..., [0, 10]] = 0
    save("predictions/a.nii", prediction, (1, 1, 5))
    save("labels/a.nii", truth, (1, 1, 5))
    shapeloss(*EVALUATE, "--ignore", 255)
    row = read_rows()["a", "1"]
    assert float(row["surface_dice"]) == 0
    assert 6 <= float(row["mean_distance"]) < float(row["hd95"]) <= np.hypot(6, 6)
