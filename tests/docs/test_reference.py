"""What any page shows exists: commands, flags, Python names and files."""

import ast
import pkgutil
import re
import shlex

import pytest
import yaml
from typer.main import get_command

from manual import DOCS, ROOT, blocks, commands
from xrayprep_cli.app import build_app
from xrayprep_cli.help import PAGES

COMMANDS = get_command(build_app()).commands
FLAGS = {
    name: {"--help", *(flag for each in command.params for flag in each.opts + each.secondary_opts)}
    for name, command in COMMANDS.items()
}

every_page = pytest.mark.parametrize(
    "page",
    [*sorted(DOCS.rglob("*.md")), ROOT / "README.md", ROOT / "CONTRIBUTING.md"],
    ids=lambda page: page.name,
)


def parse(line):
    """Raise unless the command takes these arguments. Nothing is run."""
    name, *arguments = shlex.split(line, comments=True)
    COMMANDS[name].make_context(name, arguments)


@every_page
def test_the_commands_shown_parse(page):
    for language, _, text in blocks(page):
        for line in commands(text) if language == "sh" else ():
            if shown := re.search(r"(?:^|\s)xrayprep (\w.*?)(?: [|<>] |$)", line):
                parse(shown[1])


@every_page
def test_the_flags_in_the_text_exist(page):
    text = re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))
    of_scripts = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    known = set().union(*FLAGS.values(), re.findall(r'"(--[\w-]+)"', of_scripts))
    for code in re.findall(r"`([^`]+)`", text):
        first = code.removeprefix("xrayprep ").split()[0]
        if first in FLAGS or first.startswith("--"):
            assert set(re.findall(r"(?<!\S)--[\w-]+", code)) <= FLAGS.get(first, known), code


@every_page
def test_the_python_names_shown_exist(page):
    names = re.findall(r"`(xrayprep(?:_detector)?(?:\.(?!toml)\w+)+)", page.read_text("utf-8"))
    for language, _, text in blocks(page):
        for node in ast.walk(ast.parse(text)) if language == "python" else ():
            if isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{each.name}" for each in node.names]
            elif isinstance(node, ast.Attribute):
                names += re.findall(r"^xrayprep[\w.]+$", ast.unparse(node))
    for name in names:
        pkgutil.resolve_name(name)


@every_page
def test_the_files_named_exist(page):
    text = page.read_text(encoding="utf-8")
    folders = "benchmarks|cli|detector|examples|tests|tools|xrayprep"
    named = [ROOT / each for each in re.findall(rf"[` ]((?:{folders})/[\w/.-]*\w)[`/ \n]", text)]
    assert [path for path in named if not path.exists()] == []


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_the_links_of_pages_outside_the_site_hold(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\(([^:)#]*)(?:#([^)]+))?\)", text):
        target = ROOT / (path or name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_site_lists_every_page():
    nav = str(yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"])
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")}
    assert set(re.findall(r"[\w/-]+\.md", nav)) == pages


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_the_required_first_then_panels_then_an_example(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    text = cli(name, "--help").out
    _, *sections = re.split(r"(?m)^(\w[\w ,-]*):\n", text)
    panels = dict(zip(sections[::2], sections[1::2], strict=True))
    assert (sections[0], sections[-2]) == ("Required", "Example") and "Other" not in panels
    rows = {title: re.findall(r"(?m)^  \S", body) for title, body in panels.items()}
    assert len(rows["Required"]) == sum(each.required for each in COMMANDS[name].params)
    assert max(map(len, rows.values())) <= 12
    assert FLAGS[name] <= set(re.findall(r"-[\w-]+|\w+", text)) | {"src"}
    assert max(map(len, text.splitlines())) <= 80
    parse(panels["Example"].strip().removeprefix("xrayprep "))


def test_help_has_no_page_for_a_command_that_is_gone():
    assert list(PAGES) == list(COMMANDS)
