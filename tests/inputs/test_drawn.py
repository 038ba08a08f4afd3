import numpy as np
import pytest
import torch

import shapeloss as sl

HELPERS = [sl.labels_from_scribbles, sl.labels_from_slices, sl.labels_from_extreme_points]


def organ():
    """An ellipsoid about (10, 12, 14), in two labels."""
    z, y, x = np.indices((21, 25, 29))
    inside = ((z - 10) / 6.5) ** 2 + ((y - 12) / 8.5) ** 2 + ((x - 14) / 10.5) ** 2 < 1
    return (inside * (1 + (x > 16))).astype(np.uint8)


@pytest.mark.parametrize(
    "slices",
    [
        [(0, 10)],
        [(1, 9), (1, 11), (1, 17)],
        [(2, 5)],
        [(0, 10), (1, 12), (2, 14)],
        [(0, 7), (2, 20)],
    ],
)
def test_slices_are_found_on_any_axes(slices):
    known = np.zeros(organ().shape, bool)
    for axis, place in slices:
        np.moveaxis(known, axis, 0)[place] = True
    expected = np.where(known, organ().astype(int), -100)
    np.testing.assert_array_equal(sl.labels_from_slices(organ() * known), expected)


def test_adjacent_slices_need_their_axis():
    drawn = np.zeros_like(organ())
    drawn[:, 11:13] = organ()[:, 11:13]
    with pytest.raises(ValueError, match="Give the axis"):
        sl.labels_from_slices(drawn)
    labels = sl.labels_from_slices(drawn, axis=-2, ignore_index=255)
    np.testing.assert_array_equal(labels[:, 11:13], organ()[:, 11:13])
    assert (np.delete(labels, [11, 12], axis=1) == 255).all()


def test_the_box_of_extreme_points_holds_the_organ_and_no_more():
    inside, drawn = np.argwhere(organ()), np.zeros_like(organ())
    drawn[tuple(inside[[*inside.argmin(0), *inside.argmax(0)]].T)] = 4
    labels = sl.labels_from_extreme_points(drawn)
    assert (labels[organ() > 0] != 0).all()
    assert (labels == 4).sum() == 6
    assert (labels != 0).sum() == 13 * 17 * 21
    assert (sl.labels_from_extreme_points(drawn, margin=1) != 0).sum() == 15 * 19 * 23


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
@pytest.mark.parametrize("degrees", [5, 14, 40])
def test_a_tilted_slice_is_refused(degrees, axis):
    z, y, _ = np.indices(organ().shape)
    drawn = organ() * (z == np.round(10 + np.tan(np.radians(degrees)) * (y - 12)))
    with pytest.raises(ValueError, match="tilted"):
        sl.labels_from_slices(drawn, axis=axis)


def test_the_wrong_axis_is_refused_and_the_tip_of_an_organ_is_not():
    z = np.indices(organ().shape)[0]
    with pytest.raises(ValueError, match="other axes"):
        sl.labels_from_slices(organ() * (z == 10), axis=1)
    tip = np.zeros_like(organ())
    tip[10], tip[11, 11:14, 5:8] = organ()[10], 1
    assert (sl.labels_from_slices(tip, axis=0)[10:12] == tip[10:12]).all()


@pytest.mark.parametrize("count", [2, 3])
def test_organs_that_share_a_label_get_a_box_each(count):
    drawn, boxes = np.zeros((30, 25, 90), int), np.zeros((30, 25, 90), bool)
    for index in range(count):
        inside = np.argwhere(organ()) + np.array([4, 0, 29]) * index
        drawn[tuple(inside[[*inside.argmin(0), *inside.argmax(0)]].T)] = 1
        boxes[tuple(map(slice, inside.min(0), inside.max(0) + 1))] = True
    np.testing.assert_array_equal(sl.labels_from_extreme_points(drawn) != 0, boxes)


def test_one_dot_bounds_nothing():
    with pytest.raises(ValueError, match="no extent"):
        sl.labels_from_extreme_points(np.pad([[1]], 3))


@pytest.mark.parametrize("helper", HELPERS)
def test_an_empty_drawing_is_unlabelled_and_not_background(helper):
    assert (helper(np.zeros((4, 5, 6), np.uint8)) == -100).all()


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("bad", [-1, 0.5, np.nan, 255])
def test_a_value_that_is_no_drawn_label_is_named(helper, bad):
    with pytest.raises(ValueError, match=f"(?i){bad}"):
        helper(np.full((3, 3, 3), bad), ignore_index=255)


def test_tensors_stay_tensors_with_their_metadata():
    data = pytest.importorskip("monai.data")
    drawn = data.MetaTensor(torch.tensor([[0, 1, 2]], dtype=torch.uint8), affine=2 * torch.eye(4))
    labels = sl.labels_from_scribbles(drawn, background=2)
    assert labels.tolist() == [[-100, 1, 0]]
    assert labels.affine[0, 0] == 2
    assert drawn.tolist() == [[0, 1, 2]]
