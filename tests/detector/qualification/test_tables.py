import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest

from pod_coverage import Design, study
from xrayprep import ReadOptions
from xrayprep.errors import InputError
from xrayprep_detector import qualify
from xrayprep_detector.qualification.hit_miss_table import read_table
from xrayprep_detector.qualification.pod import probability_of_detection

ROWS = [(0.5, False), (1.25, True), (2.0, True)]
TRIALS = study(Design(100), np.random.default_rng(0))


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "trials.csv").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def hundred(table):
    return table("size (mm),hit\n" + "".join(f"{t.size!r},{t.hit:d}\n" for t in TRIALS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("size,hit\n0.5,0\n1.25,1\n2,1", ""),
        ("length_inch,hit\r0.5,0.0\r1.25,1.0\r2,1.0\r", "in"),
        ("sep=;\r\nLength (mm);Found?;\r\n0,5;FALSCH;\r\n;;\r\n1,25;WAHR;\r\n2;WAHR;\r\n", "mm"),
        ('Crack size, hit or miss\n\nHit/Miss,Size in µm\nMiss,"0,5"\nHit,"1,25"\nhit,2\n', "µm"),
        (
            "Flaw ID\ta [mm]\tDetected\tDefect type\nA\t.5\tno\tx\nB\t1.25\tYes\tx\nC\t2e0\ty\tx",
            "mm",
        ),
        ("size,result\n(mm),\n0.5,not found\nsize,result\n1.25,found\n2,found\n", "mm"),
        (",flawSize,isHit\n0,0.5 mm,False\n1,1.25mm,True\n2,2 mm,True\n", "mm"),
        ("Lfd. Nr.;Länge [mm];Gefunden\n1;0,5;nein\n2;1,25;ja\n3;2;ja\n", "mm"),
        ("Plate thickness (mm),size,Found (0 = not found)\n9,.5,0\n9,1.25,1\n9,2,1\n", ""),
        ("size  hit\n0.5   0\n1.25  1\n2     1\n", ""),
    ],
)
def test_a_table_is_read_however_it_was_saved(table, text, unit, encoding):
    read = read_table(table(text, encoding))
    assert ([(each.size, each.hit) for each in read.rows], read.unit) == (ROWS, unit)


@pytest.mark.parametrize("header", ["", "Nr;Maß mm;Befund\n"])
def test_columns_name_what_the_header_does_not(table, header):
    path = table(f"{header}a;0,5;nein\nb;1,25;ja\nc;2;ja\n", "cp1252")
    assert [(t.size, t.hit) for t in read_table(path, "_,size,hit", "cp1252").rows] == ROWS


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "it is empty"),
        ("size,hit\n", "no row"),
        ("x,y\n1,1\n", "--columns size,hit"),
        ("length,depth,hit\n1,2,1\n", "'length' and 'depth' could each be the size"),
        ("size,trials,hits\n1,5,1\n", "'trials' may count trials"),
        ("size,Expected result,Result\n1,1,0\n", "'Expected result' or 'Result' may be no hit"),
        ("size,Detected,False detection\n1,0,1\n", "may be no hit"),
        ("size,NotFound\n1,1\n", "may be no hit"),
        ("size,hit A,hit B\n1,1,\n2,1,1\n", "empty cells and no miss"),
        ("Inspector,size,hit\nA,1,0\nA,2,1\nB,2,1\nB,1,1\n", "each 'Inspector' has the same sizes"),
        ("size,hit\nnan,1\n-1,0\n", "line 2: the size 'nan' .*\n.*line 3: the size '-1'"),
        ("size,hit\n1,2\n2,\n", "line 2: '2' is neither.*\n.*line 3: '' is neither"),
        ("size,hit\n1,1\n0,1,1\n", "line 3: it has more cells"),
        ("size;hit\n900;0\n1,250;1\n", "line 3: '1,250' may be a decimal or a thousand"),
        ("size;hit\n900;0\n1.250;1\n", "line 3: '1.250' may be a decimal or a thousand"),
        ("size (mm),hit\n1,0\n2 in,1\n", "in and mm"),
        ("part,size,hit\nA,1,0\n,2,1\n", "line 3: its part or flaw is not named"),
    ],
)
def test_what_cannot_be_read_is_named(table, text, said):
    with pytest.raises(InputError, match=said) as caught:
        read_table(table(text))
    assert "trials.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "trials", "flaws", "parts"),
    [
        ("size,hit\n1,0\n1,1\n2,1\n", 3, 3, 3),
        ("flaw,size,hit\nA,1,0\nA,1.1,1\nB,2,1\n", 3, 2, 2),
        ("ID,size,hit\nA,1,0\nA,1.1,1\nB,2,1\n", 3, 2, 2),
        ("Specimen,size,hit\nA,1,0\nA,1,1\nA,2,1\n", 3, 2, 1),
        ("Bauteil;Fehler-Nr.;Größe;Treffer\nA;1;1;0\nA;1;1,1;1\nA;2;2;1\n", 3, 2, 1),
        ("Sample,size,hit\nA,1,0\nA,1,1\nA,2,1\n", 3, 2, 1),
        ("part,flaw,size,hit\nA,1,1,0\nB,1,1,1\nB,2,1,1\n", 3, 3, 2),
        ("size,hit 1,hit 2\n1,0,1\n2,1,\n", 3, 2, 2),
    ],
)
def test_views_of_one_flaw_count_once(table, text, trials, flaws, parts):
    result = qualify(table(text))
    assert (result.found.total, result.flaws, result.flawed_parts) == (trials, flaws, parts)


def test_rows_of_size_zero_give_the_false_calls_and_the_sound_parts(table):
    result = qualify(table("part,size,hit\nA,0,1\nA,0,0\nB,0,0\nC,1,0\nC,0,0\nD,2,1\nD,1,0\n"))
    assert (result.false_calls, result.opportunities, result.found.total) == (1, 4, 3)
    assert (result.sound_rejected.count, result.sound_rejected.total) == (1, 2)
    assert (result.defective_passed.count, result.defective_passed.total) == (1, 2)


def test_inspectors_do_not_make_up_for_each_others_misses(table):
    result = qualify(table("size,hit 1,hit 2\n" + "1,1,0\n2,0,1\n3,1,1\n"))
    assert (result.defective_passed.count, result.defective_passed.total) == (2, 3)
    assert result.subject.settings == {"columns": "size: size; hit: hit 1; hit: hit 2"}


def test_a_bound_from_few_parts_says_so(table):
    def notes(parts):
        rows = "".join(f"{at % parts},{at + 1},1\n" for at in range(30))
        return " ".join(qualify(table(f"part,size,hit\n{rows}")).notes)

    assert "in only 3 parts" in notes(3) and not notes(10)


def test_the_report_has_the_figures_and_the_hash(cli, hundred, tmp_path):
    result = cli("qualify", hundred, "-o", tmp_path / "out", "--json")
    pod, digest = probability_of_detection(TRIALS), hashlib.sha256(hundred.read_bytes()).hexdigest()
    figures = [result.json[key] for key in ("a50", "a90", "a90_95")]
    assert result.code == 0 and figures == pytest.approx([pod.a50, pod.a90, pod.a90_95])
    assert json.loads((tmp_path / "out/qualification.json").read_text()) == result.json
    page = (tmp_path / "out/qualification.html").read_text(encoding="utf-8")
    assert digest in page and f"a90/95 = {pod.a90_95:.4g} mm" in page
    assert not any(word in page for word in ("<script", "src=", "href=", "planted"))


def test_names_stay_text_in_the_report(table, tmp_path):
    path = table("<b>,1,0\n<img>,2,1\n")
    qualify(path, output=tmp_path / "out", read=ReadOptions(columns="part,size,hit"))
    page = (tmp_path / "out/qualification.html").read_text(encoding="utf-8")
    assert "&lt;img&gt;" in page and "<img>" not in page and "Too little evidence" in page


def test_a_required_size_is_a_gate_on_the_bound(cli, hundred):
    pod = probability_of_detection(TRIALS)
    for size, code in ((pod.a90_95 * 1.001, 0), (pod.a90_95 * 0.999, 1)):
        for spelt in (size, f"{size / 25.4}in", f"{size * 1000}um"):
            assert cli("qualify", hundred, "--max-a90-95", spelt).code == code
    assert cli("qualify", hundred, "--max-a90-95", "12px").code == 2


def test_too_little_evidence_fails_the_gate(cli, table):
    def gate(flaws, *flags):
        return cli("qualify", table("size,hit\n" + "1,1\n" * flaws), *flags)

    assert gate(28).code == 0 and gate(29, "--min-found", 0.9).code == 0
    for flags, said in (
        (("--min-found", 0.9), "it takes 1 more flaw without a miss"),
        (("--max-passed", 0.1), "it takes 1 more defective part without a pass"),
        (("--max-rejected", 0.01), "there is no sound part; it takes 299 more"),
        (("--max-a90-95", 100), "the evidence gives none"),
    ):
        result = gate(28, *flags)
        assert result.code == 1 and said in result.out


@pytest.mark.parametrize(
    "flags", ["--min-found 90", "--max-a90-95 big", "--plant", "--threshold 0", "--columns size,x"]
)
def test_a_flag_that_cannot_apply_is_refused(cli, hundred, flags):
    result = cli("qualify", hundred, *flags.split())
    assert result.code == 2 and flags.split()[0] in result.err


def test_a_table_needs_only_the_plain_install(hundred, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnxruntime', 'safetensors']));"
        "from xrayprep_cli.main import run; sys.exit(run(sys.argv[1:]))"
    )
    subprocess.run(
        [sys.executable, "-c", script, "qualify", hundred, "-o", tmp_path / "o"], check=True
    )
