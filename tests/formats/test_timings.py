"""Reading and appending to the table of timings that `heurcache tune` writes."""

import gzip
import math
from pathlib import Path

import pytest

from heurcache import ConvProblem
from heurcache.devices.names import Arch
from heurcache.errors import InvalidInput
from heurcache.families.base import Record
from heurcache.formats.base import ReadOptions
from heurcache.formats.reading import detect_format, read_datasets
from heurcache.formats.timings import (
    TIMINGS,
    Device,
    Result,
    appending,
    read_timings,
)
from tests.formats.tables.test_append import disk_full_at

FIXTURE = Path(__file__).parents[1] / "fixtures" / "timings-1.jsonl"
PROBLEM = ConvProblem((1, 4, 5, 5), (3, 4, 1, 1))
RECORDS = [Record(PROBLEM, ("a", "b", "c", "d", "e"), (0.25, *[math.inf] * 4))]
RESULT = Result(Device("cpu", "Toy CPU, 2 threads"), PROBLEM, "z", "ok", 2.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def test_format_1_still_opens():
    timings = read_timings(FIXTURE)
    assert (timings.device, timings.device_name) == (Arch("cpu"), "Toy CPU, 2 threads")
    assert timings.records == RECORDS
    assert timings.summary.endswith(": 1 problems, 5 results from Toy CPU, 2 threads, 4 failed")


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"My timings\n" + data * 2,
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(path, save):
    path.write_bytes(save(FIXTURE.read_bytes()))
    assert detect_format(path) is TIMINGS and read_timings(path).records == RECORDS


def test_a_table_torn_at_any_byte_can_be_appended_to(path):
    line = FIXTURE.read_bytes().splitlines(keepends=True)[0]
    for length in range(0, 2 * len(line) + 1, 3):
        path.write_bytes((line * 2)[:length])
        with appending(path) as writer:
            writer.append(RESULT)
        (record,) = read_timings(path).records
        assert record.candidates == (("a", "z") if length >= len(line) - 1 else ("z",))


@pytest.mark.parametrize("time", ["NaN", "-1", "0", "null", '"1"', "true", "1e999", "[" * 9999])
def test_an_impossible_time_is_skipped(path, time):
    path.write_text(FIXTURE.read_text().replace("0.25", time))
    timings = read_timings(path)
    assert "skipped 1 torn or damaged lines, the first at line 1" in timings.summary
    assert "a" not in timings.records[0].candidates


@pytest.mark.parametrize(
    ("times", "kept"), [([3, 1, 2], 1), ([1, math.inf], math.inf), ([1, math.inf, 2], 2)]
)
def test_the_later_result_counts_but_of_two_times_the_shorter(path, times, kept):
    with appending(path) as writer:
        for time in times:
            writer.append(RESULT._replace(time_ms=time, status="ok" if time < 9 else "wrong"))
    assert read_timings(path).records[0].times_ms == (kept,)


def test_unlike_devices_are_never_mixed(path):
    path.write_bytes(FIXTURE.read_bytes())
    with appending(path) as writer:
        writer.append(RESULT._replace(device=Device("cpu", "Other")))
    with pytest.raises(InvalidInput, match=r"never mixed.*Toy CPU.*Other"):
        read_timings(path)
    with pytest.raises(InvalidInput, match="no such device"):
        read_timings(path, "third")
    toy, other = read_timings(path, "toy"), read_timings(path, "Other")
    assert toy.records == RECORDS and other.records == [Record(PROBLEM, ("z",), (2.0,))]
    assert len(read_datasets([path, FIXTURE], ReadOptions(device="toy"))) == 2
    with appending(alone := path.with_name("alone")) as writer:
        writer.append(RESULT._replace(device=Device("cpu", "Other")))
    with pytest.raises(InvalidInput, match="never mixed"):
        read_datasets([alone, FIXTURE])


def test_a_newer_format_is_neither_read_nor_added_to(path):
    path.write_text(FIXTURE.read_text().replace('timings": 1', 'timings": 2'))
    with pytest.raises(InvalidInput, match="line 1 has format 2"), appending(path):
        pass


def test_other_files_are_not_timings(path):
    path.write_text('{"m": 1, "time_ms": 2}\n')
    assert not (detect_format(path) or detect_format(path.parent) or detect_format("-"))
    with pytest.raises(InvalidInput, match="no result"):
        read_timings(path)


def test_a_failed_write_leaves_nothing_for_the_next_result_to_join(path):
    with appending(path) as writer:
        with pytest.raises(InvalidInput, match="cannot write it"), disk_full_at(40):
            writer.append(RESULT._replace(kernel="torn"))
        assert path.read_bytes() == b""
        writer.append(RESULT)
    assert read_timings(path).records == [Record(PROBLEM, ("z",), (2.0,))]
