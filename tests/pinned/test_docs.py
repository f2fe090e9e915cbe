"""The README and the pages under docs/ agree with the code and with each other."""

import re
import shlex
import tomllib

import pytest

from tests.pinned.pins import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS_PAGE = ROOT / "docs" / "reference" / "commands.md"
MAINTAINING_PAGE = ROOT / "docs" / "maintaining.md"
VARIABLE = re.compile(r"\bHEURCACHE_[A-Z_]+")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    """Return a page's text without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readmes_command_prints_what_the_readme_shows(cli):
    arguments = re.search(r"heurcache (rank .*)", README)[1]
    shown = re.search(r"```text\n(.*?)```", README, re.DOTALL)[1]
    status, out, _ = cli(*shlex.split(arguments))
    number = r"-?\d+\.\d+"
    assert (status, re.sub(number, "", out).split()) == (0, re.sub(number, "", shown).split())
    figures = [[float(figure) for figure in re.findall(number, text)] for text in (out, shown)]
    assert figures[0] == pytest.approx(figures[1], abs=0.011)


@each_page
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        code = compile(example, page.name, "exec")
        if not example.startswith("# Needs"):
            try:
                exec(code, names)
            except ModuleNotFoundError as error:
                if error.name.startswith("heurcache"):
                    raise
                pytest.importorskip(error.name)  # The example needs an optional dependency.


@each_page
def test_a_pages_commands_use_only_options_that_exist(page, cli):
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    for command, rest in re.findall(r"\bheurcache ((?:export )?[a-z]+) (.*)", text):
        status, usage, _ = cli(*command.split(), "--help")
        options = re.findall(r"(?<!\S)--[a-z-]+", re.sub(r'".*?"|[#|].*', "", rest))
        unknown = [option for option in options if f"{option} " not in usage]
        assert (status, unknown) == (0, [])


@each_page
def test_a_pages_relative_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_the_readme_links_to_every_page(page):
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in README


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    """A path is relative to the repository or to the package."""
    paths = re.findall(r"(?<![\w./])(?:\w+/)+\w+\.py\b", page.read_text())
    folders = (ROOT, ROOT / "heurcache")
    missing = [path for path in paths if not any((folder / path).exists() for folder in folders)]
    assert missing == []


def test_the_documented_environment_variables_are_those_in_the_source():
    in_source = set()
    for folder in ("heurcache", "tools"):
        for path in (ROOT / folder).rglob("*.py"):
            in_source.update(VARIABLE.findall(path.read_text()))
    assert set(VARIABLE.findall(COMMANDS_PAGE.read_text())) == in_source


def test_the_table_of_layers_matches_the_import_contract():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = settings["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    expected = {}
    for level, packages in enumerate(layers, start=1):
        for package in packages.split("|"):
            expected[package.strip()] = level
    rows = re.findall(r"^\| (\d+) \| `(\w+)", MAINTAINING_PAGE.read_text(), re.MULTILINE)
    assert {package: int(level) for level, package in rows} == expected
