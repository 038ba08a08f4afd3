import numpy as np
import pytest

from shapeloss.synthetic import kidney_shape, ultrasound_image


@pytest.fixture(params=[(40, 32), (40, 32, 32)])
def mask(request):
    return kidney_shape(0, shape=request.param).mask


def test_the_seed_fixes_the_image(mask):
    image = ultrasound_image(mask, seed=1)
    assert (image.shape, image.dtype) == (mask.shape, np.float32)
    assert np.array_equal(image, ultrasound_image(mask, seed=1))
    assert not np.array_equal(image, ultrasound_image(mask, seed=2))


def test_the_organ_is_darker_than_its_surroundings(mask):
    image = ultrasound_image(mask, shadows=0, look_alikes=0)
    assert image[mask].mean() < 0.8 * image[~mask].mean()


def test_shadows_darken_the_organ_and_look_alikes_its_surroundings(mask):
    def mean(region, **options):
        return np.mean([ultrasound_image(mask, seed=s, **options)[region] for s in range(6)])

    assert mean(mask) < 0.95 * mean(mask, shadows=0)
    assert mean(~mask, look_alikes=12) < 0.97 * mean(~mask, look_alikes=0)


def test_the_unit_of_length_does_not_matter(mask):
    spacing = np.array([1.0, 2.0, 1.5])[: mask.ndim]
    small, large = (ultrasound_image(mask, spacing=spacing * unit) for unit in (1, 1024))
    assert np.allclose(small, large)


@pytest.mark.parametrize("inside", [0, 1, 48])
def test_empty_tiny_and_full_masks_give_an_image(inside):
    image = ultrasound_image((np.arange(48) < inside).reshape(6, 8))
    assert 0 <= image.min() < image.max() <= 1


def test_a_batch_is_refused():
    with pytest.raises(ValueError, match="2D or 3D"):
        ultrasound_image(np.ones((2, 1, 8, 8, 8)))
