"""What `heurcache export miopen` says."""

import json
import os
from pathlib import Path

import pytest

from heurcache.miopen import export as exporting
from heurcache.workload import Workload
from tests import fixed
from tests.miopen.folder import (
    CK_WRW,
    FIND,
    GEMM,
    PERF,
    TIMES,
    WEIGHTS,
    A,
    layer,
    solvers_in,
    state,
)


def test_the_command_names_the_file_as_miopen_did_or_says_how(cli, models, tmp_path):
    folder, listed = tmp_path / "db", tmp_path / "net.txt"
    Workload({A: 3, WEIGHTS: 1}).save(listed)

    def run(*more):
        return cli("export", "miopen", listed, "--db", folder, "--models", models, *more)

    def refused(*more):
        status, _, err = run(*more)
        assert status == 2
        return err

    assert "Run this command where PyTorch" in refused("--arch", "MI300X")
    assert not folder.exists()
    folder.mkdir()
    (folder / "gfx950100.HIP.3_5_2_a.ufdb.txt").touch()
    assert "only for gfx950@256" in refused("--arch", "MI300X")
    (folder / f"{FIND}.time").touch()
    assert "only for gfx942@304, gfx950@256" in refused("--arch", "MI300A")
    assert f"--name {FIND}" in refused()
    assert "is for gfx942@304, not gfx950" in refused("--arch", "gfx950", "--name", FIND)
    assert "is no user database's" in refused("--name", "gfx942130.HIP.fdb.txt")
    (folder / "gfx942130_1.1.0.udb").touch()
    status, out, err = run("--arch", "gfx942")
    assert (status, out.partition("\n")[0]) == (0, f"wrote 1 of 2 problems to {folder / FIND}")
    assert f"1  the pick, {CK_WRW}, has an unknown workspace" in out
    assert err.startswith("warning: no system find-db was found")
    assert "perf-db is SQLite" in err
    assert not (folder / f"{FIND}.time").exists()
    assert not (folder / PERF).exists()
    assert json.loads(run("--name", FIND, "--json")[1])["written"] == [A.key]
    assert "no exported line" in run("--undo", "--arch", "gfx950")[2]
    assert run("--undo")[1] == f"removed 1 line from {folder / FIND}\n"


@pytest.fixture
def run(cli, models, db, tmp_path):
    def command(problems, *options):
        Workload(dict.fromkeys(problems, 1)).save(listed := tmp_path / "net.txt")
        return cli("export", "miopen", listed, "--db", db, "--models", models, *options)

    return command


def test_what_is_left_to_find_is_grouped_by_reason(run, models):
    fixed.write(models, TIMES, domain=[{"batch": {"max": 9}}])
    problems = [A, layer(9), WEIGHTS, *map(layer, range(10, 1210))]
    status, out, _ = run(problems)
    assert status == 0
    assert out.splitlines()[2:] == [
        "MIOpen has measured 1 problem already",
        "",
        "Left to Find (--json lists every problem):",
        "  1,200  not in the model's domain (see --out-of-domain): "
        "batch is unlike the training data",
        f"         such as {layer(10)}",
        f"      1  the pick, {CK_WRW}, has an unknown workspace (see --no-immediate)",
        f"         {WEIGHTS}",
    ]
    assert list(map(len, json.loads(run(problems, "--json")[1])["find"].values())) == [1200, 1]


def test_check_writes_nothing_and_fails_while_any_problem_would_run_find(run, db, monkeypatch):
    before = state(db)
    status, out, _ = run([A, layer(9)], "--check")
    assert (status, exporting.NOT_EXPORTED in out) == (1, True)
    assert (state(db), len(os.listdir(db))) == (before, 2)
    run([A, WEIGHTS])
    assert run([A, layer(9)], "--check")[0] == 0
    status, out, _ = run([A, WEIGHTS], "--check")
    assert (status, out.startswith("1 of 2 problems would run Find")) == (1, True)
    monkeypatch.setenv("MIOPEN_FIND_MODE", "normal")
    status, out, _ = run([A], "--check")
    assert (status, "MIOPEN_FIND_MODE=normal makes MIOpen ignore" in out) == (1, True)
    assert run([A], "--check", "--undo")[0] == 2


def test_the_workspace_limit_is_a_size(run, db):
    assert run([A], "--max-workspace", "150kB")[0] == 0
    assert solvers_in(db / FIND, A) == [GEMM]


def test_commands_that_users_saw_go_wrong(cli, data, tmp_path, monkeypatch):
    cases = json.loads((data.parent / "failing-inputs.json").read_text())
    cases = [case for case in cases if case.get("area") == "miopen"]
    if not cases:
        pytest.skip("../shared/failing-inputs.json has no case of MIOpen's")
    for number, case in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        for name, text in case.get("files", {}).items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        (status, out, err), expected = cli(*case["args"]), case["expect"]
        assert status == expected["exit"], err
        if "first_not" in expected:
            assert not json.loads(out)["candidates"][0]["name"].startswith(expected["first_not"])
        for name, text in expected.get("file_has", {}).items():
            assert text in Path(name).read_text()
        for name, text in expected.get("file_lacks", {}).items():
            assert text not in Path(name).read_text()


@pytest.mark.parametrize("solver", ["ConvOclDirectFwdFused", "ConvDirectNaiveConvFwd"])
def test_a_harmful_record_of_an_earlier_export_fails_the_check_and_goes(run, db, solver):
    (db / FIND).write_text(f"{A.key}={GEMM}:0.100000000000,0,x;{solver}:0.200000000000,0,x\n")
    status, out, _ = run([A], "--check")
    assert (status, exporting.HARMFUL in out) == (1, True)
    assert "also replaced or withdrew 1 harmful" in run([layer(4)])[2]
    assert solver not in (db / FIND).read_text()
    assert run([A], "--check")[0] == 0


@pytest.mark.parametrize("rest", ["", "GemmFw", "GemmFwdRest:0.04"])
def test_a_damaged_line_is_no_measurement_and_is_left_as_it_is(run, db, rest):
    (db / FIND).write_text(line := f"{A.key}={rest}\n")
    assert "is damaged; delete that line" in run([A])[1]
    assert ((db / FIND).read_text(), run([A], "--check")[0]) == (line, 1)


def test_check_needs_no_model(run, db):
    name = "gfx120140.HIP.3_6_2_a.ufdb.txt"
    (db / name).write_text((db / FIND).read_text())
    assert run([layer(9)], "--name", name, "--check")[0] == 0
    status, out, _ = run([A], "--name", name, "--check")
    assert (status, "gfx1201@32 has no model" in out) == (1, True)


def test_another_archs_system_database_is_refused(run, tmp_path):
    (other := tmp_path / "gfx90a68.HIP.fdb.txt").touch()
    assert "has no system database of gfx942" in run([A], "--system-db", other)[2]
