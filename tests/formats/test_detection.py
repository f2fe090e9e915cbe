"""Choosing the reader for a file, and the errors for files that are unknown or damaged."""

import io
import sys
from pathlib import Path

import pytest

from heurcache import InvalidInput
from heurcache.formats.base import ReadOptions
from heurcache.formats.miopen.databases import DATABASES
from heurcache.formats.reading import detect_format, read_datasets
from heurcache.formats.timings import TIMINGS
from heurcache.formats.tuners.datasets import TUNERS_FILES

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIND_DB = "4-9-9-3x3-2-7-7-8-0x0-1x1-1x1-0-NCHW-FP16-F=Gemm:2.5,0,algorithm;fft:0.5,0,algorithm\n"
LONG_PREAMBLE = "This line is about something else.\n" * 500


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        (FIND_DB, [DATABASES]),
        ("SQLite format 3\0", [DATABASES]),
        ((FIXTURES / "timings-1.jsonl").read_text(), [TIMINGS]),
        ((FIXTURES / "tuners" / "inductor.log").read_text(), [TUNERS_FILES]),
        ("m,tile,time_ms\n8,64,0.5\n", []),
        ("", []),
    ],
    ids=["find-db", "sqlite", "timings", "tuner", "table", "empty"],
)
def test_a_prefix_is_accepted_by_its_own_format_alone(prefix, expected):
    formats = (TIMINGS, DATABASES, TUNERS_FILES)
    assert [file_format for file_format in formats if file_format.accepts(prefix)] == expected


@pytest.mark.parametrize("content", [b"Dear reader,\nthis is a letter.\n", b"\x7fELF\0\0\xff"])
def test_every_command_gives_the_same_error_for_an_unknown_file(cli, tmp_path, content):
    path = tmp_path / "notes.txt"
    path.write_bytes(content)
    assert detect_format(path) is None
    with pytest.raises(InvalidInput, match=r"notes\.txt: it is no tuner's file, MIOpen") as error:
        read_datasets([path])
    for command in (["eval", path], ["convert", path, "-o", tmp_path / "runs.csv"]):
        status, _, stderr = cli(*command)
        assert status == 2
        assert str(error.value) in stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gfx942130.HIP.ufdb.txt", "not a record\n", "skipped 1 damaged line. Expected a MIOpen"),
        ("copy.txt", FIND_DB.partition("=")[0], "skipped 1 damaged line. Expected a MIOpen"),
        ("copy.txt", "SQLite format 3\0cut short", "cannot read it as a SQLite perf-db"),
        ("timings", '{"heurcache_timings": 1, "ar', "skipped 1 torn or damaged lines"),
        ("cache", '{"configs_timings": [', "its JSON is damaged or cut short"),
        ("runs.csv", "m,tile\n8,64\n", "a table needs --solver, --problem, --config"),
        ("nothing", "", "nothing: it is empty"),
    ],
)
def test_a_damaged_file_of_a_known_kind_gets_its_own_error(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidInput, match=message):
        read_datasets([tmp_path / name])


@pytest.mark.parametrize("name", ["absent", "absent.csv", "absent.ufdb.txt"])
def test_a_missing_file_is_not_called_unknown(tmp_path, name):
    with pytest.raises(InvalidInput, match="cannot read it: No such file"):
        read_datasets([tmp_path / name])


def test_a_database_is_found_after_a_long_preamble(tmp_path):
    (tmp_path / "pasted").write_text(LONG_PREAMBLE + FIND_DB)
    (dataset,) = read_datasets([tmp_path / "pasted"])
    assert dataset.records[0].times_ms == (2.5, 0.5)


def test_standard_input_is_a_database_unless_columns_are_named(monkeypatch):
    def read_piped(text, options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        (dataset,) = read_datasets(["-"], options)
        return dataset

    assert read_piped(FIND_DB, ReadOptions()).records[0].candidates == ("Gemm", "fft")
    table = read_piped("m,tile\n8,64\n", ReadOptions("mm", problem=["m"], config=["tile"]))
    assert table.records[0].candidates == ({"tile": 64},)


def test_a_table_keeps_the_provenance_keys_that_model_files_store(tmp_path):
    (tmp_path / "runs.csv").write_text("m,tile,t\n8,64,500\n8,128,-1\n1,64,100\n")
    options = ReadOptions("mm", None, ["m"], ["tile"], time="t", time_unit="us", where=["m>1"])
    (dataset,) = read_datasets([tmp_path / "runs.csv"], options)
    assert dataset.has_columns and not dataset.names_devices
    assert dataset.to_provenance() == {
        "time": "t",
        "time_unit": "us",
        "where": ["m>1"],
        "summary": "1 problems, 2 configurations, 2 timings (1 failed)",
    }
