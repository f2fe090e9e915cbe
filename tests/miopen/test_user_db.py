"""Changing the user databases without losing a measurement, an owner or a mode."""

import errno
import gzip
import importlib.util
import itertools
import os
import shutil
import sqlite3
import stat
import time
from contextlib import closing

import pytest

from heurcache import InvalidInput, ModelCache
from heurcache.families.conv.keys import PERF_FIELDS, format_perf_key
from heurcache.formats.miopen.databases import read_database
from heurcache.formats.miopen.guesses import LEDGER
from heurcache.miopen import Advisor, locks, user_db
from heurcache.miopen.undo import undo
from tests.miopen.folder import (
    CK,
    FIND,
    GEMM,
    MEASURED,
    PERF,
    TUNED,
    WEIGHTS,
    A,
    B,
    layer,
    learnt,
    measure,
    records,
    solvers_in,
    state,
)


@pytest.mark.parametrize("sqlite", [False, True])
def test_no_measurement_is_replaced_or_hidden(export, db, tmp_path, sqlite):
    system, tuned, ours = tmp_path / "system", layer(5), layer(6)
    export(A)
    system.mkdir()
    (system / "gfx942e4.HIP.fdb.txt").write_text(f"{A.key}=GemmFwdRest:1,0,x\n")  # The nearest.
    (system / "gfx94250.HIP.fdb.txt").write_text(f"{B.key}=GemmFwdRest:1,0,x\n")
    if sqlite:
        with closing(sqlite3.connect(system / "gfx942130.db")) as connection, connection:
            connection.execute(f"CREATE TABLE config (id, {', '.join(PERF_FIELDS)})")
            connection.execute("CREATE TABLE perf_db (solver, config, params)")
            fields = [1, *format_perf_key(tuned).split("x")]
            connection.execute(f"INSERT INTO config VALUES ({','.join('?' * 25)})", fields)
            connection.execute("INSERT INTO perf_db VALUES (?, 1, 'Tuned<2>')", [CK])
    else:
        (system / "gfx942130.db.txt").write_text(f"{format_perf_key(tuned)}={CK}:Tuned<2>\n")
    with open(db / PERF, "a") as stream:
        stream.write(f"{format_perf_key(ours)}=ConvOther:1\n")
    done = export(A, B, tuned, ours, layer(9))
    assert done.left == {A: "the system find-db has it", layer(9): "the user find-db has it"}
    assert list(records(db / FIND)) == [problem.key for problem in (layer(9), B, tuned, ours)]
    assert (db / PERF).read_text().splitlines() == [
        TUNED,
        f"{format_perf_key(ours)}=ConvOther:1",
        f"{format_perf_key(B)}={CK}:Guess<1>",
    ]
    assert not done.notes
    with pytest.raises(InvalidInput, match="has no system database"):
        export(A, system_db=[db])


@pytest.mark.parametrize(
    "content", [None, b"", MEASURED.encode(), f"\ufeff{MEASURED}\r\n\r\n".encode() + b"\xff\n"]
)
def test_again_changes_nothing_and_undo_restores_every_byte(export, db, content):
    (db / FIND).unlink()
    if content is not None:
        (db / FIND).write_bytes(content)
    before = state(db)
    assert export(A, layer(9)).written == [A] + [layer(9)] * (not content)
    export(B)
    assert (db / FIND).read_bytes().endswith(b"GEMM\n")
    stamps = {path: path.stat().st_ino for path in db.iterdir()}
    assert export(B, A).new == 0
    assert {path: path.stat().st_ino for path in db.iterdir()} == stamps
    undo(db)
    assert state(db) == before


def test_guesses_are_never_read_as_measurements(export, db, tmp_path, cli):
    before = learnt(db)
    export(A, B)
    assert learnt(db) == before
    (tmp_path / "copy.gz").write_bytes(gzip.compress((db / FIND).read_bytes()))
    (tmp_path / "link").symlink_to(db / PERF)
    shutil.copy(db / PERF, db / "backup.txt")
    for path in (tmp_path / "copy.gz", tmp_path / "link", db / "backup.txt"):
        (dataset,) = read_database(path)
        assert [record.problem for record in dataset.records] == [layer(9)]
        assert "exported predictions" in dataset.summary
    fresh = tmp_path / "fresh"
    export(A, folder=fresh, name=FIND)
    commands = [["eval", fresh / FIND]]
    if importlib.util.find_spec("torch"):
        commands.append(["train", fresh, "--arch", "gfx942", "-o", tmp_path])
    for command in commands:
        status, _, err = cli(*command)
        assert (status, "only the guesses" in err) == (2, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 1, "files": {"', "is damaged"),
        ('{"format": 1, "files": {"../x": {"before": null, "lines": ["a"]}}}', "no user database"),
        ('{"format": 2}', "newer heurcache"),
    ],
)
def test_a_ledger_that_cannot_be_read_stops_all_that_needs_it(export, db, text, words):
    (db / LEDGER).write_text(text)
    for use in (lambda: export(A), lambda: undo(db), lambda: learnt(db)):
        with pytest.raises(InvalidInput, match=words):
            use()


def test_a_kill_at_any_step_loses_nothing(export, db, tmp_path, monkeypatch):
    before, measurements, stops = state(db), learnt(db), []

    def copying(step):
        def run(*arguments, **options):
            step(*arguments, **options)
            stops.append(state(db))

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "fsync"):
            patch.setattr(os, name, copying(getattr(os, name)))
        export(A, B)
        whole = state(db)
        undo(db)
    distinct = [files for files, _ in itertools.groupby(stops)]
    assert len(distinct) == 7
    for number, files in enumerate(distinct):
        folder = tmp_path / str(number)
        for finish, wanted in [
            (undo, before),
            (lambda path: export(A, B, folder=path), whole),
        ]:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for name, content in files.items():
                (folder / name).write_bytes(content)
            assert learnt(folder) == measurements
            finish(folder)
            assert state(folder) == wanted


@pytest.mark.parametrize("writes", range(3))
def test_a_full_disk_loses_nothing(export, db, monkeypatch, writes):
    before, measurements, count = state(db), learnt(db), itertools.count()

    def fsync(_):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(InvalidInput, match="No space left"):
            export(A)
    assert learnt(db) == measurements
    undo(db)
    assert state(db) == before
    assert not list(db.glob(".*"))


def test_a_problem_that_miopen_measures_after_the_advice_gets_no_guess(models, db):
    advisor = Advisor(db, cache=ModelCache([models]))
    advice = [advisor.advise(A), advisor.advise(B)]
    measure(db / FIND, B, {GEMM: 1})
    assert [entry.action for entry in advisor.write(advice).advice] == ["guessed", "measured"]
    assert list(records(db / FIND)) == [layer(9).key, B.key, A.key]
    assert solvers_in(db / FIND, B) == [GEMM]


def test_a_line_that_is_written_without_a_lock_that_we_see_is_not_lost(export, db, monkeypatch):
    write_ledger = user_db.write_ledger

    def appending(*arguments):
        monkeypatch.setattr(user_db, "write_ledger", write_ledger)
        measure(db / FIND, B, {GEMM: 1})
        write_ledger(*arguments)

    monkeypatch.setattr(user_db, "write_ledger", appending)
    with pytest.raises(InvalidInput, match="changed meanwhile"):
        export(A)
    assert list(records(db / FIND)) == [layer(9).key, B.key]


def test_a_guess_of_a_database_without_its_ledger_is_replaced(export, db):
    (db / FIND).write_text(f"{A.key}=ConvOclDirectFwdFused:0.100000000000,0,x\n")
    assert export(A).written == [A]
    assert "Fused" not in (db / FIND).read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_an_export_as_root_leaves_the_files_to_their_owner(export, db, tmp_path):
    def owner_and_mode(path):
        return path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)

    (db / PERF).unlink()
    os.chown(db / FIND, 1234, 5678)
    (db / FIND).chmod(0o660)
    export(A)
    assert {owner_and_mode(db / name) for name in (FIND, PERF, LEDGER)} == {(1234, 5678, 0o660)}
    (home := tmp_path / "home").mkdir()
    os.chown(home, 1234, 5678)
    export(A, folder=home / ".config" / "miopen", name=FIND)
    made = [path for path in home.rglob("*") if locks.LOCK_FOLDER not in path.parts]
    assert {owner_and_mode(path)[:2] for path in made} == {(1234, 5678)}


def test_a_user_who_would_take_the_files_from_their_owner_changes_nothing(export, db, monkeypatch):
    (db / FIND).chmod(0o664)
    (db / PERF).chmod(0o777)
    before = state(db)
    monkeypatch.setattr(os, "geteuid", lambda: (db / FIND).stat().st_uid + 1)
    with pytest.raises(InvalidInput, match="belongs to another user"):
        export(A)
    assert state(db) == before


def test_prepare_tells_a_running_miopen_and_an_export_leaves_no_clock_count(export, models, db):
    advisor, start = Advisor(db, cache=ModelCache([models])), time.monotonic_ns()
    advice = [advisor.prepare(problem) for problem in (A, layer(9).key, WEIGHTS)]
    assert [entry.action for entry in advice] == ["guessed", "measured", "find"]
    assert solvers_in(db / FIND, A)[0] == CK
    assert start < int((db / f"{FIND}.time").read_text()) < time.monotonic_ns()
    export(B)
    assert not list(db.glob("*.time"))


def test_prepare_leaves_a_gpu_with_no_model_to_find(tmp_path):
    (tmp_path / "gfx120140.HIP.3_6_2_a.ufdb.txt").touch()
    advice = Advisor(tmp_path).prepare(A)
    assert (advice.action, advice.reason) == ("find", "gfx1201@32 has no model")


def test_an_export_with_nothing_to_write_removes_what_a_killed_one_left(export, db):
    export(A)
    leftover = db / ".0123456789abcdef.partial"
    leftover.write_text("half a file")
    assert export(A).new == 0
    assert not leftover.exists()
