import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.fileset import FileSet

from helpers import opened, shape, texture, write_labelme
from xrayprep import (
    FileError,
    ReadOptions,
    convert,
    enhance,
    load,
    read_image,
    split_dataset,
    validate,
)
from xrayprep.commands.simulate_onto import simulate_onto
from xrayprep.images import Spacing, decoding, is_image, read_header
from xrayprep.simulation import simulate_wheel


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=12, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
    data.set_pixel_data(pixels, photometric, bits)
    for name, value in tags.items():
        setattr(data, name, value)
    data.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("tags", [{}, {"PresentationLUTShape": "INVERSE"}])
@pytest.mark.parametrize("rescale", [{}, {"RescaleSlope": 2.5, "RescaleIntercept": -1000}])
def test_monochrome1_is_inverted_once_and_equals_its_twin(tmp_path, tags, rescale):
    pixels = texture()
    twin = read_image(write_dicom(tmp_path / "2.dcm", pixels, **rescale))
    image = read_image(
        write_dicom(tmp_path / "1.dcm", 4095 - pixels, "MONOCHROME1", **rescale, **tags)
    )
    assert np.array_equal(twin.pixels, pixels * 2.5 - 1000 if rescale else pixels)
    assert np.array_equal(image.pixels, twin.pixels)
    assert image.header.inverted


def test_the_display_window_clips_nothing(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", texture(), WindowCenter=2000, WindowWidth=10)
    assert np.array_equal(read_image(path).pixels, texture())


def test_diconde_with_private_tags_gives_pixels_spacing_and_component(tmp_path):
    tags = {
        "SoftwareVersions": ["DICONDE11", "2.0"],
        "PatientID": "wheel-7",
        "ImagerPixelSpacing": [0.2, 0.2],
    }
    path = write_dicom(tmp_path / "a.dcm", texture(), **tags)
    data = pydicom.dcmread(path)
    data.private_block(0x0009, "astm.org/diconde/iod/Component", create=True).add_new(
        0x11, "UN", b"\xff\x00"
    )
    data.save_as(path)
    image = read_image(path)
    assert np.array_equal(image.pixels, texture())
    assert image.header.component == "wheel-7"
    assert image.header.spacing == Spacing(0.2, 0.2, "detector")


def test_views_of_one_diconde_component_stay_in_one_split(tmp_path):
    for number in range(20):
        tags = {"SoftwareVersions": "DICONDE11", "PatientID": f"wheel-{number % 5}"}
        write_dicom(tmp_path / f"{number}.dcm", texture(number), **tags)
    dataset, report = split_dataset(load(tmp_path))
    assert report.groups == 5
    assert len({(each.header.component, each.split) for each in dataset.samples}) == 5


PITCH = {"ImagerPixelSpacing": [0.2, 0.4]}


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({}, None),
        ({"PixelSpacing": [0, 0]}, None),
        (PITCH, Spacing(0.2, 0.4, "detector")),
        (PITCH | {"PixelSpacing": [0.2, 0.4]}, Spacing(0.2, 0.4, "detector")),
        (PITCH | {"PixelSpacing": [0.2001, 0.399]}, Spacing(0.2, 0.4, "detector")),
        (PITCH | {"PixelSpacing": [0.1, 0.2]}, Spacing(0.1, 0.2, "part")),
        (PITCH | {"EstimatedRadiographicMagnificationFactor": 2}, Spacing(0.1, 0.2, "part")),
        (
            PITCH | {"DistanceSourceToDetector": 1000, "DistanceSourceToPatient": 250},
            Spacing(0.05, 0.1, "part"),
        ),
        (
            PITCH | {"DistanceSourceToDetector": 250, "DistanceSourceToPatient": 1000},
            Spacing(0.2, 0.4, "detector"),
        ),
        ({"PixelSpacing": [0.1, 0.2]}, Spacing(0.1, 0.2, "unknown")),
    ],
)
def test_spacing_is_row_first_and_says_where_it_holds(tmp_path, tags, spacing):
    assert read_header(write_dicom(tmp_path / "a.dcm", texture(), **tags)).spacing == spacing


def test_frames_are_pages(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.stack([texture(0), texture(1)]))
    with pytest.raises(FileError, match="2 pages"):
        read_image(path)
    assert np.array_equal(read_image(path, page=1).pixels, texture(1))


def test_a_label_tool_gets_a_tiff_of_the_same_values(tmp_path):
    (tmp_path / "in").mkdir()
    write_dicom(tmp_path / "in/a.dcm", 4095 - texture(), "MONOCHROME1")
    write_labelme(tmp_path / "in/a.json", "a.dcm", [shape()])
    convert(tmp_path / "in", tmp_path / "out", to="labelme")
    assert np.array_equal(opened(tmp_path / "out/a.tif"), texture())


def test_without_pydicom_the_extra_is_named(tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "a.dcm", texture())
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.delitem(sys.modules, "xrayprep.images.dicom", raising=False)
    monkeypatch.setattr(decoding, "_module_for", decoding._module_for.__wrapped__)
    with pytest.raises(FileError, match=r"a\.dcm.*\[dicom\]"):
        read_image(path)


def test_the_component_outlives_the_dicom_file(tmp_path):
    for number, split in enumerate(["train", "val"]):
        (tmp_path / "in" / split).mkdir(parents=True)
        tags = {"SoftwareVersions": "DICONDE11", "PatientID": "W1"}
        write_dicom(tmp_path / f"in/{split}/{number}.dcm", texture(number), **tags)
    enhance(tmp_path / "in", tmp_path / "out")
    assert [item.code for item in validate(tmp_path / "out").errors] == ["leak"]


def compress(path, syntax, streams):
    data = pydicom.dcmread(path)
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = pydicom.encaps.encapsulate([bytes(each) for each in streams])
    data["PixelData"].VR, data["PixelData"].is_undefined_length = "OB", True
    data.save_as(path)
    return path


def lossless_jpeg(pixels, predictor=1):
    return imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=predictor, bitspersample=12)


@pytest.mark.parametrize("dtype", ["u2", "i2"])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLossless, lambda pixels: lossless_jpeg(pixels, 6)),
        (pydicom.uid.JPEGLosslessSV1, lossless_jpeg),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.HTJ2KLossless, imagecodecs.htj2k_encode),
    ],
)
def test_lossless_syntaxes_give_every_value_of_every_frame(tmp_path, syntax, encode, dtype):
    frames = np.stack([texture(0), texture(1)]).astype(dtype) - (2048 if dtype == "i2" else 0)
    streams = [encode(frame.view("u2") & 4095) for frame in frames]
    path = compress(write_dicom(tmp_path / "a.dcm", frames), syntax, streams)
    pixels = read_image(path, page=1).pixels
    assert pixels.dtype == dtype
    assert np.array_equal(pixels, frames[1])


def test_twelve_bit_jpeg_keeps_its_depth(tmp_path):
    stream = imagecodecs.jpeg8_encode(texture(), level=100, bitspersample=12)
    path = write_dicom(tmp_path / "a.dcm", texture())
    pixels = read_image(compress(path, pydicom.uid.JPEGExtended12Bit, [stream])).pixels
    assert np.abs(pixels.astype(int) - texture()).max() <= 2


@pytest.mark.parametrize(
    "stream", [lossless_jpeg(texture())[:2000], lossless_jpeg(texture(w=200, h=200))], ids=len
)
def test_a_stream_that_is_cut_or_of_another_size_is_an_error(tmp_path, stream):
    path = write_dicom(tmp_path / "a.dcm", texture())
    with pytest.raises(FileError, match=r"a\.dcm"):
        read_image(compress(path, pydicom.uid.JPEGLosslessSV1, [stream]))


def plate(side=128):
    """Return a sloping, noisy plate, and where a round field of view leaves it out."""
    y, x = np.mgrid[:side, :side]
    pixels = 1000 + 2 * x + np.random.default_rng(0).normal(0, 5, x.shape)
    return pixels, np.hypot(x - side / 2, y - side / 2) > side / 2


@pytest.mark.parametrize(
    ("dtype", "value", "tags"),
    [
        ("i2", -32768, {"PixelPaddingValue": -32768}),
        ("u2", 0, {"PixelPaddingValue": 0}),
        ("u2", 65500, {"PixelPaddingValue": 65535, "PixelPaddingRangeLimit": 65000}),
    ],
)
def test_padding_makes_no_extreme_and_no_edge(tmp_path, dtype, value, tags):
    clean, outside = plate()
    stored = np.where(outside, value, clean).astype(dtype)
    pixels = read_image(write_dicom(tmp_path / "a.dcm", stored, bits=16, **tags)).pixels
    inside = stored[~outside]
    assert np.array_equal(pixels[~outside], inside)
    assert (pixels.min(), pixels.max()) == (inside.min(), inside.max())
    assert np.abs(np.diff(pixels.astype(int))).max() <= np.abs(np.diff(clean)).max() + 1


def group(**macros):
    item = pydicom.Dataset()
    for name, tags in macros.items():
        setattr(item, name, [pydicom.Dataset()])
        item[name][0].update(tags)
    return item


def test_functional_groups_give_each_frame_its_rescale_spacing_and_sign(tmp_path):
    shared = group(
        PixelValueTransformationSequence={"RescaleSlope": 2, "RescaleIntercept": -1000},
        FramePixelDataPropertiesSequence=PITCH | {"PixelIntensityRelationshipSign": -1},
    )
    own = group(PixelValueTransformationSequence={"RescaleSlope": 3, "RescaleIntercept": 0})
    path = write_dicom(
        tmp_path / "a.dcm",
        np.full((2, 8, 8), 100, np.uint16),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[group(), own],
    )
    assert [read_image(path, page=page).pixels[0, 0] for page in (0, 1, "mean")] == [
        -800,
        300,
        -250,
    ]
    header = read_header(path, page=0)
    assert (header.spacing, header.negative) == (Spacing(0.2, 0.4, "detector"), True)


@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("name", ["IM0001", "a.dcm", "scan.export"])
def test_a_file_without_preamble_or_suffix_is_found_and_read(tmp_path, name, implicit):
    data = pydicom.Dataset(pydicom.dcmread(write_dicom(tmp_path / name, texture())))
    data.save_as(tmp_path / name, implicit_vr=implicit, little_endian=True)
    assert b"DICM" not in (tmp_path / name).read_bytes()[:132]
    [sample] = load(tmp_path).samples
    assert np.array_equal(read_image(sample.path).pixels, texture())


def test_a_report_is_no_image_but_a_cut_image_is(tmp_path):
    report = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", texture()), specific_tags=[0x80018])
    report.SOPClassUID = pydicom.uid.BasicTextSRStorage
    report.save_as(tmp_path / "report.dcm", enforce_file_format=True)
    dataset = load(tmp_path)
    assert ([each.name for each in dataset.samples], dataset.findings) == (["a.dcm"], ())
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:400])
    assert is_image(tmp_path / "cut.dcm")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("slope", [1, -1])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_the_intensity_sign_says_whether_metal_is_bright(tmp_path, photometric, slope, sign):
    air_and_metal = np.array([[3000, 1000]], np.uint16)[:, ::sign]
    tags = {"PixelIntensityRelationshipSign": sign, "RescaleSlope": slope}
    path = write_dicom(tmp_path / "a.dcm", air_and_metal, photometric, **tags)
    [[air, metal]], header = read_image(path)
    assert header.negative == (metal > air)


def test_the_sign_outlives_conversion_and_enhancement(tmp_path):
    (tmp_path / "in").mkdir()
    for name, sign in (("a", 1), ("b", 1), ("c", -1)):
        pixels = texture(ord(name))
        write_dicom(tmp_path / f"in/{name}.dcm", pixels, PixelIntensityRelationshipSign=sign)
    read = ReadOptions(unlabelled_as_sound=True)
    convert(tmp_path / "in", tmp_path / "tif", to="labelme", read=read)
    enhance(tmp_path / "tif", tmp_path / "jpg")
    assert [each.header.negative for each in load(tmp_path / "jpg").samples] == [False, False, True]
    [mixed] = [
        each for each in validate(tmp_path / "jpg").findings if each.code == "mixed-polarity"
    ]
    assert mixed.path.endswith("c.jpg")


def planted_centres(source, output):
    read = ReadOptions(unlabelled_as_sound=True)
    result = simulate_onto(source, output, count=12, to="labelme", read=read)
    for sample in result.dataset.samples:
        assert sample.provenance == (("planted",) if "_sim" in sample.name else ())
    boxes = [each.box for sample in result.dataset.samples for each in sample.defects]
    assert len(boxes) >= 12
    x, y = np.reshape(boxes, (-1, 2, 2)).mean(axis=1).astype(int).T
    return y, x


def test_planting_finds_the_metal_in_positives_and_negatives_side_by_side(tmp_path):
    wheel = simulate_wheel(256, rng=0, defects=0)
    (tmp_path / "in").mkdir()
    for sign, pixels in ((1, wheel.pixels), (-1, ~wheel.pixels)):
        write_dicom(
            tmp_path / f"in/{sign}.dcm", pixels, bits=16, PixelIntensityRelationshipSign=sign
        )
    assert (wheel.thickness[planted_centres(tmp_path / "in", tmp_path / "out")] > 0).all()


def test_nothing_is_planted_in_padding(tmp_path):
    pixels = plate(256)[0].astype(np.uint16)
    pixels[:100] = 0
    (tmp_path / "in").mkdir()
    write_dicom(tmp_path / "in/a.dcm", pixels, PixelPaddingValue=0)
    rows, _ = planted_centres(tmp_path / "in", tmp_path / "out")
    assert rows.min() > 70  # A defect may hug the edge, as it may any other.


@pytest.mark.parametrize("value", [0, 4095])
def test_a_defect_with_the_paddings_value_stays(tmp_path, value):
    clean, outside = plate()
    stored = np.where(outside, value, clean).astype(np.uint16)
    stored[60:66, 60:66] = value
    pixels = read_image(write_dicom(tmp_path / "a.dcm", stored, PixelPaddingValue=value)).pixels
    assert np.array_equal(pixels[~outside], stored[~outside])
    assert value not in pixels[outside]


@pytest.mark.parametrize(
    ("imager", "stated", "plane"),
    [
        *((0.127, 0.13, "detector"), (0.143, 0.14, "detector"), (0.14, 0.143, "detector")),
        *((0.1, 0.097, "part"), (0.2, 0.19, "part"), (0.139, 0.1, "part")),
    ],
)
def test_rounding_is_no_calibration(tmp_path, imager, stated, plane):
    tags = {"ImagerPixelSpacing": [imager] * 2, "PixelSpacing": [stated] * 2}
    assert read_header(write_dicom(tmp_path / "a.dcm", texture(), **tags)).spacing.plane == plane


def test_bits_at_the_top_of_the_word_are_kept(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", texture() << 4, bits=16, BitsStored=12)
    assert np.array_equal(read_image(path).pixels, texture() << 4)


def test_a_stream_may_be_padded_to_a_block(tmp_path):
    stream = bytes(lossless_jpeg(texture())) + bytes(512)
    path = compress(write_dicom(tmp_path / "a.dcm", texture()), pydicom.uid.JPEGLossless, [stream])
    assert np.array_equal(read_image(path).pixels, texture())


@pytest.mark.parametrize("implicit", [True, False])
def test_a_file_with_hardly_any_tags_is_found_and_read(tmp_path, implicit):
    data = pydicom.Dataset()
    data.update({"Modality": "DX", "Rows": 64, "Columns": 96, "BitsAllocated": 16})
    data.PixelData = texture().tobytes()
    data.save_as(tmp_path / "IM1", implicit_vr=implicit, little_endian=True)
    [sample] = load(tmp_path).samples
    assert np.array_equal(read_image(sample.path).pixels, texture())


def test_a_dicomdir_stands_for_its_folder(tmp_path):
    files = FileSet()
    files.write(tmp_path)
    write_dicom(tmp_path / "IM1", texture())
    dataset = load(tmp_path / "DICOMDIR")
    assert ([each.name for each in dataset.samples], dataset.findings) == (["IM1"], ())


def test_nothing_is_planted_in_padding_and_copies_keep_a_whole_uid(tmp_path):
    clean, _ = plate(256)
    radius = np.hypot(*(np.mgrid[:256, :256] - 128))
    (tmp_path / "in").mkdir()
    stored = np.where(radius > 60, -32768, clean).astype(np.int16)
    write_dicom(tmp_path / "in/1.2.840.7", stored, bits=16, PixelPaddingValue=-32768)
    assert radius[planted_centres(tmp_path / "in", tmp_path / "out")].max() < 63
    assert (tmp_path / "out/1.2.840.7_sim1.tif").exists()
