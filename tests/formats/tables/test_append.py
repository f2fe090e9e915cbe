"""Appending rows to a table, also with many writers, a full disk or a torn last row."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from heurcache import InvalidInput
from heurcache.formats.tables.append import Appender
from heurcache.formats.tables.measurements import read_records
from heurcache.formats.tables.table import read_mappings

FIXTURES = Path(__file__).parents[2] / "fixtures" / "table-1"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_rows_come_back_as_written(tmp_path, suffix):
    rows = [
        {"m": 1024, "name": 'a,"b"\tc', "regs": None, "time_ms": 1.024},
        {"m": -8, "name": "=cmd()", "regs": 128, "time_ms": 1e-05},
        {"m": 3, "name": "'@x", "regs": 64, "time_ms": -1},
    ]
    path = tmp_path / "new" / f"t{suffix}"
    for row in rows:
        Appender(path).append(row)
    assert read_mappings(path) == [{"table_format": 1, **row} for row in rows]
    assert ("'=cmd()" in path.read_text()) == (suffix != ".jsonl")


def test_many_writers_give_one_header_and_every_row(tmp_path):
    path = tmp_path / "t.csv"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: Appender(path).append({"m": m}), range(200)))
    assert path.read_text().count("table_format") == 1
    assert sorted(row["m"] for row in read_mappings(path)) == list(range(200))


def test_an_existing_header_decides_the_order(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("\ufeffb,table_format,a\r\n1,1,2")
    Appender(path).append({"a": 4, "b": 3})
    assert [(row["a"], row["b"]) for row in read_mappings(path)] == [(2, 1), (4, 3)]
    before = path.read_bytes()
    with pytest.raises(InvalidInput, match=r"lacks the columns \['c'\]"):
        Appender(path).append({"a": 1, "c": 2})
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_written_as_a_table_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"must end in \.csv"):
        Appender(tmp_path / "t.csv.gz")
    (tmp_path / "t.csv").mkdir()
    with pytest.raises(InvalidInput, match="cannot write it"):
        Appender(tmp_path / "t.csv").append({"m": 1})


def test_timings_from_unlike_devices_are_not_mixed(tmp_path):
    path = tmp_path / "t.csv"
    for device, time in (("H100 PCIe", 3), ("H100 SXM", 2)):
        Appender(path).append({"device": device, "m": 1, "tile": 2, "ms": time})
    with pytest.raises(InvalidInput, match="unlike devices"):
        read_records([path], ["m"], ["tile"], "ms")
    (record,) = read_records([path], ["m"], ["tile"], "ms", where=["device~sxm"])
    assert record.times_ms == (2,)


@pytest.mark.parametrize("name", ["recorded.csv", "recorded.jsonl"])
def test_format_1_still_opens(name):
    (record,) = read_records([FIXTURES / name], ["N", "dtype"], ["BLOCK", "maxnreg"], "time_ms")
    assert record.problem == {"N": 1000, "dtype": "torch.float16"}
    assert record.candidates == ({"BLOCK": 64, "maxnreg": None}, {"BLOCK": 128, "maxnreg": 96})
    assert record.times_ms == (0.25, float("inf"))


@contextmanager
def disk_full_at(size):
    """Limit the size of files. Python ignores SIGXFSZ, so a longer write is cut short and fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_full_disk_leaves_no_part_of_a_row(tmp_path, suffix):
    table = Appender(tmp_path / f"t{suffix}")
    table.append({"m": 1, "time_ms": 2.5})
    before = table.path.read_bytes()
    with pytest.raises(InvalidInput, match="cannot write it"), disk_full_at(len(before) + 5):
        table.append({"m": 2, "time_ms": 125.5})
    assert table.path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_a_row_torn_anywhere_is_never_read_and_never_joined(tmp_path, suffix):
    table = Appender(tmp_path / f"t{suffix}")
    rows = [{"table_format": 1, "name": "a,\tb", "time_ms": time} for time in (2.5, 125.5, 7)]
    for row in rows[:2]:
        table.append(row)
    whole = table.path.read_bytes()
    for length in range(len(whole) - 1):
        table.path.write_bytes(whole[:length])
        with suppress(InvalidInput):
            assert read_mappings(table.path) == rows[:1]
        table.append(rows[2])
        assert read_mappings(table.path) in ([rows[0], rows[2]], rows[2:])
