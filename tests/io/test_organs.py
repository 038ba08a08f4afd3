import pickle

import nibabel as nib
import nrrd
import numpy as np
import pytest
from PIL import Image

from shapeloss.fit.selection import LeftOutWarning
from shapeloss.io import MaskFolder
from shapeloss.io.errors import FileError


def ball(centre=(10, 12, 14), radius=8):
    offsets = np.indices((21, 25, 29)).T - centre
    return np.uint8(radius > np.linalg.norm(offsets, axis=-1).T)


def save(path, labels, spacing=(1, 1, 1)):
    nib.save(nib.Nifti1Image(labels, np.diag([*spacing, 1])), path)
    return path


def flaw_of(path, **options):
    return MaskFolder(path, **options).left_out.get(path.name)


@pytest.mark.parametrize(
    ("labels", "flaw"),
    [
        (ball(), None),
        (ball()[3:18, 5:20, 7:22], None),  # cropped to its bounding box
        (ball((7, 12, 14), 7.2), None),  # grazing the edge
        (ball((3, 12, 14)), "cut by the scan's edge"),
        (ball()[..., 11:17], "cut by the scan's edge"),
        (1 - ball(), "cut by the scan's edge"),  # inverted
        (0 * ball(), "empty"),
    ],
)
def test_which_organs_count_as_whole(tmp_path, labels, flaw):
    assert flaw_of(save(tmp_path / "a.nii", labels)) == flaw


def test_a_folder_yields_its_whole_organs_and_lists_the_rest(tmp_path):
    save(tmp_path / "a.nii", ball() + ball(radius=4), (1, 2, 3))
    save(tmp_path / "b.nii", ball((3, 12, 14)))
    save(tmp_path / "c.nii", 0 * ball())
    np.save(tmp_path / "d.npy", ball())
    (tmp_path / "._a.nii").write_bytes(b"resource fork")
    masks = MaskFolder(tmp_path, spacing=0.5)
    assert masks.names == ["a.nii", "d.npy"]
    assert masks.spacings == [(1, 2, 3), (0.5, 0.5, 0.5)]
    assert masks.left_out == {"b.nii": "cut by the scan's edge", "c.nii": "empty"}
    assert masks.labels == (1, 2)
    assert np.array_equal(list(masks), [ball(), ball()])
    assert list(MaskFolder(tmp_path, spacing=0.5, keep_cut=True).left_out) == ["c.nii"]
    assert np.array_equal(list(MaskFolder(tmp_path, labels=[2])), [ball(radius=4)])


def test_what_makes_a_folder_ambiguous(tmp_path):
    save(tmp_path / "a.nii", ball())
    with pytest.raises(ValueError, match=r"holds the label 3\. Their labels: 1"):
        MaskFolder(tmp_path, labels=[1, 3])
    np.save(tmp_path / "b.npy", ball())
    with pytest.raises(ValueError, match=r"b\.npy stores no spacing, but a\.nii does"):
        MaskFolder(tmp_path)
    for name in ("c.png", "d.png"):
        Image.fromarray(ball()[10]).save(tmp_path / name)
    with pytest.raises(ValueError, match=r"c\.png is 2D, but a\.nii is 3D"):
        MaskFolder(tmp_path, spacing=1)


def test_an_ignore_label_does_not_join_the_organ_unasked(tmp_path):
    path = save(tmp_path / "a.nii", np.where(ball(radius=5), 1, 255 * ball()))
    with pytest.raises(ValueError, match=r"a\.nii holds the labels 1, 255"):
        MaskFolder(path)
    assert np.array_equal(list(MaskFolder(path, labels=[1])), [ball(radius=5)])


def test_255_alone_is_no_organ_where_other_files_use_it_for_ignoring(tmp_path):
    save(tmp_path / "a.nii", 255 * ball())
    save(tmp_path / "b.nii", ball())
    assert MaskFolder(tmp_path, labels=[1]).names == ["a.nii", "b.nii"]
    save(tmp_path / "c.nii", np.where(ball(radius=5), 1, 255 * ball()))
    assert MaskFolder(tmp_path, labels=[1]).left_out == {"a.nii": "empty"}


def test_a_crop_around_two_organs_cuts_neither(tmp_path):
    pair = np.concatenate([ball(), 2 * ball((10, 15, 17))])[3:39, 5:23, 7:25]
    path = save(tmp_path / "a.nii", pair)
    assert [flaw_of(path, labels=[label]) for label in (1, 2)] == [None, None]
    segments = {"Segment0_Name": "left", "Segment0_Layer": "0", "Segment0_LabelValue": "1"}
    nrrd.write(str(tmp_path / "a.seg.nrrd"), pair, segments)
    assert flaw_of(tmp_path / "a.seg.nrrd", segment="left") is None
    assert flaw_of(save(path, pair[6:]), labels=[1]) == "cut by the scan's edge"


def test_a_broken_file_is_named_and_costs_no_other(tmp_path):
    (tmp_path / "a.nii").write_bytes(b"half a download")
    with pytest.raises(ValueError, match=r"a\.nii: it is truncated"):
        MaskFolder(tmp_path)
    save(tmp_path / "b.nii", ball())
    with pytest.warns(UserWarning, match=r"a\.nii: it is truncated"):
        masks = MaskFolder(tmp_path)
    assert (masks.names, list(masks.left_out)) == (["b.nii"], ["a.nii"])
    assert masks.left_out["a.nii"].startswith("it is truncated")


def test_a_link_to_nowhere_costs_no_other_file(tmp_path):
    (tmp_path / "a.nii").symlink_to("absent.nii")
    save(tmp_path / "b.nii", ball())
    with pytest.warns(LeftOutWarning, match="No such file"):
        assert MaskFolder(tmp_path).names == ["b.nii"]


def test_the_error_of_a_file_survives_a_worker_process(tmp_path):
    (tmp_path / "a.nii").write_bytes(b"half a download")
    with pytest.raises(FileError) as caught:
        MaskFolder(tmp_path)
    error = caught.value
    assert pickle.loads(pickle.dumps(error)).path == tmp_path / "a.nii"
    assert str(type(error)(str(error))) == str(error)  # as a DataLoader raises it again


def test_files_unlike_the_rest_are_left_out(tmp_path):
    np.save(tmp_path / "0.npy", ball()[10])
    np.save(tmp_path / "1.npy", ball())
    save(tmp_path / "2.nii", ball(), (0.001,) * 3)
    for name in ("a.nii", "b.nii"):
        save(tmp_path / name, ball() + ball(radius=4))
    with pytest.warns(UserWarning, match=r"0\.npy: it is 2D, unlike most. So are 2 more"):
        masks = MaskFolder(tmp_path)
    assert "no spacing" in masks.left_out["1.npy"]
    assert "other units" in masks.left_out["2.nii"]
    assert [(m.labels.max(), m.name) for m in masks.label_maps()] == [(2, "a.nii"), (2, "b.nii")]
    assert masks.axes == "RAS"


def test_one_numpy_number_serves_as_the_spacing(tmp_path):
    np.save(tmp_path / "mask.npy", np.eye(3))
    assert MaskFolder(tmp_path, spacing=np.float32(0.5), keep_cut=True).spacings == [(0.5, 0.5)]
