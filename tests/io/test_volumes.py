import gzip
import itertools
import re
import sys

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.spatial.transform import Rotation

from shapeloss.io import MaskFolder, read_image, read_mask, write_mask

MASK = np.random.default_rng(0).integers(0, 3, (15, 16, 17), dtype=np.uint8)
SPACING = (0.7, 1.1, 2.5)
AFFINE = np.diag([*SPACING, 1])
SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".mha"]
PAIRS = [".hdr", ".nhdr", ".mhd"]


def assert_reads(path, mask=MASK, spacing=SPACING, **options):
    labels, found = read_mask(path, **options)
    assert np.array_equal(labels, mask)
    assert (labels.dtype, labels.flags.c_contiguous, found) == (np.uint8, True, spacing)


def assert_refused(path, cause, **options):
    with pytest.raises(ValueError, match=f"{re.escape(path.name)}: .*{cause}"):
        read_mask(path, **options)


def write_itk(path, code="RAS", compressed=False):
    image = sitk.GetImageFromArray(MASK.T)
    image.SetSpacing(SPACING)
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    sitk.WriteImage(sitk.DICOMOrient(image, code), path, compressed)
    return path


def write_slicer(path, layers, segments):
    header = [
        "NRRD0004\ntype: uchar\ndimension: 4\nspace: right-anterior-superior",
        f"sizes: {len(layers)} 15 16 17\nkinds: list domain domain domain\nencoding: raw",
        "space directions: none (0.7,0,0) (0,1.1,0) (0,0,2.5)\nspace origin: (0,0,0)",
    ]
    for index, segment in enumerate(segments):
        fields = zip(("Name", "Layer", "LabelValue"), segment, strict=True)
        header += [f"Segment{index}_{key}:={value}" for key, value in fields]
    path.write_bytes("\n".join(header).encode() + b"\n\n" + np.uint8(layers).tobytes("F"))
    return path


def test_all_48_stored_orientations_agree(tmp_path):
    for axes in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            stored = nib.Nifti1Image(MASK, AFFINE).as_reoriented(np.c_[axes, signs])
            nib.save(stored, tmp_path / "mask.nii")
            assert_reads(tmp_path / "mask.nii")
            write_mask(tmp_path / "copy.nii", MASK, like=tmp_path / "mask.nii")
            assert (tmp_path / "copy.nii").read_bytes() == (tmp_path / "mask.nii").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES + PAIRS)
@pytest.mark.parametrize("code", ["RAS", "LPS", "IPL"])
def test_formats_agree_for_masks_and_images(tmp_path, suffix, code):
    path = write_itk(tmp_path / f"mask{suffix}", code)
    assert_reads(path)
    image, spacing = read_image(path)
    assert np.array_equal(image, MASK)
    assert (image.dtype, spacing) == (np.float32, SPACING)


def test_an_oblique_scan_takes_the_nearest_axes(tmp_path):
    tilt = nib.affines.from_matvec(Rotation.from_rotvec([0.3, -0.2, 0.25]).as_matrix())
    nib.save(nib.Nifti1Image(MASK, tilt @ AFFINE), tmp_path / "mask.nii")
    assert_reads(tmp_path / "mask.nii")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_upper_case_spaces_and_accents(tmp_path, suffix):
    path = write_itk(tmp_path / f"mask{suffix}")
    assert_reads(str(path.rename(tmp_path / f"rein gauche é 1.2{suffix.upper()}")))


def test_a_compressed_file_is_not_confused_with_its_namesake(tmp_path):
    nib.save(nib.Nifti1Image(0 * MASK, AFFINE), tmp_path / "mask.nii")
    assert_reads(write_itk(tmp_path / "mask.nii.gz"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has names that are not Unicode")
def test_a_latin_1_name_with_a_mixed_case_suffix(tmp_path):
    assert_reads(write_itk(tmp_path / "mask.nii.gz").rename(tmp_path / "caf\udce9.NII.gz"))


def sheared(degrees):
    return AFFINE + np.tan(np.radians(degrees)) * 2.5 * np.diag([0, 1, 0], 1)


def test_sheared_axes_are_refused(tmp_path):
    image = nib.Nifti1Image(MASK, sheared(25))
    image.set_qform(AFFINE, 1, update_affine=False)
    nib.save(image, tmp_path / "mask.nii")
    header = {"space": "RAS", "space directions": sheared(25)[:3, :3].T}
    nrrd.write(str(tmp_path / "mask.nrrd"), MASK, header)
    assert_refused(tmp_path / "mask.nii", "sheared by 25°")
    assert_refused(tmp_path / "mask.nrrd", "sheared by 25°")


def test_an_affine_that_is_nearly_square_is_read(tmp_path):
    tilt = nib.affines.from_matvec(Rotation.from_rotvec([0.3, -0.2, 0.25]).as_matrix())
    for affine in [sheared(0.02), (tilt @ AFFINE).round(3)]:
        image = nib.Nifti1Image(MASK, affine)
        image.header.set_zooms(SPACING)
        nib.save(image, tmp_path / "mask.nii")
        assert_reads(tmp_path / "mask.nii")


@pytest.mark.parametrize("code", [1, 2, 4])
def test_the_sform_wins_over_the_qform(tmp_path, code):
    image = nib.Nifti1Image(MASK, AFFINE)
    image.set_qform(np.diag([-2, 2, 2, 1]), 1, update_affine=False)
    image.set_sform(AFFINE, code)
    nib.save(image, tmp_path / "mask.nii")
    assert_reads(tmp_path / "mask.nii")


def test_nan_is_no_background(tmp_path):
    nib.save(nib.Nifti1Image(np.where(MASK, MASK, np.nan), AFFINE), tmp_path / "mask.nii")
    assert_refused(tmp_path / "mask.nii", "NaN")


def test_a_wrong_checksum_is_noticed(tmp_path):
    content = bytearray(gzip.compress(nib.Nifti1Image(MASK, AFFINE).to_bytes(), 0))
    content[2000] ^= 1
    (tmp_path / "mask.nii.gz").write_bytes(content)
    assert_refused(tmp_path / "mask.nii.gz", "damaged")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nib.MGHImage, "a.mgz"),
        (nib.MGHImage, "a.mgh"),
        (nib.Nifti2Image, "a.nii.gz"),
        (nib.Nifti1Pair, "a.img"),
        (nib.AnalyzeImage, "a.hdr"),
    ],
)
def test_the_relatives_of_nifti(tmp_path, kind, name):
    path, copy = tmp_path / name, tmp_path / f"copy_{name}"
    nib.save(kind(MASK[::-1], AFFINE @ np.diag([-1, 1, 1, 1])), path)  # Analyze runs leftwards
    assert_reads(path)
    write_mask(copy, 2 - MASK, like=path)
    before, after = nib.load(path), nib.load(copy)
    assert np.array_equal(after.dataobj, 2 - MASK[::-1])
    assert (type(after), after.header) == (type(before), before.header)


@pytest.mark.parametrize(
    ("header", "spacing"),
    [
        ({"space directions": np.diag([700, 1100, 2500]), "space units": ["microns"] * 3}, SPACING),
        ({"space directions": np.diag([0.07, 0.11, 0.25]), "space units": ["cm"] * 3}, SPACING),
        ({"space directions": np.eye(3), "space units": ["pixel"] * 3}, None),
        ({"spacings": [700, 0.11, 2.5], "units": ["um", "cm", "mm"]}, SPACING),
        ({"spacings": SPACING, "encoding": "bzip2"}, SPACING),
        ({"encoding": "ascii"}, None),
    ],
)
def test_nrrd_s_units(tmp_path, header, spacing):
    space = {"space": "left-posterior-superior"} if "space directions" in header else {}
    nrrd.write(str(tmp_path / "a.nrrd"), MASK[::-1, ::-1].astype(">i2"), header | space)
    assert_reads(tmp_path / "a.nrrd", spacing=spacing)
    write_mask(tmp_path / "b.nrrd", MASK, like=tmp_path / "a.nrrd")
    assert_reads(tmp_path / "b.nrrd", spacing=spacing)


def test_a_metaimage_with_no_spacing_has_none(tmp_path):
    header = b"NDims = 3\nDimSize = 15 16 17\nElementType = MET_SHORT\nElementByteOrderMSB = True\n"
    voxels = MASK[::-1, ::-1].astype(">i2").tobytes("F")
    (tmp_path / "a.mha").write_bytes(header + b"ElementDataFile = LOCAL\n" + voxels)
    assert_reads(tmp_path / "a.mha", spacing=None)
    write_mask(tmp_path / "b.mha", MASK, like=tmp_path / "a.mha")
    assert_reads(tmp_path / "b.mha", spacing=None)


@pytest.mark.parametrize("stored", [MASK[..., None], MASK * 1.01 - 0.012, MASK.astype(">i2")])
def test_a_trailing_axis_and_other_number_types(tmp_path, stored):
    nib.save(nib.Nifti1Image(stored, AFFINE), tmp_path / "mask.nii.gz")
    np.save(tmp_path / "mask.npy", stored)
    assert_reads(tmp_path / "mask.nii.gz")
    assert_reads(tmp_path / "mask.npy", spacing=None)


def test_metres_read_as_millimetres(tmp_path):
    image = nib.Nifti1Image(MASK, np.diag([0.0007, 0.0011, 0.0025, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "mask.nii")
    assert_reads(tmp_path / "mask.nii")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("trailing_axis", [False, True])
def test_a_slice_reads_as_the_picture_it_was_converted_from(tmp_path, suffix, trailing_axis):
    Image.fromarray(MASK[0]).save(tmp_path / "mask.png")
    image = sitk.ReadImage(tmp_path / "mask.png")
    image.SetSpacing((0.5, 2.0))
    image = sitk.JoinSeries([image]) if trailing_axis else image
    for stored in (image, image[::-1]):
        sitk.WriteImage(stored, tmp_path / f"mask{suffix}")
        assert_reads(tmp_path / f"mask{suffix}", MASK[0], (2.0, 0.5))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.02, 0.6, 0.97])
def test_a_truncated_file_is_refused(tmp_path, suffix, compressed, kept):
    path = write_itk(tmp_path / f"mask{suffix}", compressed=compressed)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    assert_refused(path, "truncated")


def test_absurd_headers_are_refused(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000,) * 3)
    files = {
        "a.nii.gz": gzip.compress(header.binaryblock + bytes(100)),
        "a.nrrd": b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9999 9999 9999\nencoding: raw\n\n0",
        "a.mha": b"NDims = 3\nDimSize = 9999 9999 9999\nElementType = MET_UCHAR\n"
        b"ElementDataFile = LOCAL\n0",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert_refused(tmp_path / name, "over the limit")


def test_a_series_and_channels_are_refused(tmp_path):
    nib.save(nib.Nifti1Image(np.stack([MASK, MASK], -1), AFFINE), tmp_path / "series.nii")
    assert_refused(tmp_path / "series.nii", "2D or 3D")
    assert_refused(write_slicer(tmp_path / "a.nrrd", [MASK == 1, MASK == 2], []), "2 values per")


def test_overlapping_segments_need_a_choice(tmp_path):
    segments = [("cortex", 0, 1), ("tumour", 0, 2), ("whole kidney", 1, 1)]
    path = write_slicer(tmp_path / "a.seg.nrrd", [MASK, MASK > 0], segments)
    assert_reads(path, MASK == 2, segment="tumour")
    assert_reads(path, MASK > 0, segment="whole kidney")
    assert_refused(path, "overlap.*'cortex', 'tumour', 'whole kidney'")
    assert_refused(path, "no segment 'liver'.*'cortex'", segment="liver")


@pytest.mark.parametrize(("stored", "read"), [(1, 2), (5, 5)])
def test_layers_that_do_not_overlap_merge(tmp_path, stored, read):
    layers = [MASK == 1, (MASK == 2) * stored]
    path = write_slicer(tmp_path / "a.seg.nrrd", layers, [("a", 0, 1), ("b", 1, stored)])
    assert_reads(path, np.where(MASK == 2, read, MASK))


def test_segments_are_written_back_with_their_names(tmp_path):
    segments = [("écorce", 0, 1), ("tumour", 0, 2), ("whole kidney", 1, 1)]
    path = write_slicer(tmp_path / "a.seg.nrrd", [MASK, MASK > 0], segments)
    path.write_bytes(path.read_bytes().replace(b"\n\n", b"\nSegment0_Extent:=1 2 1 2 1 2\n\n", 1))
    write_mask(tmp_path / "b.seg.nrrd", MASK != 1, like=path, segment="écorce")
    image = sitk.ReadImage(tmp_path / "b.seg.nrrd")
    assert np.array_equal(sitk.GetArrayFromImage(image).T, [np.choose(MASK, [1, 0, 2]), MASK > 0])
    assert image.GetMetaData("Segment0_Name") == "écorce"
    assert image.GetMetaData("Segment0_Extent") == "0 14 0 15 0 16"


def test_merged_segments_go_back_to_their_layers(tmp_path):
    path = write_slicer(tmp_path / "a.seg.nrrd", [MASK == 1, MASK == 2], [("a", 0, 1), ("b", 1, 1)])
    write_mask(tmp_path / "b.seg.nrrd", 2 - MASK, like=path)
    layers = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "b.seg.nrrd")).T
    assert np.array_equal(layers, [MASK == 1, MASK == 0])
    with pytest.raises(ValueError, match="has the label 2"):
        write_mask(tmp_path / "b.seg.nrrd", MASK, like=path, segment="a")


@pytest.mark.parametrize("new", [7, 300])
@pytest.mark.parametrize(
    ("layers", "second"), [([MASK], ("b", 0, 2)), ([MASK == 1, MASK == 2], ("b", 1, 1))]
)
def test_a_new_label_gets_a_segment(tmp_path, layers, second, new):
    path = write_slicer(tmp_path / "a.seg.nrrd", layers, [("a", 0, 1), second])
    labels = np.where(MASK == 0, np.int64(new), MASK)
    write_mask(copy := tmp_path / "b.seg.nrrd", labels, like=path)
    assert np.array_equal(read_mask(copy)[0], labels)
    voxels, header = nrrd.read(str(copy))
    for index, (name, label) in enumerate({"a": 1, "b": 2, f"Label_{new}": new}.items()):
        layer, value = (int(header[f"Segment{index}_{key}"]) for key in ("Layer", "LabelValue"))
        assert header[f"Segment{index}_Name"] == name
        assert np.array_equal(voxels[layer] == value, labels == label)
    assert header["Segment2_Extent"] == "0 14 0 15 0 16"


@pytest.mark.parametrize("count", [1, 2])
def test_older_slicers_stack_segments_along_a_fourth_axis_of_space(tmp_path, count):
    layers = np.uint8([MASK == 1, MASK == 2][:count])
    image = sitk.GetImageFromArray(layers.transpose(0, 3, 2, 1), isVector=False)
    image.SetSpacing((*SPACING, 1))
    image.SetDirection(np.diag([-1.0, -1, 1, 1]).ravel())
    for index in range(count):
        image.SetMetaData(f"Segment{index}_Name", "ab"[index])
    sitk.WriteImage(image, path := tmp_path / "a.seg.nrrd")
    assert_reads(path, MASK * (count >= MASK))
    write_mask(tmp_path / "b.seg.nrrd", MASK == 0, like=path, segment="a")
    assert np.array_equal(nrrd.read(str(tmp_path / "b.seg.nrrd"))[0][..., 0], MASK == 0)


def test_a_nifti_with_no_qform_and_no_sform_stays_as_stored(tmp_path):
    image = nib.Nifti1Image(MASK, None)
    image.header.set_zooms(SPACING)
    nib.save(image, path := tmp_path / "a.nii")
    assert_reads(path, sitk.GetArrayFromImage(sitk.ReadImage(path)).T)
    assert MaskFolder(tmp_path, keep_cut=True, progress=False).axes is None
    write_mask(tmp_path / "b.nii", MASK, like=path)
    assert (tmp_path / "b.nii").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_an_atlas_keeps_its_label_names_and_loses_its_display_range(tmp_path, kind):
    image, names = kind(MASK, AFFINE), b"1\tcortex\n2\tmedulla\n".ljust(32, b"\0")
    start = image.header.single_vox_offset
    image.header["cal_max"], image.header["vox_offset"] = 2, start + len(names)
    content = image.to_bytes()
    (tmp_path / "a.nii").write_bytes(content[:start] + names + content[start + len(names) :])
    write_mask(copy := tmp_path / "b.nii.gz", np.int64(MASK) * 300, like=tmp_path / "a.nii")
    assert gzip.decompress(copy.read_bytes())[start:].startswith(names)
    assert np.array_equal(nib.load(copy).dataobj, np.int64(MASK) * 300)
    assert nib.load(copy).header["cal_max"] == 0


def test_a_nrrd_loses_the_range_of_its_old_values(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), MASK, {"min": 0, "max": 2, "content": "kidney"})
    write_mask(tmp_path / "b.nrrd", MASK + 5, like=tmp_path / "a.nrrd")
    assert nrrd.read_header(str(tmp_path / "b.nrrd")).keys() & {"min", "max", "content"} == {
        "content"
    }
