import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageSequence

from shapeloss.io import read_mask, write_mask

STACK = np.random.default_rng(0).integers(0, 3, (10, 9, 13), dtype=np.uint8)


def read_with_pillow(path):
    with Image.open(path) as picture:
        return np.stack([np.asarray(page) for page in ImageSequence.Iterator(picture)])


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i4", "u8", "f4", "f8"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw"},
        {"compression": "zlib", "tile": (16, 16), "bigtiff": True},
        {"photometric": "miniswhite"},
    ],
)
def test_what_tifffile_writes_reads_as_it_was_given(tmp_path, dtype, options):
    for array in (STACK.astype(dtype), STACK[0].astype(dtype)):
        tifffile.imwrite(tmp_path / "a.tif", array, **options)
        assert np.array_equal(read_mask(tmp_path / "a.tif")[0], array)
        write_mask(tmp_path / "b.tif", array[::-1], like=tmp_path / "a.tif")
        copy = tifffile.imread(tmp_path / "b.tif")
        assert np.array_equal(copy, array[::-1])
        assert copy.dtype == array.dtype


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("slices", "options"), [(3, {}), (4, {}), (10, {"imagej": True}), (10, {"ome": True})]
)
def test_slices_that_tifffile_took_for_colours_or_channels(tmp_path, slices, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK[:slices], **options)
    assert np.array_equal(read_mask(tmp_path / "a.tif")[0], STACK[:slices])
    write_mask(tmp_path / "b.tif", 2 - STACK[:slices], like=tmp_path / "a.tif")
    assert np.array_equal(tifffile.imread(tmp_path / "b.tif"), 2 - STACK[:slices])


def test_stacks_from_other_writers(tmp_path):
    for page in STACK:
        tifffile.imwrite(tmp_path / "appended.tif", page, append=True)
    sitk.WriteImage(sitk.GetImageFromArray(STACK), tmp_path / "itk.tif", True)
    for name in ("appended.tif", "itk.tif"):
        assert np.array_equal(read_mask(tmp_path / name)[0], STACK)
        write_mask(tmp_path / "copy.tif", 2 - STACK, like=tmp_path / name)
        assert np.array_equal(read_with_pillow(tmp_path / "copy.tif"), 2 - STACK)


@pytest.mark.parametrize("unit", ["micron", "microns", "um", r"\u00B5m"])
def test_imagej_s_calibration_is_read_and_kept(tmp_path, unit):
    metadata = {"axes": "ZYX", "unit": unit, "spacing": 3000}
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, imagej=True, resolution=(1 / 500, 1 / 250), metadata=metadata)
    write_mask(tmp_path / "b.tif", 2 - STACK, like=path)
    assert read_mask(path)[1] == read_mask(tmp_path / "b.tif")[1] == (3, 0.25, 0.5)
    assert np.array_equal(read_with_pillow(tmp_path / "b.tif"), 2 - STACK)


def test_ome_s_calibration(tmp_path):
    sizes = {"PhysicalSizeX": 500, "PhysicalSizeY": 250, "PhysicalSizeZ": 3}
    metadata = {"axes": "ZYX", "PhysicalSizeZUnit": "mm", **sizes}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata=metadata)
    write_mask(tmp_path / "b.ome.tif", 2 - STACK, like=tmp_path / "a.ome.tif")
    labels, spacing = read_mask(tmp_path / "b.ome.tif")
    assert np.array_equal(labels, 2 - STACK)
    assert spacing == (3, 0.25, 0.5)


@pytest.mark.parametrize(
    ("array", "axes", "cause"),
    [
        (np.stack([STACK, STACK], 1), "ZCYX", "2 channels"),
        (STACK[:2], "CYX", "2 channels"),
        (np.stack([STACK, STACK]), "TZYX", "not a 2D or 3D"),
    ],
)
def test_channels_and_time_are_no_slices(tmp_path, array, axes, cause):
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True, metadata={"axes": axes})
    with pytest.raises(ValueError, match=cause):
        read_mask(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "options",
    [
        {"metadata": {"axes": "CYX"}},
        {"imagej": True, "software": False},  # as ImageJ itself writes them
        {"ome": True, "software": "OME Bio-Formats 7.0.1"},
    ],
)
def test_many_channels_that_were_meant_as_such_are_no_slices(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    with pytest.raises(ValueError, match="10 channels"):
        read_mask(tmp_path / "a.tif")


def test_planes_that_were_meant_as_colours_are_no_slices(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate", "metadata": {"axes": "SYX"}}
    tifffile.imwrite(tmp_path / "a.tif", STACK[[0, 0, 0]], **options)
    assert np.array_equal(read_mask(tmp_path / "a.tif")[0], STACK[0])


def test_ome_s_header_is_true_of_the_new_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata={"axes": "ZYX", "Name": "rein é"})
    # As Bio-Formats writes it.
    header = tifffile.tiffcomment(tmp_path / "a.ome.tif").replace(
        'PlaneCount="10"/>',
        'PlaneCount="10"><UUID FileName="a.ome.tif">urn:uuid:1</UUID></TiffData>',
    )
    header = header.replace(' Type="uint8"', ' Type="uint8" SignificantBits="8"')
    tifffile.tiffcomment(tmp_path / "a.ome.tif", header.encode())
    write_mask(tmp_path / "b.ome.tif", np.int64(STACK) * 300, like=tmp_path / "a.ome.tif")
    assert np.array_equal(tifffile.imread(tmp_path / "b.ome.tif"), np.int64(STACK) * 300)
    image = tifffile.xml2dict(tifffile.tiffcomment(tmp_path / "b.ome.tif"))["OME"]["Image"]
    assert (image["Name"], image["Pixels"]["Type"]) == ("rein é", "int32")
    assert "SignificantBits" not in image["Pixels"]


def test_imagej_keeps_its_names_and_loses_its_display_range(tmp_path):
    metadata = {"axes": "ZYX", "min": -1000, "max": 3000, "Labels": list("abcdefghij")}
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, metadata=metadata)
    write_mask(tmp_path / "b.tif", STACK, like=tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert file.imagej_metadata["Labels"] == metadata["Labels"]
        assert not file.imagej_metadata.keys() & {"min", "max"}
