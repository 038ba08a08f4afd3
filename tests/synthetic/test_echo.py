import numpy as np
import pytest
from scipy import ndimage

from shapeloss.synthetic import echo_frame


@pytest.fixture(scope="module")
def frames():
    return [echo_frame(seed) for seed in range(30)]


def test_a_seed_fixes_the_frame(frames):
    for again, first, other in zip(echo_frame(0), frames[0], frames[1], strict=True):
        assert np.array_equal(again, first)
        assert not np.array_equal(again, other)


def test_each_structure_is_one_piece_and_the_ventricle_is_enclosed_above_the_valve(frames):
    for _, labels in frames:
        for label in (1, 2, 3):
            assert ndimage.label(labels == label, np.ones((3, 3)))[1] == 1
        middle = round(ndimage.center_of_mass(labels == 1)[0])
        assert labels[:middle][ndimage.binary_dilation(labels == 1)[:middle]].all()


def test_blood_is_darker_than_the_wall_but_no_threshold_finds_it(frames):
    images, labels = map(np.stack, zip(*frames, strict=True))
    assert images.dtype == np.float32
    assert 0 <= images.min() < images.max() <= 1
    blood = np.isin(labels, (1, 3))
    assert images[blood].mean() < 0.7 * images[labels == 2].mean()
    for threshold in np.linspace(0.05, 0.95, 10):
        dark = (images > 0) & (images < threshold)
        assert 2 * (dark & blood).sum() / (dark.sum() + blood.sum()) < 0.7
