"""The export, the keys and the rules, against Debian's MIOpen on a stand-in for the GPU."""

import fcntl
import itertools
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import heurcache as hc
from heurcache import ConvProblem
from heurcache.families.conv import CONV
from heurcache.miopen import Advisor, enable, locks
from heurcache.miopen.installation import Installation
from heurcache.miopen.records import Policy
from tests.miopen.folder import A
from tools.check.miopen import (
    check_export,
    check_rules,
    empty_database,
    runnable,
    workload_problems,
)
from tools.real_miopen.layers import random_layers
from tools.real_miopen.process import (
    CARDS,
    FOLDER_VARIABLE,
    MIOpenProcess,
    built_folder,
    card_variables,
    driver_command,
    request,
)

DATA = Path(__file__).parents[3] / "shared" / "data"
# Layers that only a solver of one shape runs, or on which MIOpen once showed a fault of ours.
SPECIAL = hc.ConvProblem.parse_all("""
conv -n 8 -c 3 -H 224 -W 224 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2
conv -n 4 -c 32 -H 79 -W 341 -k 32 -y 5 -x 10 -u 2 -v 2
conv -n 16 -c 3 -H 227 -W 227 -k 96 -y 11 -x 11 -u 4 -v 4
convfp16 -n 1 -c 256 -H 14 -W 14 -k 255 -y 1 -x 1
convfp16 -n 1 -c 255 -H 14 -W 14 -k 256 -y 1 -x 1
convfp16 -n 8 -c 96 -H 28 -W 28 -k 96 -y 7 -x 1 -p 3 -g 96 -I NHWC -f NHWC -O NHWC
""")


@pytest.fixture(scope="module")
def miopen():
    if (folder := built_folder()) is None:
        pytest.skip(f"no real MIOpen: run tools/real_miopen/build.py and set {FOLDER_VARIABLE}")
    return folder


@pytest.fixture(scope="module")
def problems(miopen):
    """The real workloads are added where they are at hand."""
    real = workload_problems(DATA) if DATA.is_dir() else []
    return runnable(miopen, list(dict.fromkeys([*SPECIAL, *random_layers(500, seed=0), *real])))


@pytest.mark.parametrize("mode", ["find", "immediate"])
@pytest.mark.parametrize("arch", CARDS)
def test_miopen_runs_the_exported_pick(miopen, problems, arch, mode):
    result = check_export(miopen, CARDS[arch], problems, mode, Policy())
    assert result.with_a_pick_that_it_has > 150
    assert (result.failed, result.rejected, result.ran_naive) == ([], [], [])
    assert len(result.ran_another_solver) <= 0.005 * result.with_a_pick_that_it_has
    assert result.configurations_loaded > 100 or arch != "gfx942"


@pytest.mark.parametrize("arch", CARDS)
def test_rank_offers_every_solver_that_miopen_accepts(miopen, problems, arch):
    result = check_rules(miopen, arch, problems)
    assert result.not_offered == []
    assert result.refused.total() < (0.01 if arch == "gfx942" else 0.03) * result.offered


def test_with_xnack_no_record_lists_a_solver_that_miopen_refuses_for_it(miopen):
    card = CARDS["gfx90a"]._replace(target="gfx90a:sramecc+:xnack+")
    result = check_export(
        miopen, card, random_layers(100, 0), "immediate", Policy(out_of_domain=True)
    )
    assert result.with_a_pick_that_it_has > 20
    assert (result.failed, result.ran_another_solver) == ([], [])


def test_a_real_log_gives_back_every_one_of_miopens_keys(miopen, problems, tmp_path):
    sizes = itertools.product([(1, 1, 1), (1, 4, 1), (4, 1, 1), (4, 4, 4)], *[(1, 3)] * 4)
    ambiguous = [
        ConvProblem((2, c, h, w), (k, c // g, y, x), 1, (y // 2, x // 2), groups=g, layout=layouts)
        for (c, k, g), h, w, y, x in sizes
        for layouts in ("NHWC", ("NHWC", "NCHW", "NHWC"), ("NCHW", "NHWC", "NCHW"))
    ]
    with MIOpenProcess(miopen, CARDS["gfx942"], tmp_path / "db") as process:
        outcomes = {
            problem: process.run(problem, "immediate") for problem in [*problems, *ambiguous]
        }
    for problem, outcome in outcomes.items():
        assert CONV.as_run_on("gfx942", problem).key == outcome.key
    ran = [outcome for outcome in outcomes.values() if not outcome.failure]
    (log := tmp_path / "run.log").write_text("".join(outcome.log for outcome in outcomes.values()))
    assert {problem.key for problem in hc.read_problems(log)} == {
        outcome.key for outcome in outcomes.values()
    }
    commands = [line for line in log.read_text().splitlines(True) if "MIOpenDriver" in line]
    log.write_text("".join(commands))
    assert "--fil_layout NHCW" in log.read_text()
    assert {problem.key for problem in hc.read_problems(log)} == {outcome.key for outcome in ran}


def test_resnet_50_skips_every_find(miopen, data, cli, tmp_path):
    workload = data / "workloads" / "Resnet50_v1.5_FP16_BS128.txt"
    empty_database(miopen, CARDS["gfx942"], tmp_path)
    assert cli("export", "miopen", workload, "--db", tmp_path)[0] == 0
    assert cli("export", "miopen", workload, "--db", tmp_path, "--check")[0] == 0
    with MIOpenProcess(miopen, CARDS["gfx942"], tmp_path) as process:
        outcomes = [process.run(problem, "find") for problem in hc.read_problems(workload)]
    assert [(outcome.failure, outcome.ran_find) for outcome in outcomes] == [(None, False)] * 59


def test_a_deterministic_job_runs_find_and_not_a_naive_fall_back(miopen, tmp_path):
    shapes = (128, 64, 56, 56), (64, 64, 3, 3)
    problem = ConvProblem(*shapes, 1, 1, dtype="fp16", layout="NHWC", direction="backward_weights")
    empty_database(miopen, CARDS["gfx942"], tmp_path)
    assert Advisor(tmp_path).prepare(problem, immediate=False, runs_find=False).guess
    with MIOpenProcess(miopen, CARDS["gfx942"], tmp_path) as process:
        assert process.run(problem, "find", deterministic=True).ran_find


def test_a_running_miopen_takes_up_a_prepared_record(miopen, tmp_path):
    first, second = (ConvProblem((n, 64, 56, 56), (64, 64, 3, 3), 1, 1) for n in (30, 31))
    with MIOpenProcess(miopen, CARDS["gfx942"], tmp_path) as process:
        assert process.run(first, "find").ran_find
        assert not process.run(first, "find").ran_find  # Its copy of the file is now up to date.
        advisor = Advisor(tmp_path)
        assert advisor.prepare(first).action == "measured"
        advice = advisor.prepare(second, runs_find=False)
        outcome = process.run(second, "find")
    assert (outcome.ran_find, outcome.solver) == (False, advice.guess.solver)


def test_we_take_the_very_lock_files_that_miopen_does(miopen, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    find_db = empty_database(miopen, CARDS["gfx942"], tmp_path / "db")
    (theirs,) = tmp_path.glob(f"**/*{find_db.name}.lock")
    held = locks.DatabaseLocks(find_db.parent, [find_db.name]).held()
    with held, open(theirs, "w") as lock, pytest.raises(BlockingIOError):
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_name_is_learnt_from_one_convolution(miopen, tmp_path, monkeypatch):
    (driver := tmp_path / "rocm" / "bin" / "MIOpenDriver").parent.mkdir(parents=True)
    command = shlex.join(driver_command(miopen))
    driver.write_text(f"#!/bin/sh\necho {request(A, 'find')} | {command}\n")
    driver.chmod(0o755)
    for variable, value in card_variables(CARDS["gfx1030"]).items():
        monkeypatch.setenv(variable, value)
    expected = empty_database(miopen, CARDS["gfx1030"], tmp_path / "other").name
    assert Installation.find(tmp_path / "db").find_db == tmp_path / "db" / expected


def test_a_job_of_changing_sizes_on_32_cold_threads_skips_find_wherever_it_guessed(
    miopen, tmp_path, monkeypatch
):
    """Each convolution goes on to the real MIOpen, at the moment at which PyTorch would send it."""
    torch = pytest.importorskip("torch")
    empty_database(miopen, CARDS["gfx942"], tmp_path)
    hc.default_cache().clear()
    network = torch.nn.Sequential(
        torch.nn.Conv2d(16, 32, 3, padding=1),
        torch.nn.Conv2d(32, 16, 1),
        torch.nn.ConvTranspose2d(16, 8, 2, stride=2),
    )
    actions, outcomes, prepare = {}, {}, Advisor.prepare
    advised, sending, start = threading.local(), threading.Lock(), threading.Barrier(32)

    def recording(self, problem, **options):
        advice = prepare(self, problem, **options)
        actions[problem] = advice.action
        advised.problems.append(problem)
        return advice

    def advise_then_send(*call):
        advised.problems = []
        advise(*call)
        for problem in advised.problems:
            with sending:  # Meanwhile, other threads go on adding guesses.
                outcomes[problem] = process.run(problem, "find")

    def step(side):
        start.wait(60)
        network(torch.ones(2, 16, side, side + 1)).sum().backward()

    monkeypatch.setattr(Advisor, "prepare", recording)
    with (
        MIOpenProcess(miopen, CARDS["gfx942"], tmp_path) as process,
        enable(tmp_path, rehearse=True) as hook,
        ThreadPoolExecutor(32) as pool,
    ):
        advise, hook._watch.on_new_call = hook._watch.on_new_call, advise_then_send
        list(pool.map(step, range(14, 46)))
    assert len(outcomes) == 32 * 8 and not any(outcome.failure for outcome in outcomes.values())
    assert all(outcome.key == problem.key for problem, outcome in outcomes.items())
    ran_find = {problem for problem, outcome in outcomes.items() if outcome.ran_find}
    assert ran_find == {problem for problem, action in actions.items() if action == "find"}
    assert hook.stats().guessed >= 128
    measured = Advisor(tmp_path).user_find_db.measured
    assert {problem.key for problem in ran_find} <= measured.keys()
