import pytest

from shapeloss.io import list_masks
from shapeloss.io.cases import Cases


def lay_out(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("files", "pattern", "expected"),
    [
        ("a.1.nii.gz b.seg.nrrd old/c.png", None, {"a.1.nii.gz": "a.1", "b.seg.nrrd": "b"}),
        ("a.hdr a.img b.mhd b.raw", None, {"a.hdr": "a", "b.mhd": "b"}),
        ("a/m.nii b/m.nii .git/m.nii notes.txt", None, {"a/m.nii": "a", "b/m.nii": "b"}),
        ("a/scan.nii a/seg.nii", "seg*", {"a/seg.nii": "a"}),
        ("a.png a_gt.png", "*_gt.png", {"a_gt.png": "a"}),
        ("a.png a_gt.png", "*_gt*", {"a_gt.png": "a"}),
        (
            "p/p_1.nii p/p_1_gt.nii p/p_2_gt.nii",
            "*_gt.*",
            {"p/p_1_gt.nii": "p_1", "p/p_2_gt.nii": "p_2"},
        ),
        ("a/left.nii a/right.nii", "*", {"a/left.nii": "a/left", "a/right.nii": "a/right"}),
        (
            "s1/anat/s1_T1.nii s1/anat/s1_dseg.nii",
            "*/anat/*_dseg.nii",
            {"s1/anat/s1_dseg.nii": "s1"},
        ),
    ],
)
def test_layouts_and_the_cases_that_they_show(tmp_path, files, pattern, expected):
    lay_out(tmp_path, files)
    assert Cases(tmp_path, pattern=pattern).identities() == expected
    assert list_masks(tmp_path, pattern) == [tmp_path / name for name in expected]


def test_one_file_is_a_data_set(tmp_path):
    lay_out(tmp_path, "a.png b.png")
    assert Cases(tmp_path / "a.png").paths == {"a.png": tmp_path / "a.png"}


def test_scans_and_labels_are_never_mixed_unasked(tmp_path):
    lay_out(tmp_path, "a/imaging.nii a/segmentation.nii")
    with pytest.raises(ValueError, match=r"imaging\.nii and segmentation\.nii.* pattern"):
        list_masks(tmp_path)
    with pytest.raises(ValueError, match=r"matches 'label\*'"):
        list_masks(tmp_path, "label*")
