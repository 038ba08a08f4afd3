import numpy as np
import pytest

from shapeloss.synthetic.oct import oct_volume

CENTRE, EDGE = np.s_[7:10, :, 40:56], np.s_[:, :, :12]


def test_a_seed_fixes_the_patient():
    assert (oct_volume(1).image == oct_volume(1).image).all()
    assert (oct_volume(1).mask != oct_volume(2).mask).any()


@pytest.mark.parametrize("shape", [(1, 32, 32), (4, 96, 50)])
def test_any_shape_covers_six_millimetres(shape):
    image, mask, spacing = oct_volume(shape=shape)
    assert image.shape == mask.shape == shape
    assert 0 <= image.min() < image.max() <= 1
    assert np.multiply(shape, spacing)[[0, 2]] == pytest.approx([6, 6])


def test_a_healthy_layer_is_unbroken():
    assert oct_volume(severity=0).mask.any(axis=1).all()


def test_disease_thins_breaks_and_dims_the_centre_only():
    volumes = [oct_volume(seed) for seed in range(8)]

    def describe(part):
        image = np.stack([volume.image[part] for volume in volumes])
        mask = np.stack([volume.mask[part] for volume in volumes])
        thickness = mask.sum(2)
        return (thickness == 0).mean(), thickness[thickness > 0].mean(), image[mask].mean()

    (gaps, thickness, brightness), edge = describe(CENTRE), describe(EDGE)
    assert edge[0] == 0
    assert 0.1 < gaps < 0.6
    assert thickness < 0.8 * edge[1]
    assert brightness < 0.7 * edge[2]


@pytest.mark.parametrize("options", [{"shape": (64, 64)}, {"shape": (3, 8, 64)}, {"severity": 2}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        oct_volume(**options)
