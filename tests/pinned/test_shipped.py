"""The shipped models, and the README's promises about them."""

import re
import shlex
from pathlib import Path

import pytest

import heurcache as hc
from heurcache.cache.locate import available
from heurcache.cache.settings import SHIPPED
from heurcache.model.model import metadata_of
from heurcache.ranking.verification import verify
from tests.toy import PROBLEM

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
ENOUGH_TO_TELL = 30  # Records; a source may hold only a dozen for some solver.
# It rests on gfx942's records, as docs/reference/config-models.md says.
FEW_RECORDS = {"gfx950.ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC": 10}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("key", available([SHIPPED]), ids=str)
def test_a_shipped_model_is_small_sound_credited_and_scored(key):
    """What it answers is checked in tests/pinned."""
    model = hc.ModelCache([SHIPPED]).get_model(str(key.arch), key.solver)
    metadata = metadata_of(model)
    assert model.path.stat().st_size <= 1_000_000
    assert verify(model) > 0
    assert metadata.provenance["credit"]
    scored = max(entry["model"]["records"] for entry in metadata.held_out)
    assert scored >= FEW_RECORDS.get(model.path.stem, ENOUGH_TO_TELL)


@pytest.mark.parametrize("arch", ["gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030"])
def test_a_forward_2d_problem_gets_only_solvers_that_could_serve_it(arch):
    ranking = hc.rank(arch, PROBLEM)
    assert len(ranking.names) > 1
    assert not [name for name in ranking.names if re.search("Bwd|Wr[wW]|3D|1x1", name)]
    for time_ms, reason in zip(ranking.times_ms, ranking.reasons, strict=True):
        assert "no score" in reason if reason else 0 < time_ms < 1e4


def test_the_readmes_command_prints_what_the_readme_shows(cli):
    arguments = re.search(r"bin/heurcache (rank .*)", README)[1]
    shown = re.search(r"```text\n(.*?)```", README, re.DOTALL)[1]
    status, out, _ = cli(*shlex.split(arguments))
    number = r"-?\d+\.\d+"
    assert (status, re.sub(number, "", out).split()) == (0, re.sub(number, "", shown).split())
    figures = [[float(one) for one in re.findall(number, text)] for text in (out, shown)]
    assert figures[0] == pytest.approx(figures[1], abs=0.011)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
                pytest.importorskip(error.name)  # An extra.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_use_only_options_that_exist(page, cli):
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    for command, rest in re.findall(r"\bheurcache ((?:export )?[a-z]+) (.*)", text):
        status, usage, _ = cli(*command.split(), "--help")
        options = re.findall(r"(?<!\S)--[a-z-]+", re.sub(r'".*?"|[#|].*', "", rest))
        assert (status, [one for one in options if f"{one} " not in usage]) == (0, [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_the_readme_leads_to_it(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in README
