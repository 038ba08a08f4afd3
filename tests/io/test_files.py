import numpy as np
import pytest

from shapeloss.io import list_masks, read_mask, write_mask


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(400).reshape(20, 20).repeat(4, 0).repeat(4, 1),
        np.array([[0, 1, 255]]),
        np.array([[-1, 0, 1]]),
        np.array([[True, False]]),
    ],
)
def test_instances_and_ignored_labels_are_kept(tmp_path, labels):
    np.save(tmp_path / "mask.npy", labels)
    found = read_mask(tmp_path / "mask.npy")[0]
    assert np.array_equal(found, labels)
    assert found.flags.writeable


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        ([[0, 0.4]], "fractions such as 0.4"),
        ([[0, np.nan]], "NaN"),
        ([0, 1], "2D or 3D"),
        (np.zeros((2,) * 4), "2D or 3D"),
        ([["kidney"]], "2D or 3D"),
        ([[{}]], "Python objects"),
    ],
)
def test_arrays_that_are_no_masks_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "mask.npy", array)
    with pytest.raises(ValueError, match=rf"mask\.npy: .*{cause}"):
        read_mask(tmp_path / "mask.npy")


def test_an_array_larger_than_its_file_is_refused(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**5,) * 3}
    with (tmp_path / "mask.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=r"mask\.npy: .*truncated"):
        read_mask(tmp_path / "mask.npy")


def test_missing_and_unknown_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"mask\.jpg"):
        read_mask(tmp_path / "mask.jpg")
    (tmp_path / "mask.jpg").touch()
    with pytest.raises(ValueError, match=r"mask\.jpg: .*\.png"):
        read_mask(tmp_path / "mask.jpg")


def test_a_folder_lists_only_its_masks(tmp_path):
    (tmp_path / "old.nii").mkdir()
    for name in ["._a.nii.gz", ".DS_Store", "dataset.json", "all.tar.gz", "old.nii/d.txt"]:
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="holds no masks"):
        list_masks(tmp_path)
    for name in ["old.nii/d.png", "c.seg.nrrd", "a.nii.gz", "b.PNG"]:
        (tmp_path / name).touch()
    assert [path.name for path in list_masks(tmp_path)] == ["a.nii.gz", "b.PNG", "c.seg.nrrd"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".tif", ".png", ".npy"])
def test_any_damage_that_stops_a_reader_names_the_file(tmp_path, suffix):
    path, generator, messages = tmp_path / f"mask{suffix}", np.random.default_rng(0), []
    write_mask(path, np.eye(5))
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for place in generator.integers(len(content), size=40):
        path.write_bytes(np.where(np.arange(len(content)) == place, 0, content).tobytes())
        try:
            read_mask(path)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(path.name in message for message in messages)
