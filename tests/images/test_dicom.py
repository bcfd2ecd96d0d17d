import sys

import numpy as np
import pydicom
import pytest

from helpers import opened, shape, texture, write_labelme
from xrayprep import FileError, convert, enhance, load, read_image, split_dataset, validate
from xrayprep.images import Spacing, read_header


def write_dicom(path, pixels, photometric="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
    data.set_pixel_data(pixels, photometric, 12)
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
    with pytest.raises(FileError, match=r"a\.dcm.*\[dicom\]"):
        read_image(path)


def test_the_component_outlives_the_dicom_file(tmp_path):
    for number, split in enumerate(["train", "val"]):
        (tmp_path / "in" / split).mkdir(parents=True)
        tags = {"SoftwareVersions": "DICONDE11", "PatientID": "W1"}
        write_dicom(tmp_path / f"in/{split}/{number}.dcm", texture(number), **tags)
    enhance(tmp_path / "in", tmp_path / "out")
    assert [item.code for item in validate(tmp_path / "out").errors] == ["leak"]
