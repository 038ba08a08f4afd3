import shutil
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

from shapeloss.io import read_mask, write_mask

MASK = np.random.default_rng(0).integers(0, 3, (5, 6, 7), dtype=np.uint8)
VOLUMES = [".nii", ".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"]


def geometry(image):
    return [*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()]


@pytest.mark.parametrize("suffix", VOLUMES)
@pytest.mark.parametrize(("dtype", "compressed"), [("u1", False), ("i2", True), ("f4", True)])
@pytest.mark.parametrize("slices", [5, 1])
def test_itk_finds_new_labels_in_the_old_geometry(tmp_path, suffix, dtype, compressed, slices):
    image = sitk.GetImageFromArray(MASK[:slices].astype(dtype))
    image.SetOrigin((12.5, -40, 7))
    image.SetSpacing((0.7, 1.1, 2.5))
    image.SetDirection(Rotation.random(random_state=slices).as_matrix().ravel())
    source, copy = tmp_path / f"a{suffix}", tmp_path / "out" / f"b{suffix}"
    sitk.WriteImage(image, source, compressed)
    write_mask(copy, torch.tensor(read_mask(source)[0]) + 3, like=source)
    written = sitk.ReadImage(copy)
    assert np.array_equal(sitk.GetArrayFromImage(written), MASK[:slices] + 3)
    assert written.GetPixelID() == image.GetPixelID()
    assert geometry(written) == pytest.approx(geometry(image), abs=1e-4)


@pytest.mark.parametrize("suffix", [*VOLUMES, ".mgz", ".tif", ".npy", ".png"])
@pytest.mark.parametrize("top", [2, 700])
def test_a_new_file_reads_as_it_was_written(tmp_path, suffix, top):
    labels = np.where(MASK == 2, np.int64(top), MASK)
    for mask, spacing in [(labels[0], (0.5, 2)), (labels, (0.7, 1.1, 2.5))][
        : 2 - (suffix == ".png")
    ]:
        write_mask(tmp_path / f"a{suffix}", mask, spacing=spacing)
        found = read_mask(tmp_path / f"a{suffix}")
        assert np.array_equal(found[0], mask)
        assert found[1] == (None if suffix in (".npy", ".png") else spacing)


def test_a_scan_of_scaled_integers_serves_as_the_template(tmp_path):
    scan = nib.Nifti1Image(
        np.linspace(-9, 9, MASK.size).reshape(MASK.shape), np.diag([-1, 2, 3, 1])
    )
    scan.set_data_dtype(np.uint8)
    scan.header["descrip"] = b"a scan"
    scan.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a remark"))
    nib.save(scan, tmp_path / "scan.nii")
    for labels, dtype in [(MASK, np.uint8), (np.int64(MASK) * 300, np.int32)]:
        write_mask(tmp_path / "mask.nii.gz", labels, like=tmp_path / "scan.nii")
        written = nib.load(tmp_path / "mask.nii.gz")
        assert np.array_equal(written.dataobj, labels[::-1])
        assert (written.get_data_dtype(), written.header["descrip"]) == (dtype, b"a scan")
        assert written.header.extensions[0].get_content() == b"a remark"


def test_white_stays_white(tmp_path):
    np.save(tmp_path / "a.npy", np.uint8(255) * (MASK > 0))
    write_mask(tmp_path / "b.npy", MASK == 1, like=tmp_path / "a.npy")
    assert np.array_equal(np.load(tmp_path / "b.npy"), 255 * (MASK == 1))


@pytest.mark.parametrize(
    ("name", "labels", "options", "cause"),
    [
        ("b.nii", MASK.T, {"like": "a.nii"}, r"shape \(7, 6, 5\), but a.nii reads as \(5, 6, 7\)"),
        ("b.nii", MASK / 4, {"like": "a.nii"}, "fractions"),
        ("b.nii", MASK[None], {}, "batch and channel"),
        ("b.nii", MASK, {"like": "a.nii", "spacing": (1, 1, 1)}, "without like"),
        ("b.nrrd", MASK, {"like": "a.nii"}, "must end in .nii"),
        ("b.png", MASK, {}, "2D"),
        ("b.png", MASK[0] - 1.0, {}, "from 0 to 65,535"),
        ("b.jpg", MASK[0], {}, "ends in none of"),
    ],
)
def test_a_failure_leaves_the_older_file(tmp_path, monkeypatch, name, labels, options, cause):
    monkeypatch.chdir(tmp_path)
    write_mask("a.nii", MASK)
    (tmp_path / name).write_text("older")
    with pytest.raises(ValueError, match=f"Cannot write {name}: .*{cause}"):
        write_mask(name, labels, **options)
    assert (tmp_path / name).read_text() == "older"


@pytest.mark.parametrize("suffix", [".hdr", ".nhdr", ".mhd"])
@pytest.mark.parametrize("stem", ["é 肝", "LOCAL", "list", "a[1].b"])
def test_two_files_under_an_unusual_name(tmp_path, stem, suffix):
    path = tmp_path / (stem + suffix)
    write_mask(path, 0 * MASK)
    write_mask(path, MASK, like=path)
    assert np.array_equal(read_mask(path)[0], MASK)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, MASK)


@pytest.mark.parametrize("name", ["A.HDR", "A.IMG", "A.NHDR", "A.MHD"])
def test_two_files_in_capitals(tmp_path, name):
    write_mask(tmp_path / name, 0 * MASK)
    write_mask(tmp_path / name, MASK, like=tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name)[0], MASK)


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
@pytest.mark.parametrize("stem", ["50%", "a%d", "a%s", "LIST", "LISTER", " a", "=a"])
def test_a_name_that_its_header_would_misread_is_refused(tmp_path, stem, suffix):
    with pytest.raises(ValueError, match="Choose another name"):
        write_mask(tmp_path / (stem + suffix), MASK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stem", ["LIST", "50%"])
def test_a_data_file_that_itk_would_misread_is_refused(tmp_path, stem):
    write_mask(path := tmp_path / "a.mhd", MASK)
    (tmp_path / "a.zraw").rename(tmp_path / f"{stem}.zraw")
    path.write_text(path.read_text().replace("a.zraw", f"{stem}.zraw"))
    with pytest.raises(ValueError, match="Rename that file"):
        read_mask(path)


@pytest.mark.parametrize("copied", [False, True])
def test_the_data_of_another_header_is_kept(tmp_path, copied):
    write_mask(tmp_path / "b.mhd", MASK)
    (shutil.copy if copied else shutil.move)(tmp_path / "b.mhd", tmp_path / "a.mhd")
    with pytest.raises(ValueError, match=r"b\.zraw, which belongs to another file"):
        write_mask(tmp_path / "b.mhd", 0 * MASK, like=tmp_path / "a.mhd" if copied else None)
    assert np.array_equal(read_mask(tmp_path / "a.mhd")[0], MASK)


def test_neither_of_two_files_is_replaced_if_the_disk_fills(tmp_path, monkeypatch):
    write_mask(tmp_path / "a.mhd", MASK)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr("os.fsync", Mock(side_effect=[None, OSError("No space left")]))
    with pytest.raises(ValueError, match=r"a\.mhd: No space left"):
        write_mask(tmp_path / "a.mhd", 0 * MASK)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
