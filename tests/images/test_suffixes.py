"""Every picture in a folder is read or named, and what we write opens elsewhere."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile

from helpers import save, texture
from xrayprep import InputError, ReadOptions, convert, load, read_image
from xrayprep.images import encode_image

SOUND = ReadOptions(unlabelled_as_sound=True)


def test_pictures_are_read_or_named_whatever_their_suffix(tmp_path):
    pixels = texture(dtype=np.uint8)
    for name, suffix in (("a.jfif", ".jpg"), ("b", ".png"), ("c.scan", ".tif"), ("d.img", ".tif")):
        (tmp_path / name).write_bytes(encode_image(pixels, suffix))
    PIL.Image.fromarray(pixels).save(tmp_path / "e.picture", "gif")
    (tmp_path / "f.raw").write_bytes(pixels.tobytes())
    (tmp_path / "cars.md").write_text("BMW wheels, lot 7, as they came from the line")
    dataset = load(tmp_path)
    assert [each.name for each in dataset.samples] == ["a.jfif", "b", "c.scan", "d.img"]
    gif, raw = dataset.findings
    assert gif.path.endswith("e.picture")
    assert "--raw" in raw.message


@pytest.mark.parametrize("source", ["in", "in/batch.zip"])
def test_a_zip_gets_the_advice_to_unpack_it(tmp_path, source):
    save(tmp_path / "batch/a.png", texture())
    shutil.make_archive(tmp_path / "in/batch", "zip", tmp_path / "batch")
    with pytest.raises(InputError, match="unpack"):
        load(tmp_path / source)


@pytest.fixture
def awkward(tmp_path):
    """Return a folder of files that LabelMe or OpenCV would refuse or misread."""
    folder, deep, grey = tmp_path / "in", texture() * 16, texture(dtype=np.uint8)
    save(folder / "deep.png", deep)
    cv2.imwrite(str(folder / "deep_pgm.pgm"), deep)
    save(folder / "lzw.tif", deep, compression="lzw")
    save(folder / "codec.tif", grey, compression="zstd")
    save(folder / "stack_of_one.tif", deep[None])
    (folder / "suffix.jfif").write_bytes(encode_image(grey, ".jpg"))
    (folder / "misnamed.png").write_bytes(encode_image(deep, ".tif"))
    with tifffile.TiffWriter(folder / "thumbnail.tif") as tiff:
        tiff.write(grey[::4, ::4], subfiletype=1, metadata=None)
        tiff.write(grey, metadata=None)
    return folder


def as_labelme_opens(path):
    """LabelMe shows Pillow's 8-bit modes, and otherwise TIFFs alone, through tifffile."""
    with PIL.Image.open(path) as picture:
        if picture.mode == "L":
            return np.asarray(picture)
    assert path.suffix == ".tif"
    with tifffile.TiffFile(path) as tiff:
        assert tiff.pages[0].compression != tifffile.COMPRESSION.LZW  # It lacks imagecodecs.
        return tiff.asarray()


@pytest.mark.parametrize(
    ("to", "reader"),
    [("labelme", as_labelme_opens), ("yolo", lambda path: cv2.imread(path, cv2.IMREAD_UNCHANGED))],
)
def test_what_we_write_opens_there_as_the_same_picture(awkward, tmp_path, to, reader):
    written = convert(awkward, tmp_path / "out", to=to, read=SOUND).dataset.samples
    assert len(written) == 8
    for sample in written:
        [source] = awkward.glob(f"{sample.path.stem}.*")
        assert sample.path.suffix in (".tif", ".png", ".jpg")
        rounding = 2 if sample.path.suffix == ".jpg" else 0
        assert np.abs(reader(sample.path).astype(int) - read_image(source).pixels).max() <= rounding


@pytest.mark.parametrize("raw", [None, "50x50"])
def test_formats_that_we_have_never_heard_of_are_named_but_documents_are_not(tmp_path, raw):
    picture = PIL.Image.fromarray(texture(dtype=np.uint8))
    for name in ("a.png", "b.pcx", "c.sgi", "d.tga", "e.jp2", "report.pdf"):
        picture.save(tmp_path / name)
    (tmp_path / "f.0001").write_bytes(texture().tobytes())
    for encoding in ("utf-8", "utf-16", "gbk"):
        (tmp_path / f"{encoding}.log").write_text("气孔\r\n", encoding)
    findings = load(tmp_path, ReadOptions(raw=raw)).findings
    assert [Path(each.path).stem for each in findings] == list("bcdef")


@pytest.mark.parametrize("folder", ["in/masks", "masks"])
def test_a_mask_in_a_format_that_we_do_not_read_is_named_once(tmp_path, folder):
    mask = np.pad(np.full((8, 8), 255, np.uint8), ((28, 28), (44, 44)))
    for name in "ab":
        save(tmp_path / f"in/{name}.png", texture(ord(name)))
    save(tmp_path / folder / "a.png", mask)
    PIL.Image.fromarray(mask).save(tmp_path / folder / "b.gif")
    findings = load(tmp_path / "in", ReadOptions(masks=tmp_path / folder)).findings
    assert [Path(each.path).name for each in findings if each.code == "file-ignored"] == ["b.gif"]
