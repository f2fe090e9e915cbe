import json
import os
import tempfile
from functools import partial

import pytest

from heurcache.cli import stress
from heurcache.model.package import pack
from heurcache.stress.report import SCENARIOS, StressOptions
from heurcache.stress.targets import DEFAULT_SOLVER, choose, with_second_model
from tests import toy
from tests.formats.miopen import sets


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_the_real_cache_passes_every_scenario_on_the_shipped_models(cli):
    status, out, err = cli("stress", "--rounds", 2, "--seed", 7, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["findings"], report["seed"]) == (0, True, [], 7)
    assert [(model["arch"], model["solver"]) for model in report["models"]] == [
        ("gfx942", DEFAULT_SOLVER),
        ("gfx950", DEFAULT_SOLVER),
    ]
    scenarios = {scenario["name"]: scenario for scenario in report["scenarios"]}
    assert list(scenarios) == list(SCENARIOS)
    assert all(scenario["rounds"] or scenario["skipped"] for scenario in scenarios.values())
    latch = scenarios["latch"]
    assert (latch["rounds"], latch["loads"], latch["calls"]) == (4, 4, 4 * 32 * (1 + 8))
    assert 0 < report["p50_us"] <= report["p99_us"]
    assert "seed 7] latch" in err


def test_it_runs_on_miopens_files_and_leaves_nothing_changed(cli, tmp_path, monkeypatch):
    models, scratch = tmp_path / "models", tmp_path / "scratch"
    models.mkdir(), scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    sets.write_two_tower(models)
    sets.write_tunanet(models, "gfx90a")
    before = snapshot(models)
    options = ("--scenario", "churn,damaged", "--threads", 4, "--rounds", 2)
    status, out, _ = cli("stress", "--models", models, *options)
    assert status == 0, out
    assert f"model: gfx90a, from {models}" in out
    assert "loads  calls  calls/s  p50 us  p99 us" in out
    assert snapshot(models) == before
    assert not os.listdir(scratch)


def test_a_duration_ends_a_run_that_has_no_rounds(cli, toys):
    options = ("--scenario", "churn", "--threads", 2, "--duration", 0.01, "--json")
    status, out, _ = cli("stress", "--models", toys, *options)
    assert (status, json.loads(out)["rounds"]) == (0, 1)


def test_a_finding_gives_status_1_and_the_run_goes_on(cli, toys, monkeypatch):
    monkeypatch.setattr(
        stress, "StressOptions", partial(StressOptions, cache="tests.stress.broken:LosesHits")
    )
    options = ("--scenario", "churn", "--scenario", "latch", "--threads", 2, "--rounds", 1)
    status, out, _ = cli("stress", "--models", toys, *options)
    results = {line.split()[0]: line.split()[-1] for line in out.splitlines() if line.strip()}
    assert (status, results["churn"], results["latch"]) == (1, "BROKEN", "ok")
    assert "churn, round 1: " in out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--threads", 0), "--threads"),
        (("--iterations", 10**9), "--iterations"),
        (("--rounds", 0), "--rounds"),
        (("--duration", "nan"), "--duration"),
        (("--deadline", -1), "--deadline"),
        (("--scenario", "lach"), "not one of latch"),
        (("--arch", "gfx1"), "Archs with models"),
        (("--arch", "gfx942", "--solver", "None"), "gfx942.None.hcm"),
        (("--solver", "../x"), "not a solver's name"),
    ],
)
def test_bad_input_gives_one_message(cli, options, cause):
    status, out, err = cli("stress", *options)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("content", [b"junk", pack(toy.package("gfx950"))], ids=["junk", "renamed"])
def test_a_damaged_model_is_bad_input_and_not_a_finding(cli, tmp_path, content):
    (tmp_path / "gfx942.hcm").write_bytes(content)
    status, _, err = cli("stress", "--models", tmp_path, "--threads", 2)
    assert status == 2
    assert f"error: {tmp_path / 'gfx942.hcm'}: " in err


def test_the_options_choose_the_models(tmp_path):
    for arch, solver in [("gfx942", None), ("gfx942", "mm"), ("sm90", "mm")]:
        toy.write(tmp_path, arch, solver)

    def chosen(archs, solver):
        return [(str(key.arch), key.solver) for key in choose([tmp_path], archs, solver)]

    assert chosen(["MI300X"], None) == [("gfx942", None), ("gfx942", "mm")]
    assert chosen([], "mm") == [("gfx942", "mm"), ("sm90", "mm")]
    assert chosen(["gfx942"], "mm") == [("gfx942", "mm")]
    pair = with_second_model(choose([tmp_path], ["gfx942"], "mm"))
    assert [str(key.arch) for key in pair] == ["gfx942", "gfx950"]
