from helpers import labelled, save, shape, texture


def test_counts_sizes_and_areas(tmp_path, cli):
    boxes = [
        shape("pore", points=[(0, 0), (w, h)]) for w, h in ((32, 32), (33, 32), (64, 63), (64, 64))
    ]
    labelled(
        tmp_path / "train/a.tif", 0, [*boxes, shape("crack", "polygon", [(0, 0), (60, 0), (0, 10)])]
    )
    labelled(tmp_path / "val/b.jpg", 1, [], size=(40, 30))
    save(tmp_path / "val/c.tif", texture(2))
    stats = cli("stats", tmp_path, "--json").json
    assert [stats[key] for key in ("images", "annotations", "sound", "unlabelled")] == [3, 5, 1, 1]
    assert stats["classes"] == {"crack": 1, "pore": 4}
    assert stats["sizes"] == {"small": 2, "medium": 2, "large": 1}
    assert stats["by_class"]["crack"]["area"]["total"] == 300
    assert stats["image_sizes"] == {"96x64": 2, "40x30": 1}
    assert stats["bit_depths"] == {"16": 2, "8": 1}
    assert stats["splits"]["val"] == {
        "images": 2,
        "annotations": 0,
        "sound": 1,
        "unlabelled": 1,
        "classes": {"crack": 0, "pore": 0},
    }


def test_a_label_stays_text_in_a_table(tmp_path, cli):
    labelled(tmp_path / "a.tif", 0, [shape("[red]气孔[/]\x1b[2J")])
    assert r"[red]气孔[/]\x1b[2J" in cli("stats", tmp_path).out


def test_bad_files_are_named_and_the_rest_counted(tmp_path, cli):
    labelled(tmp_path / "a.tif")
    (tmp_path / "b.tif").write_text("not an image")
    outcome = cli("stats", tmp_path, "--json")
    assert (outcome.code, outcome.json["images"]) == (2, 1)
    assert "b.tif" in outcome.err
