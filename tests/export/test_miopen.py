import errno
import gzip
import importlib.util
import itertools
import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event

import pytest

from heurcache import ConvProblem, InvalidInput, ModelCache
from heurcache.export import miopen, miopen_folders
from heurcache.families.conv.keys import PERF_FIELDS, format_perf_key
from heurcache.formats.miopen.databases import read_database
from heurcache.formats.miopen.guesses import LEDGER
from heurcache.workload import Workload
from tests import fixed
from tests.toy import HANG_S

BASE = "gfx942130.HIP.3_5_2_9d056e8e328"
FIND, PERF = f"{BASE}.ufdb.txt", f"{BASE}.udb.txt"
CK, CK_WRW = "ConvHipImplicitGemmGroupFwdXdlops", "ConvHipImplicitGemmGroupWrwXdlops"
GTC_WRW = "ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC"
TIMES = {
    "GemmFwd1x1_0_1": 0.1,
    CK: 0.25,
    "GemmFwdRest": 0.25,
    "ConvDirectNaiveConvFwd": 0.2,
    CK_WRW: 1,
    GTC_WRW: 2,
}


def layer(batch=2, **options):
    return ConvProblem((batch, 64, 8, 8), (64, 64, 3, 3), padding=1, **options)


A, B, WEIGHTS = layer(), layer(4), layer(direction="backward_weights")
MEASURED = f"{layer(9).key}=GemmFwdRest:0.5,0,miopenConvolutionFwdAlgoGEMM;{CK}:0.7,0,x"
TUNED = f"{format_perf_key(layer(9))}={CK}:Tuned<1>"


def state(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def records(path):
    lines = (line.partition("=") for line in path.read_text().splitlines())
    return {
        key: [item.replace(":", ",").split(",") for item in v.split(";")] for key, _, v in lines
    }


def learnt(folder):
    """All that `train` and `eval` would take for measurements."""
    datasets = [one for path in sorted(folder.glob("*db.txt")) for one in read_database(path)]
    return [record for one in datasets for record in one.records]


@pytest.fixture(autouse=True)
def _no_system_database(monkeypatch, tmp_path):
    monkeypatch.setenv("MIOPEN_SYSTEM_DB_PATH", str(tmp_path / "system"))


@pytest.fixture
def models(tmp_path):
    fixed.write(tmp_path / "models", TIMES, domain=[{"dtype": "fp32"}])
    fixed.write(tmp_path / "models", {"Guess<1>": 1, "Other<2>": 2}, solver=CK)
    return tmp_path / "models"


@pytest.fixture
def db(tmp_path):
    folder = tmp_path / "db"
    folder.mkdir()
    (folder / FIND).write_text(MEASURED + "\n")
    (folder / PERF).write_text(TUNED + "\n")
    return folder


@pytest.fixture
def export(models, db):
    def run(*problems, folder=db, **options):
        return miopen.export(
            problems, folder, None, ModelCache([models]), miopen.Options(**options)
        )

    return run


def test_a_record_lists_the_pick_and_the_fall_backs_that_can_run(export, db):
    assert export(A).written == [A]
    assert (db / FIND).read_text().splitlines() == [
        MEASURED,
        f"{A.key}={CK}:0.250000000000,212992,miopenConvolutionFwdAlgoImplicitGEMM;"
        "GemmFwdRest:0.250251000000,147456,miopenConvolutionFwdAlgoGEMM;"
        "ConvDirectNaiveConvFwd:0.250502000000,0,miopenConvolutionFwdAlgoDirect",
    ]
    assert (db / PERF).read_text() == f"{TUNED}\n{format_perf_key(A)}={CK}:Guess<1>\n"


def test_a_long_record_is_cut_to_ten_and_keeps_a_solver_that_surely_runs(tmp_path, db):
    doubtful = {f"ConvDirectNew{i}": 1 for i in range(12)}
    fixed.write(tmp_path / "many", doubtful | {"ConvDirectNaiveConvFwd": 2})
    miopen.export([A], db, None, ModelCache([tmp_path / "many"]), miopen.Options(no_immediate=True))
    names = [item[0] for item in records(db / FIND)[A.key]]
    assert names == [*list(doubtful)[:9], "ConvDirectNaiveConvFwd"]


def test_a_likely_winner_is_never_hidden(export, models, db):
    assert "unknown workspace" in export(WEIGHTS).left[WEIGHTS]
    export(WEIGHTS, no_immediate=True)
    (first, _, size, _), (second, _, exact, _) = records(db / FIND)[WEIGHTS.key]
    assert (first, size, second, exact) == (CK_WRW, "0", GTC_WRW, "212992")
    fixed.write(models, {GTC_WRW: 1, CK_WRW: 2})
    export(WEIGHTS)
    assert [item[0] for item in records(db / FIND)[WEIGHTS.key]] == [GTC_WRW]
    fixed.write(models, {GTC_WRW: 1})
    done = export(WEIGHTS)
    assert (done.withdrawn, WEIGHTS.key in records(db / FIND)) == (1, False)
    assert "has not seen it" in done.left[WEIGHTS]


def test_what_is_out_of_domain_is_left_unless_asked_for(export):
    half = layer(dtype="fp16")
    assert "--out-of-domain" in export(half).left[half]
    assert export(half, out_of_domain=True).written == [half]


def test_errata_rule_a_solver_out_of_the_record(models, db, tmp_path):
    (tmp_path / "errata.toml").write_text(
        f'[[erratum]]\narch = "*"\nkernel = "{CK}"\nreason = "hangs"\n'
    )
    cache = ModelCache([models], errata=tmp_path / "errata.toml")
    miopen.export([A], db, None, cache, miopen.Options())
    assert CK not in [item[0] for item in records(db / FIND)[A.key]]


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
    assert list(records(db / FIND)) == [one.key for one in (layer(9), B, tuned, ours)]
    assert (db / PERF).read_text().splitlines() == [
        TUNED,
        f"{format_perf_key(ours)}=ConvOther:1",
        f"{format_perf_key(B)}={CK}:Guess<1>",
    ]
    assert not done.notes
    with pytest.raises(InvalidInput, match="has no system database"):
        export(A, system_db=[db])


def test_pytorchs_parts_of_a_huge_batch_are_added(export):
    batch = 2**19 + 3
    assert export(layer(batch)).written == [layer(batch), layer(2**16), layer(3)]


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
    assert (db / FIND).read_bytes().endswith(b"Direct\n")
    stamps = {path: path.stat().st_ino for path in db.iterdir()}
    assert export(B, A).new == 0
    assert {path: path.stat().st_ino for path in db.iterdir()} == stamps
    miopen.undo(db, None)
    assert state(db) == before


def test_undo_spares_what_miopen_has_replaced_or_added_to(export, db):
    export(A, B)
    timed = f"{A.key}=GemmFwdRest:0.3,0,x;{CK}:0.4,0,x"
    (db / FIND).write_text("\n".join([MEASURED, timed, (db / FIND).read_text().split("\n")[2], ""]))
    (db / PERF).write_text((db / PERF).read_text().replace("Guess<1>", "Guess<1>;ConvMore:7", 1))
    assert export(A).left == {A: "the user find-db has it"}
    assert miopen.undo(db, None)[db / PERF] == (1, 1)
    assert (db / FIND).read_text() == f"{MEASURED}\n{timed}\n"
    assert (db / PERF).read_text() == f"{TUNED}\n{format_perf_key(A)}={CK}:Guess<1>;ConvMore:7\n"
    assert [one.candidates for one in learnt(db)[:2]] == [("Tuned<1>",), ("7",)]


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


def test_a_ledger_of_format_1_is_undone(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "guesses-1", tmp_path / "db")
    assert len(learnt(folder)) == 2
    assert miopen.undo(folder, None) == {folder / FIND: (1, 0), folder / PERF: (1, 0)}
    assert state(folder) == {FIND: f"{MEASURED}\n".encode(), PERF: f"{TUNED}\n".encode()}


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
    for use in (lambda: export(A), lambda: miopen.undo(db, None), lambda: learnt(db)):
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
        miopen.undo(db, None)
    distinct = [one for one, _ in itertools.groupby(stops)]
    assert len(distinct) == 7
    for number, files in enumerate(distinct):
        folder = tmp_path / str(number)
        for finish, wanted in [
            (lambda one: miopen.undo(one, None), before),
            (lambda one: export(A, B, folder=one), whole),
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
    miopen.undo(db, None)
    assert {path.name: path.read_bytes() for path in db.iterdir()} == before


def test_a_line_that_miopen_writes_meanwhile_is_not_lost(export, db, monkeypatch):
    def appending(picks):
        with open(db / FIND, "a") as stream:
            stream.write(f"{B.key}=GemmFwdRest:1,0,x\n")
        return []

    monkeypatch.setattr(miopen, "perf_db_lines", appending)
    with pytest.raises(InvalidInput, match="changed meanwhile"):
        export(A)
    assert list(records(db / FIND)) == [layer(9).key, B.key]
    assert not (db / LEDGER).exists()


def test_one_export_at_a_time_holds_a_folder(export, db, monkeypatch):
    monkeypatch.setattr(miopen_folders, "LOCK_TIMEOUT_S", 0)
    held, release = Event(), Event()

    def hold():
        with miopen_folders.open_folder(db):
            held.set()
            assert release.wait(HANG_S)

    with ThreadPoolExecutor() as pool:
        holder = pool.submit(hold)
        assert held.wait(HANG_S)
        try:
            with pytest.raises(InvalidInput, match="another export"):
                export(A)
        finally:
            release.set()
        holder.result()


def test_the_command_names_the_file_as_miopen_did_or_says_how(cli, models, tmp_path):
    folder, listed = tmp_path / "db", tmp_path / "net.txt"
    Workload({A: 3, WEIGHTS: 1}).save(listed)

    def run(*more):
        return cli("export", "miopen", listed, "--db", folder, "--models", models, *more)

    def refused(*more):
        status, _, err = run(*more)
        assert status == 2
        return err

    assert "Run one small convolution" in refused("--arch", "MI300X")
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
    assert f"{WEIGHTS.key}  the pick, {CK_WRW}, has an unknown workspace" in out
    assert "no system find-db was found" in err
    assert "perf-db is SQLite" in err
    assert not (folder / f"{FIND}.time").exists()
    assert not (folder / PERF).exists()
    assert json.loads(run("--name", FIND, "--json")[1])["written"] == [A.key]
    assert "no exported line" in run("--undo", "--arch", "gfx950")[2]
    assert run("--undo")[1] == f"removed 1 line from {folder / FIND}\n"


@pytest.mark.parametrize("arch", ["gfx942130", "gfx950100"])
def test_written_items_are_as_in_amds_databases(data, tmp_path, cli, arch):
    (real,) = data.glob(f"user-db/{arch}.*.ufdb.txt")
    assert cli("export", "miopen", real, "--db", tmp_path / real.name, "--out-of-domain")[0] == 0
    theirs, compared = records(real), 0
    for key, items in records(tmp_path / real.name).items():
        times = [float(item[1]) for item in items]
        assert times == sorted(set(times))
        known = {name: rest for name, _, *rest in theirs[key]}
        for name, _, size, algorithm in items:
            if name in known:
                assert 0 <= int(size) - int(known[name][0]) < 256
                assert algorithm == known[name][1]
                compared += 1
    assert compared > 0.95 * sum(map(len, theirs.values()))


def test_a_gpu_without_tf32_gets_the_key_that_miopen_looks_up(cli, tmp_path):
    Workload({layer(tf32=True): 1}).save(log := tmp_path / "run.log")
    (database := tmp_path / FIND.replace("gfx942130", "gfx90a68")).touch()
    cli("export", "miopen", log, "--arch", "MI250", "--db", tmp_path, "--out-of-domain")
    assert list(records(database)) == [A.key]
