"""`heurcache adapt`, on a small made-up MIOpen. Only these tests ever see its models."""

import itertools
import json
import shutil
import threading
import zlib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from heurcache import ConvProblem, ModelCache
from heurcache.families.conv.keys import format_perf_key
from heurcache.miopen import Advisor
from heurcache.miopen.adapt import workers
from heurcache.miopen.adapt.one_model import ModelTask
from heurcache.miopen.adaptation import adapted_folders, read_adaptation
from heurcache.miopen.installation import Installation
from heurcache.training.learners.base import TrainingJob
from tests.miopen.folder import CK, FIND, GEMM, GTC, NAIVE, PERF, A, B

pytest.importorskip("torch")

STEM = "gfx1310c0"
BUILD = f"{STEM}.HIP.3_9_0_abc"
WIDE = "ConvWide"


def conv(channels, side, batch=2):
    return ConvProblem((batch, channels, side, side), (channels, channels, 3, 3), padding=1)


def im2col_bytes(problem):
    _, channels, height, width = problem.input_shape
    return 4 * channels * 9 * height * width


def line(problem):
    """A solver that we have never heard of wins the wide layers, and GEMM the narrow ones."""
    wide_ms = 1 if problem.input_shape[1] >= 128 else 4
    items = (
        f"{WIDE}:{wide_ms},{im2col_bytes(problem)},miopenConvolutionFwdAlgoNovel",
        f"{GEMM}:2,{im2col_bytes(problem)},miopenConvolutionFwdAlgoGEMM",
        f"{GTC}:9,0,miopenConvolutionFwdAlgoImplicitGEMM",
        f"{NAIVE}:90,0,miopenConvolutionFwdAlgoDirect",
    )
    return f"{problem.key}={';'.join(items)}\n"


CHANNELS = [*range(8, 72, 4), *range(192, 320, 8)]
PROBLEMS = list(itertools.starmap(conv, itertools.product(CHANNELS, range(8, 40, 2), (1, 2))))


@pytest.fixture(autouse=True)
def _brief_training(monkeypatch):
    adjusted = TrainingJob.adjusted
    monkeypatch.setattr(
        TrainingJob, "adjusted", lambda job, base: adjusted(job, base)._replace(steps=100, batch=32)
    )
    monkeypatch.setattr("heurcache.training.folds.FOLDS", 2)
    monkeypatch.setattr(
        "heurcache.training.folds._fold_of_group", lambda group: zlib.crc32(group.encode()) % 2
    )
    monkeypatch.setattr("heurcache.training.learners.solver.start._REHEARSED_PROBLEMS", 300)


@pytest.fixture
def user(tmp_path):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / f"{BUILD}.ufdb.txt").touch()
    return tmp_path / "user"


@pytest.fixture
def measured(tmp_path):
    path = tmp_path / "node2.txt"
    path.write_text("".join(map(line, PROBLEMS)))
    return path


def test_an_unknown_gpu_and_solver_are_learnt_and_travel_with_the_folder(
    cli, user, measured, tmp_path
):
    tuned = tmp_path / "tuned.txt"
    tuned.write_text(
        "".join(
            f"{format_perf_key(problem)}={WIDE}:Tile<{64 if problem.input_shape[1] > 99 else 16}>\n"
            for problem in PROBLEMS[::4]
        )
    )
    status, output, _ = cli("adapt", measured, tuned, "--db", user)
    assert status == 0
    assert "solvers, from 1,024 records: kept the new model" in output
    assert "fixed order" in output and "nearest problem" in output
    image = shutil.copytree(user, tmp_path / "image")
    shutil.rmtree(user)

    advisor, wide, narrow = Advisor(image), conv(260, 21), conv(30, 21)
    advice = advisor.prepare(wide)
    pick, *fall_backs = advice.guess.record.partition("=")[2].split(";")
    assert pick.startswith(WIDE)
    assert pick.endswith(f",{im2col_bytes(wide)},miopenConvolutionFwdAlgoNovel")
    assert any(item.startswith(GTC) for item in fall_backs)  # Our table denies it this arch.
    assert advice.configuration == "Tile<64>"
    assert advisor.prepare(narrow).guess.solver == GEMM
    ranking = ModelCache(adapted_folders(advisor.installation)).rank("gfx1310", wide)
    assert set(ranking.names) == {WIDE, GEMM, GTC, NAIVE}

    assert "nothing new" in cli("adapt", "--db", image, measured)[1]  # A guess is no news.
    (image / f"{STEM}.HIP.3_9_0_other.ufdb.txt").touch()
    assert Advisor(image / f"{STEM}.HIP.3_9_0_other.ufdb.txt").prepare(wide).action == "find"


def test_an_interrupted_run_leaves_the_old_models(cli, user, measured, monkeypatch):
    assert cli("adapt", measured, "--db", user)[0] == 0
    installation = Installation.find(user)
    before = {path: path.read_bytes() for path in user.rglob("*") if path.is_file()}
    installation.find_db.write_text(line(conv(500, 9)))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("heurcache.miopen.adapt.run.save", interrupt)
    assert cli("adapt", measured, "--db", user)[0] != 0
    installation.find_db.write_text("")
    assert {path: path.read_bytes() for path in user.rglob("*") if path.is_file()} == before


def resnet_records(folder):
    advisor = Advisor(folder)
    layers = [
        ConvProblem((128, channels, side, side), (channels, channels, 3, 3), padding=1, **form)
        for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7))
        for form in ({}, {"direction": "backward_data"}, {"dtype": "fp16"})
    ]
    return [advisor.advise(layer).action for layer in layers]


@pytest.mark.parametrize("winner", ["new", "incumbent"])
def test_a_small_database_does_not_shrink_the_domain_and_vouches_for_its_device(
    cli, tmp_path, monkeypatch, winner
):
    monkeypatch.setattr("heurcache.miopen.adapt.one_model._verdict", lambda *_, **__: winner)
    find_db = tmp_path / "gfx942e4.HIP.3_5_2_abc.ufdb.txt"  # An MI300A, which no model has seen.
    find_db.touch()
    assert set(resnet_records(tmp_path)) == {"find"}
    problems = [
        ConvProblem((1, channels, 5, 9, 9), (channels, channels, 3, 3, 3), dtype="bf16")
        for channels in range(8, 400, 8)
    ]
    items = f"{GEMM}:1,0,miopenConvolutionFwdAlgoGEMM;{NAIVE}:50,0,miopenConvolutionFwdAlgoDirect"
    find_db.write_text("".join(f"{problem.key}={items}\n" for problem in problems))
    status, output, _ = cli("adapt", "--db", tmp_path)
    assert status == 0 and "present model" in output
    assert set(resnet_records(tmp_path)) == {"guessed"}


def test_no_configuration_model_is_written_that_loses_to_the_fixed_order(
    cli, user, tmp_path, monkeypatch
):
    tuned = tmp_path / "tuned.txt"
    lines = (
        f"{format_perf_key(problem)}={WIDE}:Tile<{64 if number % 8 else 8 * number}>\n"
        for number, problem in enumerate(PROBLEMS[::8], 1)
    )
    tuned.write_text("".join(lines))
    monkeypatch.setattr(
        TrainingJob, "adjusted", lambda job, base: base._replace(steps=1, learning_rate=0.0)
    )
    status, output, _ = cli("adapt", tuned, "--db", user)
    assert status == 0 and "a fixed order does better" in output
    assert not list(user.rglob("*.hcm"))


def test_bad_input_gets_one_clear_error(cli, user, tmp_path):
    assert "nothing to learn from" in cli("adapt", "--db", user)[2]
    other = tmp_path / "gfx90a68.HIP.3_5_2_a.ufdb.txt"
    other.write_text(line(conv(8, 8)))
    assert "was measured on gfx90a" in cli("adapt", other, "--db", user)[2]
    assert "no such file" in cli("adapt", tmp_path / "missing", "--db", user)[2]


def test_an_index_of_format_1_opens_and_a_damaged_one_is_named(cli, user):
    folder = user / "heurcache-models" / BUILD
    (folder / "0123456789abcdef").mkdir(parents=True)
    index = Path(shutil.copy(Path(__file__).parents[1] / "fixtures/adapted-1.json", folder))
    index = index.rename(folder / "adapted.json")
    traits, problem = read_adaptation(Installation.find(user)).traits, conv(8, 8)
    assert traits.workspace_bytes(WIDE, problem) == im2col_bytes(problem)
    assert traits.algorithm(WIDE, problem) == "miopenConvolutionFwdAlgoNovel"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"generation": "../../elsewhere"}))
    status, _, errors = cli("export", "miopen", "--db", user, "-")
    assert status == 2 and "adapted.json is damaged" in errors


@pytest.mark.parametrize("damaged", ["*.hcm", "adapted.json"])
def test_adapting_again_replaces_what_is_damaged(cli, user, measured, damaged):
    measured.write_text("".join(map(line, PROBLEMS[::7])))
    assert cli("adapt", measured, "--db", user)[0] == 0
    (path,) = user.rglob(damaged)
    path.write_bytes(path.read_bytes()[:200])
    status, _, errors = cli("adapt", measured, "--db", user)
    assert status == 0 and path.name in errors
    assert Advisor(user).prepare(conv(260, 20)).action == "guessed"


def test_only_a_database_that_was_named_must_be_usable(cli, user, tmp_path):
    find_db, system = user / f"{BUILD}.ufdb.txt", tmp_path / "system"
    find_db.write_text(line(conv(8, 8)).partition(":")[0])  # MIOpen was killed in its first line.
    system.mkdir()
    (system / f"{STEM}.db.txt").touch()
    status, _, errors = cli("adapt", "--db", user)
    assert status == 2 and "nothing to learn from" in errors
    (system / f"{STEM}.HIP.fdb.txt").write_text("".join(map(line, PROBLEMS[:3])))
    status, output, errors = cli("adapt", "--db", user)
    assert status == 0 and "from 3 records" in output
    assert find_db.name in errors and f"{STEM}.db.txt" in errors
    assert "adapted to" not in output and "no model" in output
    (tmp_path / "notes.txt").write_text("no database")
    assert cli("adapt", tmp_path / "notes.txt", "--db", user)[0] == 2


def test_guessed_configurations_are_not_learnt_from_a_copy_that_lacks_the_ledger(
    cli, db, export, tmp_path
):
    export(A, B)
    node = shutil.copytree(db, tmp_path / "node", ignore=shutil.ignore_patterns("heurcache-*"))
    (tmp_path / FIND).touch()
    assert len((node / PERF).read_text().splitlines()) == 3
    assert f"{CK}, from 1 record:" in cli("adapt", node, "--db", tmp_path)[1]


@pytest.mark.parametrize("child_fails", [False, True])
def test_each_model_is_learnt_once_whether_a_child_takes_it_or_fails(monkeypatch, child_fails):
    child_has_a_task = threading.Event()

    class Child:
        def __init__(self, _):
            self.close = child_has_a_task.set

        def run(self, _, task):
            child_has_a_task.set()
            return SimpleNamespace(value=None if child_fails else (task.solver, "child"))

    def learn_here(task, _):
        assert child_has_a_task.wait(60)
        return task.solver, "here"

    monkeypatch.setattr(workers, "ChildProcess", Child)
    monkeypatch.setattr(workers, "learn", learn_here)
    monkeypatch.setattr(workers, "_child_count", lambda _: 1)
    tasks = [ModelTask(None, solver, [], None, []) for solver in "abcd"]
    results = list(workers.learn_all(tasks, lambda _: nullcontext()))
    assert sorted(solver for solver, _ in results) == list("abcd")
    assert dict(results)["a"] == "here"
    assert dict(results)["b"] == ("here" if child_fails else "child")
