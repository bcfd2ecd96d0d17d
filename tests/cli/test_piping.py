import pytest

from helpers import save, texture


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf16_list_of_paths_is_refused(cli, tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.tif", texture())
    outcome = cli("stats", "-", stdin="a.tif\r\n".encode(encoding))
    assert outcome.code == 2 and "UTF-16" in outcome.err
    assert cli("stats", "-", stdin="a.tif\0").code == 0
