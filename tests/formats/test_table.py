"""Box tables: headers, delimiters, `--columns` and GDXray."""

import pytest

import xrayprep
from formats.files import boxes, codes, image, messages, put, read

PORE = {"a.png": [("pore", 10, 20, 30, 5)]}


def one(folder, text, name="boxes.csv", encoding="utf-8", **options):
    image(folder / "images/a.png")
    put(folder / name, text, encoding)
    return read(folder, **options)


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,50,pore,10,20,40,25\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "pore,10,20,30,5,a.png,100,50",
        "image_id,x,y,width,height,label\r\n\r\na,10,20,30,5,pore\r\n,,,,,\r\n",
        "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,pore,1,0.1,0.4,0.4,0.5",
        "image,class,x_center,y_center,w,h\na.png,pore,0.25,0.45,0.3,0.1",
        "image,x0,y0,x1,y1,flaw\na.png,10,20,40,25,pore",
        "Film;X_px;Y_px;Width_px;Height_px;Angle;Defect Class\na.png;10;20;30;5;0,0;pore",
        "sep=;\nPores of May;;\n"
        "File;Defect;X1 (px);Y1 (px);X2 (px);Y2 (px)\na.png;pore;10,0;20;40,00;25",
        'path\tname\tleft\ttop\tright\tbottom\n"C:\\old\\a.png"\tpore\t10\t20\t40\t25',
        '\ufeff"image", "label", "x1", "y1", "x2", "y2"\n"images/a.png", "pore", 40, 25, 10, 20',
    ],
)
def test_usual_headers(tmp_path, text):
    dataset = one(tmp_path, text)
    assert (boxes(dataset), codes(dataset), dataset.format) == (PORE, [], "table")


@pytest.mark.parametrize(
    "text",
    [
        "image,x1,y1,x2,y2,x3,y3,x4,y4\na.png,10,10,30,12,28,40,8,38",
        "image,cx,cy,w,h,angle\na.png,50,25,30,5,90",
        "image,x (mm),y (mm),w (mm),h (mm)\na.png,10,10,3.5,4",
        "image,x [%],y [%],w [%],h [%]\na.png,10,10,3.5,4",
    ],
)
def test_turned_boxes_and_other_units_are_not_misread(tmp_path, text):
    dataset = one(tmp_path, text, unlabelled_as_sound=True)
    assert list(boxes(dataset).values()) == [None]
    assert [item.severity for item in dataset.findings] == ["error"]


def test_a_spreadsheet_saved_as_unicode_text(tmp_path):
    text = "Image\tClass\tXmin\tYmin\tXmax\tYmax\r\na.png\tpore\t10\t20\t40\t25\r\n"
    assert boxes(one(tmp_path, text, "boxes.txt", "utf-16")) == PORE


def test_a_row_of_missing_values_is_sound(tmp_path):
    text = "image,label,x1,y1,x2,y2\na.png,No finding,NaN,NaN,NaN,NaN"
    assert boxes(one(tmp_path, text)) == {"a.png": []}


def test_other_text_files_do_not_disturb_a_table(tmp_path):
    put(tmp_path / "protocol.txt", "Prüfer: Müller", "cp1252")
    dataset = one(tmp_path, "image,label,x1,y1,x2,y2\na.png,pore,10,20,40,25")
    assert (boxes(dataset), codes(dataset)) == (PORE, [])


def test_a_ground_truth_that_names_its_images_is_an_ordinary_table(tmp_path):
    image(tmp_path / "images/b.png")
    dataset = one(tmp_path, "image label x1 y1 x2 y2\na.png pore 10 20 40 25", "ground_truth.txt")
    assert boxes(dataset) == PORE | {"b.png": None}


def test_a_readme_is_no_table(tmp_path):
    put(tmp_path / "README.txt", "made in 2020 by 3 people\n")
    dataset = one(tmp_path, "a 10 20 40 25 pore", "b.txt", columns="image,x1,y1,x2,y2,label")
    assert (boxes(dataset), codes(dataset)) == (PORE, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [("labels/b.csv", "image,x1,y1,x2,y2\n7,10,20,40,25"), ("ground_truth.txt", "7 11 40 21 25")],
)
def test_numbers_find_images_in_another_folder(tmp_path, name, text):
    image(tmp_path / "images/0007.png")
    put(tmp_path / name, text)
    assert boxes(xrayprep.load(tmp_path)) == {"0007.png": [("defect", 10, 20, 30, 5)]}


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("b.csv", "a.png,10,20,40,25,pore", "image,x1,y1,x2,y2,label"),
        ("b.csv", "Bild;Nr;Art;l;r;o;u\na;7;pore;10;40;20;25", "image,_,label,x1,x2,y1,y2"),
        ("b.txt", "  pore   a.png 10 20  30 5\n", "class,filename,x,y,w,h"),
        ("boxes/a.txt", "10 20 40 25 pore\n", "x1,y1,x2,y2,label"),
    ],
)
def test_columns(tmp_path, name, text, columns):
    dataset = one(tmp_path, text, name, columns=columns)
    assert (boxes(dataset), codes(dataset)) == (PORE, [])
    unread = read(tmp_path, unlabelled_as_sound=True)
    assert (boxes(unread), codes(unread)) == ({"images/a.png": None}, ["labels-unread"])


@pytest.mark.parametrize("columns", ["image,x1,y1,x2", "image,x1,y1,x2,y2,lable", "x1,x1,y1,x2,y2"])
def test_columns_that_cannot_work(tmp_path, columns):
    with pytest.raises(xrayprep.UsageError, match="--columns"):
        one(tmp_path, "a.png,1,2,3,4", columns=columns)


HEAD = "image,label,x1,y1,x2,y2\n"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.png,pore,10,20,40", "line 2: it has too few cells"),
        ("a.png,pore,10,20,40,n/a", "y2 'n/a' is not a number"),
        ("a.png,pore,10,20,40,nan", "is not a number"),
        ("a.png,pore,10,20,40,", "is not a number"),
        ("a.png,,10,20,40,25", "no class"),
        ("a.png,pore,,,,", "tagged 'pore'"),
        ("a.png,pore,10,5,20,5,40,5,25,5", "more cells"),
        (",pore,10,20,40,25", "names no image"),
        ("a.png,pore", "tagged 'pore'"),
    ],
)
def test_bad_rows_are_named_and_never_sound(tmp_path, row, cause):
    dataset = one(tmp_path, HEAD + row, unlabelled_as_sound=True)
    assert boxes(dataset) == {"a.png": None} and cause in messages(dataset)


def test_fractions_without_a_clear_origin_are_refused(tmp_path):
    dataset = one(tmp_path, "image,x,y,w,h\na.png,0.25,0.45,0.3,0.1")
    assert boxes(dataset) == {"a.png": None} and "--columns" in messages(dataset)


def test_a_table_in_a_code_page_asks_for_it(tmp_path):
    text = HEAD + "a.png,Lunker ä,10,20,40,25"
    assert "--encoding" in messages(one(tmp_path, text, encoding="cp1252"))
    assert read(tmp_path, encoding="cp1252").classes == ("Lunker ä",)


def test_an_empty_box_is_sound_and_no_row_is_unlabelled(tmp_path):
    for name in "bc":
        image(tmp_path / f"images/{name}.png")
    dataset = one(tmp_path, HEAD + "a.png,,,,,\nb.png,OK,,,,\nd.png,pore,1,1,5,5")
    assert boxes(dataset) == {"a.png": [], "b.png": [], "c.png": None}
    assert codes(dataset) == ["image-missing"]


@pytest.mark.parametrize(("score", "by_model"), [("0,8", True), ("87%", True), ("1,0", False)])
def test_a_score_marks_a_model_however_it_is_written(tmp_path, score, by_model):
    [sample] = one(tmp_path, f"image;x1;y1;x2;y2;score\na.png;1;1;5;5;{score}")
    assert ("model-labelled" in sample.provenance) == by_model


@pytest.mark.parametrize("name", ["ground_truth.txt", "boxes.csv", "annotations.xml"])
def test_an_empty_export_makes_no_image_sound(tmp_path, name):
    image(tmp_path / "C0001_0001.png")
    put(tmp_path / name, "")
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert boxes(dataset) == {"C0001_0001.png": None}
    assert [item.path for item in dataset.findings] == [str(tmp_path / name)]


def test_splits_scores_and_the_default_output(tmp_path):
    image(tmp_path / "in/b.png")
    text = "image,x1,y1,x2,y2,split,score\na.png,1,1,5,5,train,0.8\nb.png,1,1,5,5,valid,"
    a, b = one(tmp_path / "in", text).samples
    assert (a.split, a.provenance, b.split, b.provenance) == (
        "train",
        ("model-labelled",),
        "val",
        (),
    )
    assert xrayprep.convert(tmp_path / "in", tmp_path / "out").dataset.format == "coco"


def test_gdxray(tmp_path):
    for name in ("C0001_0001", "C0001_0002", "C0002_0001", "C0009_0001"):
        image(tmp_path / name[:5] / f"{name}.png")
    rows = [(1, 11, 40, 21, 25), (1, 95, 104, 1, 2), (7, 1, 2, 3, 4)]
    text = "".join("".join(f"   {value:.7e}" for value in row) + "\n" for row in rows)
    table = put(tmp_path / "C0001/ground_truth.txt", text)
    put(tmp_path / "C0002/ground_truth.txt", "1\t2\t3\t4\t5\r\n")
    dataset = xrayprep.load(tmp_path)
    assert boxes(dataset) == {
        "C0001/C0001_0001.png": [("defect", 10, 20, 30, 5), ("defect", 94, 0, 6, 2)],
        "C0001/C0001_0002.png": [],
        "C0002/C0002_0001.png": [("defect", 1, 3, 2, 2)],
        "C0009/C0009_0001.png": None,
    }
    assert "1 absent image" in messages(dataset)
    assert len(xrayprep.load(table).samples) == 2


@pytest.mark.parametrize("text", ["1 2 3 4", "1 11 40 21 25 3", "x 11 40 21 25", "1.5 11 40 21 25"])
def test_a_ground_truth_of_another_kind_makes_nothing_sound(tmp_path, text):
    image(tmp_path / "C0001_0001.png")
    put(tmp_path / "ground_truth.txt", text)
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"C0001_0001.png": None}, ["label-malformed"])
