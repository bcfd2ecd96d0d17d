import random
import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile

from helpers import opened, save, texture
from xrayprep import FileError, read_image
from xrayprep.images import decode_image, encode_image, read_header


def test_twelve_bits_in_a_16_bit_file_keep_every_level(tmp_path):
    pixels = np.arange(1000, 4000, dtype=np.uint16).reshape(50, 60)
    for name in ("a.tif", "a.png"):
        image = read_image(save(tmp_path / name, pixels))
        assert image.pixels.dtype == np.uint16
        assert np.array_equal(image.pixels, pixels)
        assert image.header.bits == 16


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_every_sample_type_reads_in_either_byte_order(tmp_path, dtype, byteorder):
    pixels = (texture() // 40).astype(dtype)
    image = read_image(save(tmp_path / "a.tif", pixels, byteorder=byteorder))
    assert image.pixels.dtype == np.dtype(dtype)
    assert np.array_equal(image.pixels, pixels)
    assert image.pixels.flags.writeable


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw"},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib"},
        {"compression": "packbits"},
        {"compression": "zstd", "tile": (16, 32)},
        {"tile": (32, 32)},
        {"rowsperstrip": 7},
        {"bigtiff": True},
    ],
)
def test_compressed_and_tiled_tiffs_read(tmp_path, options):
    pixels = texture(w=71, h=53)
    assert np.array_equal(read_image(save(tmp_path / "a.tif", pixels, **options)).pixels, pixels)


def set_tag(path, name, value):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags[name].overwrite(value)


def test_an_unknown_codec_names_the_fix(tmp_path):
    path = save(tmp_path / "a.tif", texture())
    set_tag(path, "Compression", 32809)
    with pytest.raises(FileError, match=r"a\.tif.*THUNDERSCAN.*LZW"):
        read_image(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_equals_its_twin_at_every_depth(tmp_path, dtype):
    pixels = texture(dtype=dtype)
    image = read_image(save(tmp_path / "a.tif", ~pixels, photometric="miniswhite"))
    assert np.array_equal(image.pixels, pixels)
    assert image.header.inverted


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_eight_bit_images_are_turned_as_pillow_turns_them(tmp_path, suffix, orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    path = tmp_path / f"a{suffix}"
    PIL.Image.fromarray(texture(dtype=np.uint8)).save(path, exif=exif, lossless=True)
    with path.open("rb") as file:
        expected = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(file)).convert("L"))
    image = read_image(path)
    assert np.array_equal(image.pixels, expected)
    assert image.header == read_header(path)
    assert (image.header.height, image.header.width) == expected.shape


def test_a_16_bit_tiff_keeps_its_stored_rows_whatever_its_tag(tmp_path):
    image = read_image(save(tmp_path / "a.tif", texture(), extratags=[(274, "H", 1, 6)]))
    assert np.array_equal(image.pixels, texture())
    assert (image.header.orientation, image.header.turned) == (6, False)


@pytest.mark.parametrize("count", [3, 5])
def test_a_stack_is_refused_unless_a_page_is_chosen(tmp_path, count):
    pages = np.stack([texture(seed) for seed in range(count)])
    path = save(tmp_path / "a.tif", pages, photometric="minisblack")
    with pytest.raises(FileError, match=f"{count} pages.*--page"):
        read_image(path)
    with pytest.raises(FileError, match="no page 7"):
        read_image(path, page=7)
    assert np.array_equal(read_image(path, page=2).pixels, pages[2])
    assert np.allclose(read_image(path, page="mean").pixels, pages.mean(axis=0))


def test_a_thumbnail_is_not_a_page(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(texture(w=8, h=8, dtype=np.uint8), subfiletype=1)
        tiff.write(texture())
    assert np.array_equal(read_image(tmp_path / "a.tif").pixels, texture())


@pytest.mark.parametrize("suffix", [".tif", ".png", ".bmp"])
def test_grey_stored_as_rgb_is_one_channel(tmp_path, suffix):
    grey = texture(dtype=np.uint8 if suffix == ".bmp" else np.uint16)
    path = save(tmp_path / f"a{suffix}", np.dstack([grey] * 3))
    assert np.array_equal(read_image(path).pixels, grey)


def test_colour_reads_as_rgb_and_as_opencvs_grey(tmp_path):
    rgb = np.dstack([texture(seed) for seed in range(3)])
    planar = save(
        tmp_path / "a.tif",
        rgb.transpose(2, 0, 1),
        photometric="rgb",
        planarconfig="separate",
        metadata={"axes": "SYX"},
    )
    for path in (planar, save(tmp_path / "a.png", rgb[..., ::-1])):
        assert np.array_equal(read_image(path).pixels, rgb)
        grey = read_image(path, grey=True).pixels
        assert np.abs(grey.astype(int) - cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)).max() <= 1


@pytest.mark.parametrize("suffix", [".tif", ".png", ".bmp"])
@pytest.mark.parametrize("mode", ["P", "1"])
def test_palette_and_bilevel_images_read_as_they_look(tmp_path, suffix, mode):
    picture = PIL.Image.fromarray(texture(dtype=np.uint8)).convert("RGB")
    picture = picture.quantize(16) if mode == "P" else picture.convert("1")
    picture.save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_image(tmp_path / f"a{suffix}").pixels, picture.convert("L"))


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg", ".bmp", ".webp"])
def test_a_cut_file_is_an_error_even_from_its_header(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", texture(dtype=np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    for read in (read_image, read_header):
        with pytest.raises(FileError, match=path.name):
            read(path)


def test_a_jpeg_with_a_hole_is_an_error_but_one_with_padding_reads(tmp_path):
    data = save(tmp_path / "a.jpg", texture(dtype=np.uint8)).read_bytes()
    with pytest.raises(FileError, match="premature end"):
        decode_image(data[:800] + data[1800:], "a.jpg")
    for padded in (data + b"trailer", data[:-2] + bytes(40) + data[-2:]):
        assert np.array_equal(decode_image(padded, "a.jpg").pixels, opened(tmp_path / "a.jpg"))


def test_a_header_past_the_limit_is_refused_before_decoding(tmp_path):
    path = save(tmp_path / "a.tif", texture())
    set_tag(path, "ImageWidth", 60_000)
    set_tag(path, "ImageLength", 60_000)
    with pytest.raises(FileError, match="60000×60000 pixels is past the limit"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg", ".bmp", ".webp"])
def test_damaged_bytes_give_pixels_or_a_named_error(tmp_path, suffix):
    data = save(tmp_path / f"a{suffix}", texture(w=24, h=16, dtype=np.uint8)).read_bytes()
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[rng.randrange(min(len(data), 200))] = rng.choice([0, 1, 2, 9])
        try:
            pixels, header = decode_image(bytes(damaged), "name")
            assert pixels.shape[:2] == (header.height, header.width)
        except FileError as error:
            assert str(error).startswith("name: cannot read the image: ")
            refused += 1
    assert refused


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
def test_the_recipe_travels_inside_a_file_that_others_open(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(encode_image(texture(dtype=np.uint8), suffix, recipe={"alpha": 0.5}))
    assert read_header(path).recipe == {"alpha": 0.5}
    assert np.array_equal(np.asarray(PIL.Image.open(path)), read_image(path).pixels)
    assert np.array_equal(opened(path), read_image(path).pixels)


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (7, 1), (701, 603)])
def test_a_colour_png_is_exact_in_other_readers(tmp_path, size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)[::-1, ::-1]
    path = tmp_path / "a.png"
    path.write_bytes(encode_image(pixels, ".png", recipe={"alpha": 0.5}))
    with PIL.Image.open(path) as file:
        file.verify()
    assert np.array_equal(np.asarray(PIL.Image.open(path)), pixels)
    assert np.array_equal(opened(path)[..., ::-1], pixels)
    assert np.array_equal(read_image(path).pixels, pixels)
    assert read_header(path).recipe == {"alpha": 0.5}


def test_depth_is_never_cut_to_fit_a_format():
    with pytest.raises(ValueError, match="uint16"):
        encode_image(texture(), ".jpg")


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "truncate": True},
        {"imagej": True, "truncate": True, "byteorder": ">"},
        {"truncate": True},
        {"ome": True},
        {"volumetric": True, "tile": (16, 16), "compression": "zlib"},
        {"planarconfig": "separate"},
    ],
)
def test_stacks_of_every_layout_give_what_tifffile_gives(tmp_path, options, dtype):
    stack = np.stack([texture(seed) // 16 for seed in range(5)]).astype(dtype)
    path = save(tmp_path / "a.tif", stack, photometric="minisblack", **options)
    assert np.array_equal(tifffile.imread(path), stack)
    with pytest.raises(FileError, match="5 pages"):
        read_header(path)
    assert np.array_equal(read_image(path, page=3).pixels, stack[3])
    assert np.allclose(read_image(path, page="mean").pixels, stack.mean(axis=0))


def test_a_stack_with_one_directory_that_is_cut_short_is_an_error(tmp_path):
    path = save(tmp_path / "a.tif", np.stack([texture()] * 5), imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(FileError, match="cut short"):
        read_header(path)


def test_an_image_behind_its_thumbnail_is_found(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(texture()[::4, ::4], subfiletype=1, subifds=1, metadata=None)
        tiff.write(texture(), metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif").pixels, texture())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_png_is_turned_by_a_tag_behind_its_pixels(tmp_path, dtype):
    exif, pixels = PIL.Image.Exif(), texture(dtype=dtype)
    exif[274] = 6
    body = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    data = encode_image(pixels, ".png")
    (path := tmp_path / "a.png").write_bytes(data[:-12] + chunk + data[-12:])
    assert np.array_equal(read_image(path).pixels, np.rot90(pixels, -1))
    assert read_header(path) == read_image(path).header


def test_a_16_bit_colour_tiff_is_turned_as_pillow_turns_it(tmp_path):
    rgb = np.dstack([texture(seed) * 16 for seed in range(3)])
    path = save(tmp_path / "a.tif", rgb, photometric="rgb", extratags=[(274, "H", 1, 6)])
    with path.open("rb") as file:
        assert np.array_equal(read_image(path).pixels >> 8, PIL.Image.open(file))


@pytest.mark.parametrize(
    ("top", "dtype"), [(127, "u1"), (255, "u1"), (4095, ">u2"), (65535, ">u2")]
)
@pytest.mark.parametrize("magic", ["P2", "P5"])
def test_a_pgm_keeps_its_stored_values(tmp_path, magic, top, dtype):
    pixels = (texture() & top).astype(dtype)
    text = " ".join(map(str, pixels.flat)).encode()
    remarks = "# a remark\n" * 200
    data = f"{magic}\n{remarks}96 64\n{top}\n".encode()
    data += text if magic == "P2" else pixels.tobytes()
    image = decode_image(data, "a.pgm")
    assert np.array_equal(image.pixels, pixels)
    assert image.header.bits == 8 * pixels.itemsize
    with pytest.raises(FileError, match=r"a\.pgm"):
        read_header("a.pgm", data=data[:-500])


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
@pytest.mark.parametrize("recipe", [None, {"alpha": 0.5}])
def test_polarity_and_correction_travel_inside_a_file(suffix, recipe):
    notes = {"recipe": recipe, "negative": False, "corrected": True}
    data = encode_image(texture(dtype=np.uint8), suffix, **notes)
    assert read_header("a", data=data).notes == notes


@pytest.mark.parametrize("steps", [(5,), (2, 4)])
def test_an_unmarked_thumbnail_or_pyramid_gives_what_tifffile_gives(tmp_path, steps):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in (1, *steps):
            tiff.write(texture()[::step, ::step], metadata=None)
    pixels, header = read_image(tmp_path / "a.tif")
    assert header.pages == 1
    assert np.array_equal(pixels, tifffile.imread(tmp_path / "a.tif"))


def test_a_smaller_page_of_another_shape_is_no_thumbnail(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(texture(), metadata=None)
        tiff.write(texture(w=20, h=40), metadata=None)
    with pytest.raises(FileError, match="2 pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"compression": "zlib"}])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("count", [3, 4])
def test_a_short_stack_that_tifffile_saved_as_rgb_is_no_colour(tmp_path, count, dtype, options):
    stack = np.stack([texture(seed) // 16 for seed in range(count)]).astype(dtype)
    path = save(tmp_path / "a.tif", stack, **options)
    with pytest.raises(FileError, match=rf"{count} (planes|pages).*--page"):
        read_header(path)
    assert np.array_equal(read_image(path, page=count - 1).pixels, stack[-1])
    assert np.allclose(read_image(path, page="mean").pixels, stack.mean(axis=0))


def test_grey_that_is_saved_as_three_planes_needs_no_page(tmp_path):
    grey = texture()
    path = save(
        tmp_path / "a.tif", np.stack([grey] * 3), photometric="rgb", planarconfig="separate"
    )
    assert np.array_equal(read_image(path).pixels, grey)
