import json
import pkgutil
from html.parser import HTMLParser

import pytest

import heurcache.cli
from heurcache.model import package as hcm
from heurcache.model.metadata import KnownCandidate
from tests import toy

KEY = toy.PROBLEM.key
COMMANDS = [m.name for m in pkgutil.iter_modules(heurcache.cli.__path__) if m.name[0] != "_"]


def item(solver, time_ms):
    """Return one solver's entry in a line of a find-db."""
    return f"{solver}:{time_ms},0,miopenConvolutionFwdAlgoGEMM"


@pytest.fixture
def files(tmp_path):
    """A model that prefers FwdB, one that knows only FwdA, and a database."""
    database = tmp_path / "gfx942130.HIP.fdb.txt"
    database.write_text(
        f"{KEY}={item('FwdA', 1)};{item('FwdB', 4)}\n"
        f"{KEY.replace('-128-', '-127-')}={item('FwdB', 1)};{item('FwdA', 2)}\n"
    )
    only_a = toy.write(tmp_path / "a", candidates=[KnownCandidate("FwdA")])
    return toy.write(tmp_path / "b"), only_a, database


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example(cli, command):
    status, out, _ = cli(command, "--help")
    assert (status, "Example" in out, f"  heurcache {command}" in out) == (0, True, True)


def test_version_and_help(cli):
    assert cli("--version") == (0, f"heurcache {heurcache.__version__}\n", "")
    listed = cli("--help")[1]
    assert all(f"  {command} " in listed for command in COMMANDS)


def test_models_lists_data_and_score_and_goes_on_past_a_bad_file(cli, tmp_path):
    held_out = [{"data": "my.db", "summary": "slowdown 1%"}]
    toy.write(tmp_path, "toy", provenance={"data": ["my.db"]}, held_out=held_out)
    (tmp_path / "toy.mm.hcm").write_bytes(b"")
    status, out, err = cli("models", "--models", tmp_path, "--arch", "toy")
    assert out.splitlines()[1].split() == ["toy", "-", "3", "kB", "my.db", "slowdown", "1%"]
    assert (status, "toy.mm.hcm: it is empty" in err) == (1, True)


def test_verify_tells_good_corrupt_and_missing_models_apart(cli, tmp_path):
    path = toy.write(tmp_path)
    assert cli("verify", tmp_path)[:2] == cli("verify", path)[:2]
    assert cli("verify", path)[1].startswith(f"{path}: ok, 1 test vectors")
    path.write_bytes(hcm.pack(toy.package(seed=1)._replace(metadata=toy.package().metadata)))
    status, _, err = cli("verify", path)
    assert (status, "test vector 1" in err) == (1, True)
    assert cli("verify", tmp_path / "absent.hcm")[0] == 2


def test_eval_scores_models_side_by_side(cli, files):
    prefers_b, only_a, database = files
    _, out, _ = cli(
        "eval", database, "--models", prefers_b.parent, "--arch", "MI300X", only_a, "--json"
    )
    rows = [json.loads(line) for line in out.splitlines()]
    overall = {row["picked_by"]: row["slowdown"] for row in rows if row["group"] == "all"}
    assert overall == pytest.approx(
        {"gfx942.hcm (1)": 1, "gfx942.hcm (2)": 2**0.5 - 1, "fixed order": 2**0.5 - 1}
    )
    assert {row["group"] for row in rows} == {"all", "forward", "fp16", "NCHW"}


@pytest.mark.parametrize(("limit", "status"), [("99%", 1), ("101", 0), ("nan", 2), ("x", 2)])
def test_eval_fails_above_the_maximum_slowdown(cli, files, limit, status):
    result = cli("eval", files[2], "--models", files[0].parent, "--max-slowdown", limit)
    assert result[0] == status
    if status != 2:
        assert result[1].splitlines()[-1].split() == ["300%", KEY, "FwdB", "FwdA"]


def test_eval_with_the_wrong_solver_says_which_records_exist(cli, files, tmp_path):
    status, _, err = cli("eval", files[2], toy.write(tmp_path, solver="Tuned"))
    assert (status, "there are records for no --solver" in err) == (2, True)


def test_the_report_is_self_contained_and_escapes_all_text(cli, files, tmp_path):
    pytest.importorskip("matplotlib")
    model = files[0].rename(tmp_path / "<b>$\\x$.hcm")
    files[2].write_text(f"{KEY}={item('<script>', 1)};{item('FwdB', 4)}\n")
    assert cli("eval", files[2], model, "--report", tmp_path / "out.html")[0] == 0
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out.html").read_text())
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert [given["src"][:15] for _, given in tags if "src" in given] == ["data:image/png;"] * 3
    assert "<script>" in texts
    assert cli("eval", files[2], model, "--report", files[2])[0] == 2


def test_diff_lists_the_costliest_changes_first(cli, files):
    status, out, _ = cli("diff", *files)
    lines = out.splitlines()
    assert (status, lines[0]) == (0, "2 of 2 picks change.")
    assert "from 5 ms to 3 ms" in lines[2]
    assert [line.split()[0] for line in lines[4:]] == ["+100.0%", "-75.0%"]
    assert cli("diff", files[0], files[0], files[2])[1] == "0 of 2 picks change.\n"


def test_diff_on_a_workload(cli, files, tmp_path):
    (tmp_path / "log").write_text(
        "MIOpenDriver convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 -p 1 -q 1 -F 1"
    )
    change = json.loads(cli("diff", *files[:2], tmp_path / "log", "--json")[1])
    assert change == {"problem": KEY, "old": "FwdB", "new": "FwdA", "old_ms": None, "new_ms": None}


def overall(cli, *arguments):
    """Return the first model's name and its figures on all the records."""
    status, out, err = cli("eval", "--json", *arguments)
    assert status == 0, err
    return json.loads(out.splitlines()[0])


def test_eval_borrows_a_model_for_an_arch_that_has_none(cli, files):
    model, _, database = files
    database = database.rename(database.with_name("gfx1031_20.HIP.fdb.txt"))
    assert "--borrow" in cli("eval", database)[2]
    figures = overall(cli, database, "--borrow", "gfx942", "--models", model.parent)
    assert (figures["picked_by"], figures["records"], figures["in_domain"]) == ("gfx942.hcm", 2, 0)


def test_eval_goes_by_the_compute_units_in_the_name_of_a_database(cli, files, tmp_path):
    database, folder = files[2], tmp_path / "models"
    toy.write(folder, trained_compute_units=[304])
    assert overall(cli, database, "--models", folder)["in_domain"] == 1
    database = database.rename(database.with_name("gfx94250.HIP.fdb.txt"))
    assert overall(cli, database, "--models", folder)["in_domain"] == 0
    toy.write(folder, compute_units=80)
    figures = overall(cli, database, "--arch", "gfx942", "--models", folder)
    assert (figures["picked_by"], figures["in_domain"]) == ("gfx942@80.hcm", 1)
