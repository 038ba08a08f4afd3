import struct
import zlib
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageFilter

from shapeloss.io import read_image, read_mask, write_mask

RADII = np.hypot(*np.ogrid[-17:23, -20:36])
DISC = RADII < 14
CLASSES = DISC.astype(np.uint8) + (RADII < 6)
WHITE = Image.fromarray(np.uint8(DISC * 255))
RED = Image.new("RGBA", WHITE.size, "red")
NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)


def with_palette(indices, colours):
    picture = Image.fromarray(np.uint8(indices))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def on_transparency(grey, alpha=WHITE):
    picture = Image.new("RGB", WHITE.size, (grey,) * 3)
    picture.putalpha(alpha)
    return picture


PICTURES = {
    **{mode: (WHITE.convert(mode), DISC) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "F")},
    "16 bits": (Image.fromarray(np.uint16(DISC * 65535)), DISC),
    "classes as RGB": (Image.fromarray(CLASSES).convert("RGB"), CLASSES),
    "colour palette": (with_palette(CLASSES, [[9, 0, 80], [200, 0, 0], [0, 90, 0]]), CLASSES),
    "grey palette": (with_palette(CLASSES, [[0] * 3, [128] * 3, [255] * 3]), CLASSES),
    "black on white": (with_palette(DISC, [[255] * 3, [0] * 3]), DISC),
    "black twice": (with_palette(CLASSES, [[0] * 3, [255] * 3, [0] * 3]), CLASSES),
    "white on transparency": (on_transparency(255), DISC),
    "black on transparency": (on_transparency(0), DISC),
    "empty": (Image.new("RGBA", WHITE.size, "black"), np.zeros_like(DISC)),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_reads_as_the_labels_it_shows(tmp_path, kind):
    picture, expected = PICTURES[kind]
    for suffix in [".TIF"] if kind == "F" else [".png", ".TIF"]:
        picture.save(tmp_path / f"mask{suffix}")
        labels, spacing = read_mask(tmp_path / f"mask{suffix}")
        assert np.array_equal(labels, expected)
        assert (labels.dtype, spacing) == (np.uint8, None)

        write_mask(tmp_path / f"copy{suffix}", labels, like=tmp_path / f"mask{suffix}")
        with Image.open(tmp_path / f"copy{suffix}") as copy:
            assert copy.mode == picture.mode
            shown = [Image.alpha_composite(RED, each.convert("RGBA")) for each in (copy, picture)]
        assert np.array_equal(*shown)


def write_png(path, samples, depth, colour_type):
    """From the specification, since Pillow writes few of these depths."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    bits = samples[..., None] >> np.arange(depth)[::-1] & 1
    rows = np.packbits(bits.reshape(len(samples), -1), axis=1)
    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, *[b"PLTE" + bytes(3 * 2**depth)] * (colour_type == 3)]
    chunks += [b"IDAT" + zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes()), b"IEND"]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


@pytest.mark.parametrize(
    ("colour_type", "depth"),
    [*product([0], [1, 2, 4, 8, 16]), *product([3], [1, 2, 4, 8]), *product([2, 4, 6], [8, 16])],
)
def test_a_png_of_any_depth_keeps_its_labels(tmp_path, colour_type, depth):
    labels = np.int64(CLASSES).clip(0, 2**depth - 1) + 300 * (RADII < 3) * (depth == 16)
    planes = [labels] * (3 if colour_type in (2, 6) else 1)
    planes += [np.full_like(labels, 2**depth - 1)] * (colour_type in (4, 6))
    write_png(tmp_path / "a.png", np.stack(planes, -1), depth, colour_type)
    assert np.array_equal(read_mask(tmp_path / "a.png")[0], labels)
    write_mask(tmp_path / "b.png", labels[::-1], like=tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "b.png")[0], labels[::-1])


@pytest.mark.parametrize("gap", [1, 2])
@pytest.mark.parametrize("step", [1, 12])
def test_labels_of_one_pixel_are_no_grey_levels(tmp_path, gap, step):
    labels = np.uint8(DISC)
    labels[36, : 20 * gap : gap] = 2 + step * np.arange(20)
    Image.fromarray(labels).save(tmp_path / "a.png")
    assert np.array_equal(read_mask(tmp_path / "a.png")[0], labels)


def test_a_tiff_stack_is_a_volume(tmp_path):
    stack = np.stack([CLASSES, CLASSES[::-1], CLASSES * 0])
    first, *rest = map(Image.fromarray, stack)
    first.save(tmp_path / "stack.tiff", save_all=True, append_images=rest)
    assert np.array_equal(read_mask(tmp_path / "stack.tiff")[0], stack)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_truncated_stack_never_reads_as_another(tmp_path, compression):
    path = tmp_path / "stack.tif"
    WHITE.save(path, save_all=True, append_images=[WHITE] * 3, compression=compression)
    content = path.read_bytes()
    for size in range(0, len(content) - 20, 53):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            read_mask(path)


@pytest.mark.parametrize(("pages", "spacing"), [(1, (0.25, 0.5)), (2, (3, 0.25, 0.5))])
def test_only_imagej_s_resolution_is_a_spacing(tmp_path, pages, spacing):
    options = {"save_all": True, "append_images": [WHITE] * (pages - 1), "resolution_unit": 1}
    options |= {"x_resolution": 20, "y_resolution": 40}
    WHITE.save(tmp_path / "a.tif", description="ImageJ=1.54\nunit=cm\nspacing=0.3", **options)
    WHITE.save(tmp_path / "b.tif", **options)
    assert read_mask(tmp_path / "a.tif")[1] == spacing
    assert read_mask(tmp_path / "b.tif")[1] is None


@pytest.mark.parametrize("quality", [30, 75, 95, 100])
def test_a_mask_that_went_through_jpeg_is_refused(tmp_path, quality):
    WHITE.save(tmp_path / "mask.jpg", quality=quality)
    Image.open(tmp_path / "mask.jpg").save(tmp_path / "mask.png")
    with pytest.raises(ValueError, match=r"mask\.png: .*JPEG"):
        read_mask(tmp_path / "mask.png")


@pytest.mark.parametrize(
    ("picture", "cause"),
    [
        (Image.fromarray(NOISE), "photograph"),
        (Image.fromarray(NOISE).convert("P"), "grey levels"),
        (Image.fromarray(NOISE[..., 0]).filter(ImageFilter.GaussianBlur(1)), "grey levels"),
        (WHITE.resize((90, 70), Image.Resampling.BILINEAR), "grey levels"),
        (WHITE.resize((31, 23), Image.Resampling.LANCZOS), "grey levels"),
        (with_palette(~DISC, [[255] * 3, [0] * 3]), "ambiguous"),
        (on_transparency(255, WHITE.filter(ImageFilter.BLUR)), "transparency"),
    ],
)
def test_what_is_no_mask_is_refused(tmp_path, picture, cause):
    picture.save(tmp_path / "scan.png")
    with pytest.raises(ValueError, match=rf"scan\.png: .*{cause}"):
        read_mask(tmp_path / "scan.png")


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6])
def test_a_truncated_picture_is_refused(tmp_path, name, kept):
    path = tmp_path / name
    WHITE.save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=f"{name}: .*truncated"):
        read_mask(path)


def test_an_absurd_header_is_refused(tmp_path):
    path = tmp_path / "mask.png"
    WHITE.save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 10**6, 10**6)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(ValueError, match="over the limit"):
        read_mask(path)


@pytest.mark.parametrize(
    "stored", [NOISE[..., 0], NOISE[..., [0, 0, 0]], NOISE[..., 0] * np.uint16(257)]
)
def test_an_image_keeps_its_intensities(tmp_path, stored):
    Image.fromarray(stored).save(tmp_path / "scan.png")
    assert np.allclose(read_image(tmp_path / "scan.png")[0], np.atleast_3d(stored)[..., 0])


@pytest.mark.parametrize("shape", [(64, 64), (3, 64, 64)])
@pytest.mark.parametrize("kind", ["clicks", "speckle", "cells with lines between"])
def test_many_thin_labels_are_no_grey_levels(tmp_path, kind, shape):
    generator = np.random.default_rng(0)
    blocks = np.broadcast_to(generator.integers(117, size=(8, 8)).repeat(8, 0).repeat(8, 1), shape)
    chance, others = generator.random(shape), generator.integers(117, size=shape)
    labels = {
        "clicks": (chance < 0.025) * 10 * (others % 20 + 1),
        "speckle": np.where(chance < 0.02, others, blocks),
        "cells with lines between": blocks * (np.indices(shape)[-2:] % 8 > 0).all(0),
    }[kind]
    np.save(tmp_path / "a.npy", labels)
    assert np.array_equal(read_mask(tmp_path / "a.npy")[0], labels)
