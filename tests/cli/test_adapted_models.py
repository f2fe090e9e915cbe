"""`rank`, `explain` and `plan` with the models that `adapt` leaves in a user folder."""

import json

import pytest

from heurcache import ConvProblem
from heurcache.families.conv.solvers.shape import Conv
from heurcache.miopen import adaptation
from heurcache.miopen.installation import Installation
from heurcache.miopen.solver_traits import SolverTraits
from tests import fixed

PROBLEM = ConvProblem((2, 64, 8, 8), (64, 64, 3, 3), padding=1)
NEW_SOLVER, WORKSPACE_BYTES = "ConvTomorrow", 4096
UNHEARD_OF = "gfx1399_48.HIP.4_1_0_abc"
MI300X, NEXT_MI300X = "gfx942130.HIP.3_6_0_abc", "gfx942130.HIP.3_7_0_def"


@pytest.fixture
def db(tmp_path, monkeypatch):
    """MIOpen's default user folder, on a machine whose MIOpen must not be run."""
    folder = tmp_path / "db"
    folder.mkdir()
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(folder))
    monkeypatch.setenv("MIOPEN_SYSTEM_DB_PATH", str(tmp_path / "system"))
    monkeypatch.setattr("heurcache.devices.detection.detect", lambda: None)
    monkeypatch.setattr("heurcache.miopen.installation.probe_database_names", _no_probe)
    (tmp_path / "net.txt").write_text(PROBLEM.key)
    monkeypatch.chdir(tmp_path)
    return folder


def _no_probe():
    pytest.fail("MIOpen was run")


def adapt(db, build):
    """Leave what `adapt` would: a model that picks a new solver, and that solver's workspace."""
    installation = Installation.find(db, name=f"{build}.ufdb.txt")
    installation.find_db.touch()
    folder = adaptation.new_generation(installation)
    fixed.write(folder, {NEW_SOLVER: 0.5, "GemmFwdRest": 1}, arch=installation.device.name)
    traits = SolverTraits()
    for _ in range(3):
        traits.add(Conv(PROBLEM), NEW_SOLVER, WORKSPACE_BYTES, "miopenConvolutionFwdAlgoDirect")
    adaptation.publish(adaptation.Adaptation(folder, traits, [], set(), {}, 0), None)


def planned_pick(cli, *options):
    status, out, err = cli("plan", "net.txt", "--json", *options)
    assert status == 0, err
    return json.loads(out)["problems"][0]["pick"]


def test_a_folder_alone_tells_an_unknown_arch_with_its_solvers_workspace(cli, db):
    adapt(db, UNHEARD_OF)
    document = json.loads(cli("rank", "--db", db, "--json", PROBLEM.key)[1])
    first = document["candidates"][0]
    assert document["arch"] == "gfx1399"
    assert (first["name"], first["workspace_bytes"]) == (NEW_SOLVER, WORKSPACE_BYTES)
    assert f"1. {NEW_SOLVER}" in cli("explain", "--db", db, PROBLEM.key)[1]
    assert planned_pick(cli, "--db", db) == NEW_SOLVER
    limited = cli("explain", "--db", db, "--max-workspace", "1K", PROBLEM.key)
    assert f"1. {NEW_SOLVER}" not in limited[1]
    assert "4,096 bytes" in limited[1] + limited[2]


def test_the_models_tell_their_build_where_no_database_was_copied_with_them(cli, db):
    adapt(db, MI300X)
    (db / f"{MI300X}.ufdb.txt").unlink()
    assert planned_pick(cli, "--db", db) == planned_pick(cli) == NEW_SOLVER


def test_plan_needs_no_flag_for_the_adapted_device_and_rank_does(cli, db):
    adapt(db, MI300X)
    assert planned_pick(cli) == planned_pick(cli, "--arch", "MI300X") == NEW_SOLVER
    assert planned_pick(cli, "--arch", "MI308X") != NEW_SOLVER
    assert planned_pick(cli, "--arch", "gfx90a") != NEW_SOLVER
    assert NEW_SOLVER not in cli("rank", "--arch", "MI300X", PROBLEM.key)[1]


def test_another_build_never_gets_the_adapted_models(cli, db):
    adapt(db, MI300X)
    (db / f"{NEXT_MI300X}.ufdb.txt").touch()
    assert planned_pick(cli, "--arch", "MI300X") != NEW_SOLVER
    assert planned_pick(cli, "--name", f"{MI300X}.ufdb.txt") == NEW_SOLVER
    assert planned_pick(cli, "--db", db / f"{NEXT_MI300X}.ufdb.txt") != NEW_SOLVER
    (db / f"{MI300X}.ufdb.txt").unlink()
    assert planned_pick(cli, "--arch", "MI300X") != NEW_SOLVER
    status, out, err = cli("rank", "--db", db, PROBLEM.key)
    assert (status, NEW_SOLVER in out, "was not adapted" in err) == (0, False, True)


def test_a_missing_folder_is_named(cli, db):
    status, _, err = cli("rank", "--db", db / "absent", PROBLEM.key)
    assert (status, "absent is not a folder" in err) == (2, True)


def test_a_later_radeon_is_told_to_adapt_and_not_to_borrow(cli):
    for arch, may_borrow in [("gfx1201", False), ("gfx1100", False), ("gfx1031", True)]:
        status, _, err = cli("rank", "--arch", arch, PROBLEM.key)
        assert (status, "heurcache adapt" in err, "--borrow" in err) == (2, True, may_borrow)
