"""Reading MIOpen's find-dbs and perf-dbs, and writing the lines of a perf-db."""

import bz2
import gzip
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heurcache import ConvProblem, InvalidInput
from heurcache.devices.names import Arch
from heurcache.families.base import Record
from heurcache.families.conv.keys import PERF_FIELDS
from heurcache.formats.miopen.databases import MAX_LINE_CHARS, read_database
from heurcache.formats.miopen.perf_db import perf_db_lines

KEY = "4-9-9-3x3-2-7-7-8-0x0-1x1-1x1-0-NCHW-FP16-F"
OTHER = "2-7-7-3x3-4-9-9-8-0x0-1x1-1x1-0-NCHW-FP16-W"
PERF_KEY = "2x4x9x9x1x3x3x1x2x8x0x0x0x1x1x0x1x1x0x0x1xNCHWxFP16xF"
PROBLEM = ConvProblem.parse(KEY)
FIND_DB = (
    f"{KEY}=Slow<3-3>:2.5,109194117120,miopenConvolutionFwdAlgoGEMM;fft:1e-2,0,algorithm\n"
    f"{OTHER}=miopenConvolutionBwdWeightsAlgoGEMM:Old,164.925,72,algorithm,not used\n"
)
RECORDS = [
    Record(PROBLEM, ("Slow<3-3>", "fft"), (2.5, 0.01)),
    Record(ConvProblem.parse(OTHER), ("Old",), (164.925,)),
]
WINNERS = {"Winograd": "303", "Ck": "Kernel<256, Version: v3>+2"}
TUNED = {solver: [Record(PROBLEM, (config,), None)] for solver, config in WINNERS.items()}


def read(folder, content, name="gfx942130.HIP.fdb.txt"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_whole(folder / name)


def read_whole(path):
    """Return a find-db's dataset, or a perf-db's first dataset with all records by solver."""
    datasets = read_database(path)
    first = datasets[0]
    if first.solver is None:
        return first
    return first._replace(records={dataset.solver: dataset.records for dataset in datasets})


@pytest.mark.parametrize(
    "content",
    [
        FIND_DB,
        FIND_DB.rstrip(),
        "\ufeff" + FIND_DB.replace("\n", "; \r\n\r\n"),
        FIND_DB.encode("utf-16"),
        bz2.compress(FIND_DB.encode()),
        gzip.compress(FIND_DB.encode()),
    ],
    ids=range(6),
)
def test_both_find_db_forms_however_they_are_saved(tmp_path, content):
    database = read(tmp_path, content)
    assert (database.records, database.skipped) == (RECORDS, {})
    assert database.device == Arch("gfx942", 304)


def test_what_is_unusable_is_skipped_and_counted(tmp_path):
    third = KEY.replace("FP16", "BF16")
    lines = [
        "# a title",
        "x" * (MAX_LINE_CHARS + 5),
        "512-1-1-7x7-4096-1-1-8-0x0-1x1-1x1-0-NCHW-FP32-F=fft:1,0,a",
        f"{KEY}=fft:9,0,a",
        third,
        f"{third}=A:0.0,0,a;B:-1,0,a;C:nan,0,a;D:1,5,0,a;:1,0,a;E:4,0,a;E:3,0,a;F:0.1",
    ]
    database = read(tmp_path, FIND_DB + "\n".join(lines), "copy.txt")
    assert database.records == [*RECORDS, Record(ConvProblem.parse(third), ("E",), (4,))]
    assert database.device is None
    assert database.summary.endswith(
        "copy.txt: 3 records; skipped 4 damaged items, 3 damaged lines, 2 times of zero or less, "
        "1 impossible shape, 1 repeated key, 1 repeated solver"
    )


def test_a_text_perf_db(tmp_path):
    items = ";".join(f"{solver}:{config}" for solver, config in WINNERS.items())
    database = read(tmp_path, f"{PERF_KEY}={items};Ck:Later<1>;Cut:Kernel<25")
    assert database.records == TUNED
    assert database.skipped == {"repeated solver": 1, "damaged item": 1}


def create_perf_db(connection):
    """Create a perf-db's tables. As in MIOpen, the three text columns come first."""
    columns = (*PERF_FIELDS[-3:], *PERF_FIELDS[:-3])
    row = dict(zip(PERF_FIELDS, PERF_KEY.split("x"), strict=True))
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute(f"CREATE TABLE config (id, {', '.join(columns)})")
    connection.execute(f"INSERT INTO config VALUES (7, :{', :'.join(columns)})", row)
    connection.execute("CREATE TABLE perf_db (solver, config, params)")
    connection.executemany("INSERT INTO perf_db VALUES (?, 7, ?)", WINNERS.items())
    connection.execute("INSERT INTO perf_db VALUES ('Orphan', 8, '1')")
    connection.commit()


def test_a_sqlite_perf_db_open_closed_and_compressed(tmp_path):
    path = tmp_path / "gfx90a68_1.1.0.udb"
    with closing(sqlite3.connect(path)) as connection:
        create_perf_db(connection)
        assert read_whole(path).records == TUNED
    database = read_whole(path)
    assert (database.records, database.skipped) == (TUNED, {"damaged line": 1})
    assert database.device == Arch("gfx90a", 104)
    assert list(tmp_path.iterdir()) == [path]
    assert read(tmp_path, bz2.compress(path.read_bytes())).records == TUNED
    with pytest.raises(InvalidInput, match="cannot read it as a SQLite perf-db"):
        read(tmp_path, path.read_bytes()[:5000])


def test_a_file_with_no_record_is_an_error(tmp_path):
    with pytest.raises(InvalidInput, match="0 records; skipped 2 damaged lines"):
        read(tmp_path, "m,n,k\n1,2,3\n")
    with closing(sqlite3.connect(tmp_path / "kernels.kdb")) as connection:
        connection.execute("CREATE TABLE kern_db (id)")
    with pytest.raises(InvalidInput, match="no table config or perf_db"):
        read_database(tmp_path / "kernels.kdb")


@settings(max_examples=100)
@given(st.integers(0, 120), st.integers(0, 5), st.text("0-x=:;,.e\n\0\xff", max_size=5))
def test_damage_to_one_line_spares_the_next(tmp_path, at, dropped, junk):
    first, second = FIND_DB.splitlines()
    records = read(tmp_path, f"{first[:at]}{junk}{first[at + dropped :]}\n{second}").records
    assert records[-1] == RECORDS[1]
    assert all(time_ms > 0 for record in records for time_ms in record.times_ms)


def test_exported_picks_read_back(tmp_path, caplog):
    same_key = ConvProblem.parse(KEY + "_ciFP8")
    picks = [(PROBLEM, *item) for item in WINNERS.items()] + [(same_key, "Ck", "Other<1>")]
    lines = perf_db_lines(picks)
    assert lines == [f"{PERF_KEY}=Winograd:303;Ck:Kernel<256, Version: v3>+2"]
    assert read(tmp_path, lines[0]).records == TUNED
    assert "left out 1 picks" in caplog.text


def test_a_solver_of_another_direction_is_not_exported(caplog):
    picks = [(record.problem, "GroupFwd", "Kernel<1>") for record in RECORDS]
    assert perf_db_lines(picks) == [f"{PERF_KEY}=GroupFwd:Kernel<1>"]
    assert "another direction" in caplog.text


@pytest.mark.parametrize("pick", [("A:B", "1"), ("A", "1;B:2"), ("A", "1\n"), ("A", "")])
def test_a_pick_that_would_break_the_line_format_is_refused(pick):
    with pytest.raises(InvalidInput, match="cannot be written"):
        perf_db_lines([(PROBLEM, *pick)])
