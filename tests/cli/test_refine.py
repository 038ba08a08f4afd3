from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from phantoms import kidney
from PIL import Image

from shapeloss.cli import main


def save(path, labels, code="RAS"):
    image = sitk.GetImageFromArray(labels.T.astype(np.int16))
    image.SetSpacing((2, 2, 3))
    image.SetOrigin((5, -70, 31))
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, code), path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_each_file_comes_back_mended_in_its_own_form(shapeloss, egg_model, egg):
    truth = egg(50)
    truth[-3:, -3:, -3:] = 7  # another organ
    flawed = truth.copy()
    flawed[:2, :2, :2] = 2
    forms = {"a/seg.nii.gz": "LPS", "b/seg.nrrd": "IPL", "c/seg.mha": "SAR"}
    for name, code in forms.items():
        save(f"predictions/{name}", truth if code == "SAR" else flawed, code)
        save(f"expected/{name}", truth, code)
    Path("predictions/d").mkdir()
    Path("predictions/d/seg.nii").write_text("half a download")

    out = shapeloss("refine", egg_model, "predictions", "-o", "refined", skips=1)
    assert "a/seg.nii.gz: 1 organ; label 2 +0 -8 voxels" in out
    assert "c/seg.mha: 1 organ; unchanged" in out
    assert "Wrote 3 files to refined, 2 with changes" in out
    assert "d/seg.nii: it is truncated" in out
    for name in forms:
        assert sitk.Hash(ours := sitk.ReadImage(f"refined/{name}")) == sitk.Hash(
            theirs := sitk.ReadImage(f"expected/{name}")
        )
        assert ours.IsSameImageGeometryAs(theirs)
    assert nib.load("refined/a/seg.nii.gz").header == nib.load("predictions/a/seg.nii.gz").header


@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535)])
def test_a_white_mask_stays_white(shapeloss, model_2d, white):
    model_2d.save("model.safetensors")
    truth = white * kidney(2, 200).mask
    flawed = truth.copy()
    flawed[:2, :2] = white
    Image.fromarray(flawed).save("a.png")
    shapeloss("refine", "model.safetensors", "a.png", "-o", "out")
    assert np.array_equal(Image.open("out/a.png"), truth)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "predictions", "--overwrite"], "one of the inputs"),
        (["-o", "link", "--overwrite"], "one of the inputs"),
        (["-o", "new/../predictions"], "one of the inputs"),
        (["-o", "new/../link", "--overwrite"], "one of the inputs"),
        (["-o", "labels"], "--overwrite"),
        (["-o", "new/../labels"], "--overwrite"),
        (["-o", "labels/a.nii"], "Name a folder"),
        (["-o", "new", "--labels", 1], "2 entries"),
    ],
)
def test_no_file_is_lost(shapeloss, egg_model, egg, options, cause):
    save("predictions/a.nii", egg(50))
    save("labels/a.nii", egg(51))
    Path("link").symlink_to("predictions")
    before = contents()
    assert cause in shapeloss("refine", egg_model, "predictions", *options, fails=True)
    assert contents() == before


def test_an_array_in_an_unknown_order_needs_its_spacing(shapeloss, egg_model, egg):
    np.save("a.npy", egg(50).T)
    command = ("refine", egg_model, "a.npy", "-o", "b.npy", "--overwrite")
    Path("b.npy").write_text("older")
    assert "order of its own axes" in shapeloss(*command, fails=True)
    shapeloss(*command, "--spacing", "3x2x2")
    assert np.array_equal(np.load("b.npy"), egg(50).T)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("a.hdr", ["-o", "a.img", "--overwrite"], "one of the inputs"),
        ("a.mhd", ["-o", "b.mhd"], "b.raw exists"),
    ],
)
def test_the_second_file_of_a_pair_is_not_lost(shapeloss, egg_model, egg, source, options, cause):
    save(source, egg(50))
    save("b.nhdr", egg(51))
    before = contents()
    assert cause in shapeloss("refine", egg_model, source, *options, fails=True)
    assert contents() == before


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("a.nhdr", "out/b1.raw"),
        ("a.mhd", "out/b1.raw"),
        ("a.mhd", "LIST 3D\nout/b1.raw"),
        ("a.mhd", "out/b%d.raw 1 1 1"),
    ],
)
def test_the_data_that_an_input_names_is_not_lost(shapeloss, egg_model, egg, source, named):
    output = Path("out/b1").with_suffix(Path(source).suffix)
    save(output, egg(50))
    Path(source).write_text(output.read_text().replace("b1.raw", named))
    before = contents()
    error = shapeloss("refine", egg_model, source, "-o", output, "--overwrite", fails=True)
    assert "b1.raw is one of the inputs" in error
    assert contents() == before


@pytest.mark.parametrize("kept", [None, 0.5])
def test_a_write_that_fails_costs_one_file(egg_model, egg, tmp_path, monkeypatch, capsys, kept):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.mha", "in/b.nii"):
        save(name, egg(50))
    content = Path("in/a.mha").read_bytes()

    def fill_the_disk(image, path, compressed):
        if kept is None:
            raise RuntimeError("ITK ERROR: File cannot be written\nReason: No space left on device")
        Path(path).write_bytes(content[: int(kept * len(content))])

    monkeypatch.setattr(sitk, "WriteImage", fill_the_disk)
    assert main(["refine", str(egg_model), "in", "-o", "out"]) == 1
    assert f"Cannot write {Path('out/a.mha')}" in capsys.readouterr().err
    assert [path.name for path in Path("out").iterdir()] == ["b.nii"]
